//! Bytes that go with a call or its result: in the message if they are few, and else by a transfer.

use crate::Data;

extension_params! {
    /// One of the two.
    struct ParcelToSend {} optional {
        data: Option<Data> = None,
        /// The name of a committed `x.parcel.open_writer`. The call uses it up.
        name: Option<String> = None,
    }

    /// Opens a download of a parcel that a result has named.
    struct XParcelOpenReader {
        name: String [1..=128],
    }

    /// Opens an upload, whose commit keeps the bytes as a parcel for a later call.
    struct XParcelOpenWriter {
        name: String [1..=128],
    }

    /// Forgets a parcel.
    struct XParcelRelease {
        name: String [1..=128],
    }
}

extension_results! {
    /// It has either `data` or `name`.
    struct Parcel {
        size_bytes: u64,
        data: Option<Data>,
        name: Option<String>,
    }
}
