//! A command's streams, as a transfer uses them.

use std::io;

use bytes::Bytes;
use eip_spec::{Error, ErrorType};

use super::output::Output;
use super::table::Lease;
use crate::base::Outcome;
use crate::methods::Op;

/// One stream of output. The command is not collected while this is held.
pub(crate) struct OutputTap {
    process: Lease,
    stream: usize,
}

impl OutputTap {
    pub(crate) fn open(op: &Op, reference: &str, start_offset: u64) -> Outcome<Self> {
        let (process, stream) = op.resources.commands.lock().by_reference(reference)?;
        let tap = Self { process, stream };
        check_start(start_offset, tap.output().end()).map(|()| tap)
    }

    fn output(&self) -> &Output {
        &self.process.streams[self.stream]
    }

    /// Waits for the bytes at `offset`. It gives none at the stream's end, or if those are gone.
    pub(crate) async fn read(&self, offset: u64, most: u64) -> Outcome<Bytes> {
        self.output().moves_from(offset).await;
        let (start, bytes) = self.output().read(offset, self.output().end(), most)?;
        Ok(if start == offset { bytes } else { Bytes::new() })
    }

    /// Lets a paced command go on, since the host has all before `offset`.
    pub(crate) fn let_go(&self, offset: u64) {
        self.output().note_read_from(offset);
    }
}

pub(super) fn check_start(start_offset: u64, end: u64) -> Outcome<()> {
    if start_offset > end {
        let why = format!("start_offset: the stream has {end} bytes");
        return Err(Error::new(ErrorType::InvalidParams, why).with_field("start_offset"));
    }
    Ok(())
}

/// A command's standard input.
pub(crate) struct InputTap(Lease);

impl InputTap {
    pub(crate) fn open(op: &Op, handle: &str) -> Outcome<Self> {
        let process = super::by_handle(op, handle)?;
        process.stdin.check_open().map(|()| Self(process))
    }

    pub(crate) async fn write(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.stdin.write_all(bytes).await
    }
}
