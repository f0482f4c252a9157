//! The control side of file transfers. The bytes travel in data frames or HTTP bodies.

use super::{FileInfo, FilePath, Receipt, WriteMode};
use crate::{Sha256Digest, Timestamp};

words! {
    enum DigestAlgorithm { Sha256, }

    #[non_exhaustive]
    enum AbortStatus { Aborted, AlreadyAborted, CommitInProgress, AlreadyCommitted, } + Unrecognized
}

objects! {
    struct ContentDigest {
        algorithm: DigestAlgorithm,
        value: Sha256Digest,
    }

    struct ByteRange {} optional {
        offset: u64 = 0,
        /// At most this many bytes.
        length: Option<u64> = None,
    }

    /// Opens a file for download.
    struct FileOpenReader {
        path: FilePath,
    } optional {
        byte_range: Option<ByteRange> = None,
        transfer_timeout_ms: Option<u64> [1..] = None,
    }

    struct FileOpenReaderResult {
        reader: String [1..],
        info: FileInfo,
        expires_at: Timestamp,
    }

    /// Ends a whole download, and gives the count and digest of what was sent.
    struct FileCloseReader {
        reader: String [1..],
    }

    struct FileCloseReaderResult {
        completion: ReadCompletion,
    }

    struct ReadCompletion {
        produced_bytes: u64,
        digest: ContentDigest,
    }

    /// Stages an upload. The destination does not change before the commit.
    struct FileOpenWriter {
        path: FilePath,
        mode: WriteMode,
    } optional {
        executable: Option<bool> = None,
        transfer_timeout_ms: Option<u64> [1..] = None,
    }

    struct FileOpenWriterResult {
        writer: String [1..],
        max_transfer_bytes: u64,
        expires_at: Timestamp,
    }

    /// Discards an upload.
    struct FileAbortWriter {
        writer: String [1..],
    }

    struct FileAbortWriterResult {
        status: AbortStatus,
    }

    /// Publishes a whole upload, if its count and digest match.
    struct FileCommitWriter {
        writer: String [1..],
        transferred_bytes: u64,
        transfer_digest: ContentDigest,
    }

    struct FileCommitWriterResult {
        info: FileInfo,
        transferred_bytes: u64,
        transfer_digest: ContentDigest,
        receipt: Receipt,
    }
}

impl ContentDigest {
    pub fn sha256(hash: impl Into<[u8; 32]>) -> Self {
        Self::new(DigestAlgorithm::Sha256, Sha256Digest(hash.into()))
    }
}
