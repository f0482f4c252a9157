//! Bytes that go with a call or its result. A few go in the message, and more wait in the spool.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;

use eip_spec::types::{Parcel, ParcelToSend, XDone, XParcelRelease};
use eip_spec::{Data, Error, ErrorType};

use crate::base::fence::Fence;
use crate::base::{Outcome, size};
use crate::methods::Op;
use crate::methods::files::{Operand, Staged};

const MAX_INLINE_BYTES: u64 = 128 << 10;
/// A reply that names one may be lost, and then nobody releases it.
const MAX_PARCELS: usize = 32;

/// A Session's, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Parcels(VecDeque<(String, Arc<Staged>)>);

impl Parcels {
    pub(crate) fn keep(&mut self, name: String, content: Staged) {
        self.forget(&name);
        if self.0.len() == MAX_PARCELS {
            self.0.pop_front();
        }
        self.0.push_back((name, content.into()));
    }

    pub(crate) fn get(&self, name: &str) -> Outcome<Arc<Staged>> {
        let found = self.0.iter().find(|(own, _)| own == name);
        found.map(|(_, content)| content.clone()).ok_or_else(unknown)
    }

    fn forget(&mut self, name: &str) -> Option<Arc<Staged>> {
        let at = self.0.iter().position(|(own, _)| own == name)?;
        self.0.remove(at).map(|(_, content)| content)
    }
}

fn unknown() -> Error {
    Error::new(ErrorType::InvalidHandle, "the parcel is not one of this Session's")
        .with_field("name")
}

pub(crate) fn release(op: &Op, params: XParcelRelease) -> Outcome<XDone> {
    // Its file is deleted once the lock is free.
    let _released = op.resources.parcels.lock().forget(&params.name);
    Ok(XDone::new())
}

/// Room for a parcel. A failure to write it is told of the working directory.
pub(crate) fn spool(op: &Op) -> Outcome<Staged> {
    let spelled = op.resources.working_directory.clone().into();
    Staged::for_archive(op, Operand::target(&Fence::default(), "parcel", spelled)?)
}

/// What a call has brought, from its start. The second half holds its charge.
pub(super) fn unwrap(op: &Op, parcel: ParcelToSend) -> Outcome<(File, Arc<Staged>)> {
    let content = match (parcel.data, parcel.name) {
        (None, Some(name)) => op.resources.parcels.lock().forget(&name).ok_or_else(unknown)?,
        (Some(Data(bytes)), None) => {
            let mut content = spool(op)?;
            content.write_all(&bytes).map_err(|cause| content.destination.failed(cause))?;
            content.into()
        }
        _ => {
            return Err(Error::new(
                ErrorType::InvalidParams,
                "a parcel has either `data` or `name`",
            ));
        }
    };
    let (mut file, _) = content.read_back()?;
    file.rewind().map_err(|cause| content.destination.failed(cause))?;
    Ok((file, content))
}

/// A parcel for a result, while it is written.
pub(super) struct Wrapper<'a> {
    op: &'a Op,
    /// What the spool does not have yet.
    buffer: Vec<u8>,
    spooled: Option<Staged>,
    len: u64,
}

impl<'a> Wrapper<'a> {
    pub(super) fn new(op: &'a Op) -> Self {
        Self { op, buffer: Vec::new(), spooled: None, len: 0 }
    }

    pub(super) fn finish(mut self) -> io::Result<Parcel> {
        // Two must fit in a reply, in base64.
        let most = MAX_INLINE_BYTES.min(self.op.limits().max_response_bytes / 8);
        if self.len > most {
            self.spill()?;
        }
        let Some(content) = self.spooled else {
            return Ok(Parcel::new(self.len, Some(Data(self.buffer.into())), None));
        };
        let name = format!("parcel-{}", self.op.common().next_serial());
        self.op.resources.parcels.lock().keep(name.clone(), content);
        Ok(Parcel::new(self.len, None, Some(name)))
    }

    fn spill(&mut self) -> io::Result<()> {
        let spooled = self.spooled.take().map_or_else(|| spool(self.op), Ok);
        self.spooled.insert(spooled.map_err(io::Error::other)?).write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }
}

impl Write for Wrapper<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.buffer.extend_from_slice(bytes);
        self.len += bytes.len() as u64;
        if self.buffer.len() > size(MAX_INLINE_BYTES) {
            self.spill()?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
