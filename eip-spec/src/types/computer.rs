//! The desktop: screenshots, pointer, keyboard and clipboard.

use super::Receipt;
use crate::Timestamp;

words! {
    enum Button { Left, Right, Middle, }

    enum ScrollUnit { Pixels, Steps, }

    #[non_exhaustive]
    enum ClipboardStatus { Text, NoContent, NoText, } + Unrecognized

    #[non_exhaustive]
    enum Effect { NotExecuted, Executed, Partial, Unknown, } else Unknown
}

objects! {
    /// A pixel of an observation.
    struct Point {
        x: u32,
        y: u32,
    }

    struct Region {
        left: u32,
        top: u32,
        right: u32,
        bottom: u32,
    }

    /// Lists the screens, and what can be done with them.
    struct ComputerDescribe {}

    struct ComputerDescribeResult {
        observe_ready: bool,
        input_ready: bool,
    } optional {
        targets: Vec<ComputerTarget> = vec![],
        scroll_units: Vec<ScrollUnit> = vec![],
    }

    struct ComputerTarget {
        target_id: String [1..],
        name: String,
        width: u32 [1..],
        height: u32 [1..],
    }

    /// Takes a screenshot, to be downloaded like a file.
    struct ComputerObserve {} optional {
        target_id: Option<String> [1..] = None,
        max_dimension: u32 [256..=2048] = 1280,
    }

    struct ComputerObserveResult {
        observation: Observation,
        reader: String [1..],
        size_bytes: u64 [1..],
        expires_at: Timestamp,
    }

    struct Observation {
        observation_id: String [1..],
        target_id: String [1..],
        width: u32 [1..],
        height: u32 [1..],
        mime_type: String,
        captured_at: Timestamp,
    }

    /// Takes a closer picture of part of an observation.
    struct ComputerZoom {
        observation_id: String [1..],
        region: Region,
    } optional {
        max_dimension: u32 [256..=2048] = 1280,
    }

    struct ComputerZoomResult {
        image: ZoomImage,
        reader: String [1..],
        size_bytes: u64 [1..],
        expires_at: Timestamp,
    }

    struct ZoomImage {
        source_observation_id: String [1..],
        target_id: String [1..],
        source_width: u32 [1..],
        source_height: u32 [1..],
        region: Region,
        image_width: u32 [1..],
        image_height: u32 [1..],
        mime_type: String,
        captured_at: Timestamp,
    }

    /// Ends the download of a picture.
    struct ComputerCloseObservation {
        reader: String [1..],
    }

    /// Reads the clipboard's text.
    struct ComputerReadClipboard {} optional {
        max_bytes: u32 [1..=16384] = 16384,
    }

    struct ComputerReadClipboardResult {
        status: ClipboardStatus,
    } optional {
        text: Option<String> = None,
    }

    /// Puts text on the clipboard.
    struct ComputerWriteClipboard {
        text: String,
    }

    struct ComputerWriteClipboardResult {
        receipt: Receipt,
        effect: Effect,
        cleanup_complete: bool,
    }

    /// Clicks once or twice.
    struct ComputerClick {
        observation_id: String [1..],
        point: Point,
        button: Button,
    } optional {
        count: u32 [1..=2] = 1,
    }

    /// Moves the pointer.
    struct ComputerMove {
        observation_id: String [1..],
        point: Point,
    }

    /// Moves the pointer with a button held.
    struct ComputerDrag {
        observation_id: String [1..],
        start: Point,
        end: Point,
        button: Button,
    } optional {
        duration_ms: u32 [100..=3000] = 500,
    }

    /// Scrolls at a point.
    struct ComputerScroll {
        observation_id: String [1..],
        point: Point,
        delta_x: i32,
        delta_y: i32,
    } optional {
        unit: Option<ScrollUnit> = None,
    }

    /// Types text.
    struct ComputerTypeText {
        text: String,
    }

    /// Presses keys together.
    struct ComputerPressKeys {} optional {
        keys: Vec<String> = vec![],
    }

    struct ComputerActionResult {
        receipt: Receipt,
        effect: Effect,
        input_cleanup_complete: bool,
    }
}
