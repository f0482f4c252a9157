//! What the daemon and a keeper say to each other. Both are the same executable.

use std::ffi::{CStr, CString};
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use bytes::{Buf, BufMut};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// A tag and a number.
pub(super) type Packet = [u8; 5];

fn pack(tag: u8, number: i32) -> Packet {
    let [a, b, c, d] = number.to_ne_bytes();
    [tag, a, b, c, d]
}

fn unpack([tag, number @ ..]: Packet) -> (u8, i32) {
    (tag, i32::from_ne_bytes(number))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// A [`Launch`] of this many bytes follows. Its three streams and its lifeline come with the packet.
    Launch(i32),
    /// Send this signal to the command's group.
    Signal(i32),
    /// Send SIGTERM to the command's group, and to those of what it has left behind.
    Terminate,
    /// Kill the whole tree.
    End,
    /// A path of this many bytes follows. Remove that folder when the socket closes.
    Sweep(i32),
}

impl Order {
    pub(super) fn encode(self) -> Packet {
        match self {
            Self::Launch(len) => pack(1, len),
            Self::Signal(signal) => pack(2, signal),
            Self::End => pack(3, 0),
            Self::Sweep(len) => pack(4, len),
            Self::Terminate => pack(5, 0),
        }
    }

    pub(super) fn decode(packet: Packet) -> Option<Self> {
        match unpack(packet) {
            (1, len) => Some(Self::Launch(len)),
            (2, signal) => Some(Self::Signal(signal)),
            (3, _) => Some(Self::End),
            (4, len) => Some(Self::Sweep(len)),
            (5, _) => Some(Self::Terminate),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    Started {
        pid: i32,
    },
    /// Nothing runs, and the keeper is free.
    NotStarted {
        errno: i32,
    },
    /// The first process has ended with this wait status. If it was the `last`, the keeper is free.
    Exited {
        status: i32,
        last: bool,
    },
    /// The rest of the tree is gone, and the keeper is free.
    Clean,
    /// Some of the tree cannot be killed.
    Stuck,
}

impl Report {
    pub(super) fn encode(self) -> Packet {
        match self {
            Self::Started { pid } => pack(1, pid),
            Self::NotStarted { errno } => pack(2, errno),
            Self::Exited { status, last } => pack(3 + u8::from(last), status),
            Self::Clean => pack(5, 0),
            Self::Stuck => pack(6, 0),
        }
    }

    pub(super) fn decode(packet: Packet) -> Option<Self> {
        match unpack(packet) {
            (1, pid) => Some(Self::Started { pid }),
            (2, errno) => Some(Self::NotStarted { errno }),
            (tag @ (3 | 4), status) => Some(Self::Exited { status, last: tag == 4 }),
            (5, _) => Some(Self::Clean),
            (6, _) => Some(Self::Stuck),
            _ => None,
        }
    }
}

/// A command, ready for `execve`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub(crate) directory: CString,
    /// The first is the program's path.
    pub(crate) arguments: Vec<CString>,
    /// Each is `NAME=value`.
    pub(crate) environment: Vec<CString>,
    pub(crate) cpu_seconds: Option<u64>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) process_count: Option<u64>,
    /// Whether its stdin is to be its controlling terminal.
    pub(crate) has_terminal: bool,
}

impl Launch {
    /// With the [`Order`] that announces it.
    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        body.put_u64(self.cpu_seconds.unwrap_or(0));
        body.put_u64(self.memory_bytes.unwrap_or(0));
        body.put_u64(self.process_count.unwrap_or(0));
        body.put_u64(self.has_terminal.into());
        body.put_u64(self.arguments.len() as u64);
        for text in [&self.directory].into_iter().chain(&self.arguments).chain(&self.environment) {
            body.put_slice(text.as_bytes_with_nul());
        }
        let len = body.len().try_into().map_err(|_| io::ErrorKind::ArgumentListTooLong)?;
        Ok([&Order::Launch(len).encode(), &body[..]].concat())
    }

    pub(super) fn decode(mut body: &[u8]) -> Option<Self> {
        let [cpu_seconds, memory_bytes, process_count, terminal, arguments] =
            [(); 5].map(|()| body.try_get_u64().ok().filter(|&number| number > 0));
        let texts = body.split_inclusive(|&byte| byte == 0);
        let mut texts = texts.flat_map(CStr::from_bytes_with_nul).map(CString::from);
        Some(Self {
            directory: texts.next()?,
            arguments: texts.by_ref().take(arguments?.try_into().ok()?).collect(),
            environment: texts.collect(),
            cpu_seconds,
            memory_bytes,
            process_count,
            has_terminal: terminal.is_some(),
        })
    }
}

pub(crate) fn send_with(
    socket: impl AsFd,
    bytes: &[u8],
    descriptors: &[RawFd],
) -> io::Result<usize> {
    let (socket, rights) = (socket.as_fd().as_raw_fd(), [ControlMessage::ScmRights(descriptors)]);
    Ok(sendmsg::<()>(socket, &[IoSlice::new(bytes)], &rights, MsgFlags::MSG_NOSIGNAL, None)?)
}

/// Fills `bytes`, and gives the descriptors that came with them. `None` once the daemon has gone.
pub(crate) fn receive_with(socket: impl AsFd, bytes: &mut [u8]) -> Option<Vec<OwnedFd>> {
    let (len, mut space) = (bytes.len(), nix::cmsg_space!([RawFd; 4]));
    let (socket, mut parts) = (socket.as_fd().as_raw_fd(), [IoSliceMut::new(bytes)]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC | MsgFlags::MSG_WAITALL;
    let message = recvmsg::<()>(socket, &mut parts, Some(&mut space), flags).ok()?;
    let mut descriptors = Vec::new();
    for control in message.cmsgs().into_iter().flatten() {
        if let ControlMessageOwned::ScmRights(received) = control {
            // SAFETY: the kernel has just made these descriptors for this process alone.
            descriptors.extend(received.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    (message.bytes == len).then_some(descriptors)
}
