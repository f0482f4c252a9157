//! Data frames, which carry file content beside the JSON messages of a framed carrier.

use std::fmt;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

const MAGIC: &[u8; 5] = b"EIPD\x01";
const HEADER_LEN: usize = 24;

/// What a framed carrier moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// A request or a reply.
    Control(String),
    Data(Frame),
}

/// Names a transfer: its Session and its handle.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    session: Arc<str>,
    handle: Arc<str>,
}

impl Address {
    /// Fails unless each part has 1 to 65,535 bytes.
    pub fn new(session: &str, handle: &str) -> Result<Self, InvalidFrame> {
        if [session, handle].iter().any(|part| !(1..=0xffff).contains(&part.len())) {
            return Err(InvalidFrame("the Session id and the handle must have 1 to 65535 bytes"));
        }
        Ok(Self { session: session.into(), handle: handle.into() })
    }

    /// For the mount dialect of EIP 0.1, whose frames name no Session.
    #[must_use]
    pub fn without_session(&self) -> Self {
        Self { session: "".into(), handle: self.handle.clone() }
    }

    pub fn session(&self) -> &str {
        &self.session
    }

    pub fn handle(&self) -> &str {
        &self.handle
    }

    /// The bytes of a frame that are not its payload.
    pub fn overhead(&self) -> usize {
        HEADER_LEN + self.session.len() + self.handle.len()
    }

    pub fn frame(&self, offset: u64, kind: Kind) -> Frame {
        Frame { address: self.clone(), offset, kind }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub address: Address,
    /// Counts this transfer's bytes from 0.
    pub offset: u64,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Attach,
    Attached,
    /// The bytes from `offset` on. Never empty.
    Chunk(Bytes),
    /// `offset` is the total.
    End,
    EndAck,
    Reset(Reset),
    /// Every chunk up to `offset` has been taken.
    Credit,
    /// An extension: like `Attach`, on any number of connections in turn. Of a download, the host has
    /// `offset` bytes.
    Resume,
    /// Of a download, chunks up to `offset` follow at once. Of an upload, that much has been taken.
    Resumed,
}

/// Why a transfer was cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    Protocol = 1,
    Denied,
    Expired,
    Source,
    Limit,
    Cancelled,
    Internal,
}

impl Reset {
    fn from_status(status: u16) -> Option<Self> {
        use Reset::*;
        [Protocol, Denied, Expired, Source, Limit, Cancelled, Internal]
            .into_iter()
            .find(|&reset| reset as u16 == status)
    }
}

impl fmt::Display for Reset {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Protocol => "a frame broke the protocol",
            Self::Denied => "the handle is unknown",
            Self::Expired => "it ran out of time",
            Self::Source => "the file could not be read or written",
            Self::Limit => "it passed a size limit, or the disk is full",
            Self::Cancelled => "it was cancelled",
            Self::Internal => "the daemon failed",
        })
    }
}

/// Bytes that are not a data frame. The carrier cannot go on after them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid data frame: {0}")]
pub struct InvalidFrame(&'static str);

impl Frame {
    pub fn payload(&self) -> &[u8] {
        match &self.kind {
            Kind::Chunk(payload) => payload,
            _ => &[],
        }
    }

    pub fn encoded_len(&self) -> usize {
        self.address.overhead() + self.payload().len()
    }

    /// Appends all of the frame but its payload, which a writer can then send without a copy.
    ///
    /// # Panics
    /// If the payload has 4 GiB or more.
    pub fn encode_head(&self, out: &mut Vec<u8>) {
        let (kind, status) = match self.kind {
            Kind::Attach => (1, 0),
            Kind::Attached => (2, 0),
            Kind::Chunk(_) => (3, 0),
            Kind::End => (4, 0),
            Kind::EndAck => (5, 0),
            Kind::Reset(reset) => (6, reset as u16),
            Kind::Credit => (7, 0),
            Kind::Resume => (129, 0),
            Kind::Resumed => (130, 0),
        };
        let names = match self.address.session() {
            "" => [self.address.handle(), ""],
            session => [session, self.address.handle()],
        };
        out.put_slice(MAGIC);
        out.put_u8(kind);
        out.put_u16(status);
        for name in names {
            out.put_u16(name.len().try_into().expect("`Address::new` checked the length"));
        }
        out.put_u64(self.offset);
        out.put_u32(self.payload().len().try_into().expect("a payload is below 4 GiB"));
        for name in names {
            out.put_slice(name.as_bytes());
        }
    }

    pub fn encode(&self) -> Bytes {
        let mut out = Vec::with_capacity(self.encoded_len());
        self.encode_head(&mut out);
        out.put_slice(self.payload());
        out.into()
    }

    pub fn decode(bytes: Bytes) -> Result<Self, InvalidFrame> {
        Self::decode_naming(bytes, Address::new)
    }

    /// For the mount dialect. There the handle stands first, and there is no credit.
    pub fn decode_sessionless(bytes: Bytes) -> Result<Self, InvalidFrame> {
        let frame = Self::decode_naming(bytes, |handle, second| match second {
            "" => Ok(Address::new(handle, handle)?.without_session()),
            _ => Err(InvalidFrame("this dialect names only a handle")),
        })?;
        if matches!(frame.kind, Kind::Credit | Kind::Resume | Kind::Resumed) {
            Err(InvalidFrame("this dialect has no credit, and does not resume"))
        } else {
            Ok(frame)
        }
    }

    fn decode_naming(
        mut bytes: Bytes,
        address: fn(&str, &str) -> Result<Address, InvalidFrame>,
    ) -> Result<Self, InvalidFrame> {
        if bytes.len() < HEADER_LEN || !bytes.starts_with(MAGIC) {
            return Err(InvalidFrame("it does not start with a header of profile 1"));
        }
        bytes.advance(MAGIC.len());
        let (kind, status) = (bytes.get_u8(), bytes.get_u16());
        let (session_len, handle_len) =
            (usize::from(bytes.get_u16()), usize::from(bytes.get_u16()));
        let (offset, payload_len) = (bytes.get_u64(), bytes.get_u32() as usize);
        if bytes.len().checked_sub(session_len + handle_len) != Some(payload_len) {
            return Err(InvalidFrame("its lengths do not add up"));
        }
        let (session, handle) = (bytes.split_to(session_len), bytes.split_to(handle_len));
        let (Ok(session), Ok(handle)) = (str::from_utf8(&session), str::from_utf8(&handle)) else {
            return Err(InvalidFrame("the Session id and the handle must be UTF-8"));
        };
        let kind = match (kind, status, payload_len) {
            (1, 0, 0) if offset == 0 => Kind::Attach,
            (2, 0, 0) if offset == 0 => Kind::Attached,
            (3, 0, 1..) if offset.checked_add(payload_len as u64).is_some() => Kind::Chunk(bytes),
            (4, 0, 0) => Kind::End,
            (5, 0, 0) => Kind::EndAck,
            (6, _, 0) => Kind::Reset(Reset::from_status(status).ok_or(InvalidFrame("bad status"))?),
            (7, 0, 0) => Kind::Credit,
            (129, 0, 0) => Kind::Resume,
            (130, 0, 0) => Kind::Resumed,
            _ => return Err(InvalidFrame("its kind, status, offset and payload do not agree")),
        };
        Ok(address(session, handle)?.frame(offset, kind))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn chunk() -> Frame {
        Address::new("s", "hh").unwrap().frame(258, Kind::Chunk("abc".into()))
    }

    #[test]
    fn the_layout_is_big_endian() {
        let bytes = b"EIPD\x01\x03\0\0\0\x01\0\x02\0\0\0\0\0\0\x01\x02\0\0\0\x03shhabc";
        assert_eq!(chunk().encode(), &bytes[..]);
        assert_eq!(Frame::decode(bytes[..].into()), Ok(chunk()));
    }

    proptest! {
        #[test]
        fn a_damaged_frame_is_refused_or_means_what_it_says(at in 0..30usize, byte: u8, len in 20..=30usize) {
            let mut bytes = chunk().encode().to_vec();
            bytes[at] = byte;
            bytes.truncate(len);
            if let Ok(frame) = Frame::decode(bytes.clone().into()) {
                prop_assert_eq!(frame.encode(), bytes);
            }
        }
    }
}
