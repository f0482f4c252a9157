//! Reading a result from a daemon that knows more than we do.
//!
//! Params are read strictly, and so is everything that the conformance tool checks. A client reads results
//! through [`read_tolerantly`]. Serde has no way to pass that choice down, so the thread holds it.

use std::cell::Cell;

use serde::Deserialize;

thread_local! {
    static IS_TOLERANT: Cell<bool> = const { Cell::new(false) };
}

/// Ignores unknown fields, and takes an unknown word as its type's word for "something else".
///
/// ```
/// use eip_spec::types::{FileKind, FileStatResult};
///
/// let json = r#"{"info": {"path": {"path": "/a"}, "kind": "portal", "colour": "red"}}"#;
/// assert!(serde_json::from_str::<FileStatResult>(json).is_err());
/// assert_eq!(eip_spec::read_tolerantly::<FileStatResult>(json)?.info.kind, FileKind::Other);
/// # Ok::<(), serde_json::Error>(())
/// ```
pub fn read_tolerantly<'a, T: Deserialize<'a>>(json: &'a str) -> serde_json::Result<T> {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_TOLERANT.set(self.0);
        }
    }
    let _restore = Restore(IS_TOLERANT.replace(true));
    serde_json::from_str(json)
}

pub(crate) fn is_tolerant() -> bool {
    IS_TOLERANT.get()
}
