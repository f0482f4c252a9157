//! The kernel's notices of changes to files.

use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use eip_spec::types::ChangeKind;
use nix::poll::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

/// Stands for one watched file or folder, whatever its name becomes.
pub(crate) type Mark = i32;

pub(crate) enum Notice {
    /// Something happened to `name` in a folder, or with no name to the marked thing itself.
    Changed { mark: Mark, name: Option<OsString>, kind: ChangeKind, is_folder: bool },
    /// The kernel's queue was full.
    Lost,
}

#[derive(Debug)]
pub(crate) struct Inotify(OwnedFd);

impl Inotify {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?))
    }

    /// Asks for notice of the names that come and go in a folder.
    pub(crate) fn mark_names(&self, folder: &Path) -> io::Result<Mark> {
        Ok(inotify::add_watch(&self.0, folder, Self::NAMES)?)
    }

    /// Asks for notice of every change. At the kernel's limit, the error is `StorageFull`.
    pub(crate) fn mark(&self, path: &Path) -> io::Result<Mark> {
        let content = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::EXCL_UNLINK;
        let own_name = WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
        Ok(inotify::add_watch(&self.0, path, Self::NAMES | content | own_name)?)
    }

    const NAMES: WatchFlags = WatchFlags::CREATE.union(WatchFlags::DELETE).union(WatchFlags::MOVE);

    pub(crate) fn unmark(&self, mark: Mark) {
        // It fails if the kernel has dropped the mark already, along with its file.
        _ = inotify::remove_watch(&self.0, mark);
    }

    /// Waits for notices. Gives `None` once the other end of `lifeline` has closed.
    pub(crate) fn wait(
        &self,
        lifeline: &PipeReader,
        timeout_ms: Option<u16>,
    ) -> io::Result<Option<Vec<Notice>>> {
        let mut polled =
            [lifeline.as_fd(), self.0.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut polled, timeout_ms) {
            Ok(_) if polled[0].any() != Some(false) => return Ok(None),
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        let mut notices = Vec::new();
        loop {
            match reader.next() {
                Ok(event) => notices.extend(notice(&event)),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(Some(notices)),
                Err(errno) => return Err(errno.into()),
            }
            if reader.is_buffer_empty() {
                return Ok(Some(notices));
            }
        }
    }
}

fn notice(event: &inotify::Event) -> Option<Notice> {
    let has = |flags| event.events().intersects(flags);
    let kind = if has(ReadFlags::QUEUE_OVERFLOW) {
        return Some(Notice::Lost);
    } else if has(ReadFlags::IGNORED) {
        return None;
    } else if has(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
        ChangeKind::Created
    } else if has(ReadFlags::MODIFY | ReadFlags::ATTRIB) {
        ChangeKind::Modified
    } else {
        ChangeKind::Removed
    };
    let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into());
    Some(Notice::Changed { mark: event.wd(), name, kind, is_folder: has(ReadFlags::ISDIR) })
}
