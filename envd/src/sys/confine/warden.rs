//! The process that stays outside a worker's PID namespace, and keeps the guards in place.
//!
//! A guard is a mount, and the kernel drops a mount when the host replaces the file under it, as
//! `git config` does. The warden shares the worker's mounts and keeps the right to change them, so it
//! mounts the guard again. When the worker has gone, it disarms new repositories, and removes the
//! placeholders.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, dup2_stdin, dup2_stdout, fork};
use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxAttributes, StatxFlags, inotify};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{PidfdFlags, pidfd_open};

use super::guards::Guard;
use super::placeholder::{Blank, Placeholder};
use super::view::{READ_ONLY, Tree, WRITABLE};
use super::{Confinement, disarm};
use crate::Error;
use crate::sys::reexec::exit;

/// A path that the host has removed gets a placeholder only after this long, so that `rm -r` can finish.
const CALM_MS: u16 = 500;
/// A mount fails while the host is in the middle of replacing its file.
const RETRY_MS: u16 = 5;
const MAX_RETRIES: u32 = 400;
/// The daemon reads only after we have exited, so this must fit in a pipe.
const MAX_NEWS_CHARS: usize = 1000;
const GUARDED: &str = "guarded";

/// The worker's line to its warden.
pub(super) struct Line(UnixStream);

impl Line {
    /// Says that the view is built, and waits until the guards are in it.
    pub(super) fn await_guards(mut self) -> Result<(), Error> {
        let mut answer = String::new();
        (self.0.write_all(b".").and_then(|()| self.0.read_to_string(&mut answer)))
            .map_err(Error::during("cannot guard the sandbox's files"))?;
        if answer == GUARDED { Ok(()) } else { Err(Error(answer)) }
    }
}

/// Returns in a child, since only a child can be in a new PID namespace.
pub(super) fn leave(
    confinement: &Confinement,
    guards: BTreeMap<PathBuf, Guard>,
) -> io::Result<Line> {
    let (near, far) = UnixStream::pair()?;
    let mount_table = File::open("/proc/self/mountinfo")?;
    // SAFETY: this process has one thread.
    let ForkResult::Parent { child } = (unsafe { fork() })? else { return Ok(Line(near)) };
    drop(near);
    // The daemon learns of the worker's end from its socket.
    dup2_stdin(io::stderr()).and(dup2_stdout(io::stderr()))?;
    crate::sys::raise_descriptor_limit();
    let configs =
        guards.iter().filter(|&(_, &guard)| guard == Guard::ReadOnly(Some(Blank::Config)));
    let baselines = configs.map(|(path, _)| disarm::Baseline::of(path)).collect();
    let mut warden = Warden { guards, baselines, beneath: Vec::new(), placeholders: Vec::new() };
    if let Err(error) = warden.serve(confinement, far, &mount_table, child) {
        // A Session never goes on without its guards. Both fail only if nobody is left.
        _ = writeln!(io::stderr(), "{error}");
        // It may have exited.
        _ = kill(child, Signal::SIGKILL);
    }
    let status = waitpid(child, None);
    warden.disarm_new_repositories(confinement);
    warden.release();
    exit((status != Ok(WaitStatus::Exited(child, 0))).into())
}

struct Warden {
    guards: BTreeMap<PathBuf, Guard>,
    /// Each grant for writing, as a second mount that lies under the one that the Session sees.
    ///
    /// A mount point cannot be moved, through whichever mount it is reached. So a pin works from down
    /// here, where it does not cut the grant into parts between which no file could be renamed.
    beneath: Vec<(PathBuf, File)>,
    placeholders: Vec<Placeholder>,
    baselines: Vec<disarm::Baseline>,
}

impl Warden {
    fn serve(
        &mut self,
        confinement: &Confinement,
        mut line: UnixStream,
        mount_table: &File,
        worker: Pid,
    ) -> Result<(), Error> {
        const TASK: &str = "cannot guard the sandbox's files";
        if line.read_exact(&mut [0]).is_err() {
            // The worker has failed, and says why itself.
            return Ok(());
        }
        let worker = rustix::process::Pid::from_raw(worker.as_raw())
            .ok_or(rustix::io::Errno::SRCH)
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()))
            .map_err(Error::during(TASK))?;
        for grant in confinement.writable() {
            let (beneath, _) = crate::sys::pin(grant).map_err(Error::during(TASK))?;
            Tree::of(grant, WRITABLE)?.put(CWD, grant).map_err(Error::during(TASK))?;
            self.beneath.push((grant.into(), beneath));
        }
        let new_names = self.watch_hidden();
        self.mend(true)?;
        line.write_all(GUARDED.as_bytes()).map_err(Error::during(TASK))?;
        drop(line);

        let mut patience = None;
        let mut retries = 0;
        loop {
            let mut sources = vec![
                PollFd::new(worker.as_fd(), PollFlags::POLLIN),
                PollFd::new(mount_table.as_fd(), PollFlags::POLLPRI),
            ];
            sources.extend(new_names.iter().map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN)));
            let is_calm = poll(&mut sources, PollTimeout::from(patience)) == Ok(0);
            if sources[0].any() == Some(true) {
                return Ok(());
            }
            // Which name it was does not matter.
            while new_names.as_ref().is_some_and(|fd| nix::unistd::read(fd, &mut [0; 4096]).is_ok())
            {
            }
            (patience, retries) = match self.mend(is_calm && retries == 0) {
                Ok(is_whole) => ((!is_whole).then_some(CALM_MS), 0),
                Err(_) if retries < MAX_RETRIES => (Some(RETRY_MS), retries + 1),
                Err(error) => return Err(error),
            };
        }
    }

    /// The mount table tells only of a file that is replaced, and not of one that is made anew.
    fn watch_hidden(&self) -> Option<OwnedFd> {
        let hidden = self.guards.iter().filter(|&(_, &guard)| guard == Guard::Hidden);
        let mut folders = hidden
            .filter(|(path, _)| path.exists())
            .filter_map(|(path, _)| path.parent())
            .peekable();
        folders.peek()?;
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        let watch = inotify::init(flags).ok()?;
        for folder in folders {
            let events = inotify::WatchFlags::CREATE | inotify::WatchFlags::MOVED_TO;
            // If the user has no watch left, the mount table still tells of the usual case.
            _ = inotify::add_watch(&watch, folder, events);
        }
        Some(watch)
    }

    /// Mounts each guard that is missing. Tells whether none is left waiting for a placeholder.
    fn mend(&mut self, makes_placeholders: bool) -> Result<bool, Error> {
        use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem};
        let mut is_whole = true;
        for (path, &guard) in &self.guards {
            let failed = |cause| Error(format!("cannot guard {path:?}: {cause}"));
            if let Guard::ReadOnly(Some(blank)) = guard
                && !is_read_only_mount(path)
            {
                if !makes_placeholders && fs::symlink_metadata(path).is_err() {
                    is_whole = false;
                    continue;
                }
                match Placeholder::hold(path, blank) {
                    Ok(held) => self.placeholders.extend(held),
                    // A Session could make nothing there either.
                    Err(cause)
                        if matches!(
                            cause.kind(),
                            NotFound | NotADirectory | PermissionDenied | ReadOnlyFilesystem
                        ) => {}
                    Err(cause) => return Err(failed(cause)),
                }
            }
            self.mount(path, guard).map_err(failed)?;
        }
        Ok(is_whole)
    }

    /// Does nothing if the guard is in place, or if there is nothing to guard.
    fn mount(&self, path: &Path, guard: Guard) -> io::Result<()> {
        let beneath = (self.beneath.iter())
            .find_map(|(grant, folder)| Some((folder, path.strip_prefix(grant).ok()?)));
        if fs::symlink_metadata(path).is_err() {
            return Ok(());
        }
        match (guard, beneath) {
            (Guard::Pinned, Some((grant, below))) if !is_mount(grant, below) => {
                Tree::at(grant, below, 0)?.put(grant, below)
            }
            (Guard::ReadOnly(_), _) if !is_read_only_mount(path) => {
                Tree::at(CWD, path, READ_ONLY)?.put(CWD, path)
            }
            (Guard::Writable, Some((grant, below))) if !is_mount(CWD, path) => {
                Tree::at(grant, below, WRITABLE)?.put(CWD, path)
            }
            (Guard::Hidden, _) if is_exposed(path) => {
                Tree::at(CWD, "/dev/null".as_ref(), READ_ONLY)?.put(CWD, &path.canonicalize()?)
            }
            _ => Ok(()),
        }
    }

    fn disarm_new_repositories(&self, confinement: &Confinement) {
        let is_trusted = |path: &Path| disarm::is_trusted(path, &self.guards, confinement);
        let grants = self.beneath.iter().map(|(grant, _)| grant);
        let disarmed = grants.flat_map(|grant| disarm::grant(grant, is_trusted));
        let news: Vec<_> =
            self.baselines.iter().filter_map(disarm::Baseline::news).chain(disarmed).collect();
        // The daemon logs this, unless it has gone.
        _ = write!(io::stderr(), "{:.MAX_NEWS_CHARS$}", news.join("\n"));
    }

    fn release(self) {
        for placeholder in self.placeholders {
            // One that stays mounted is not removed, and the next sandbox takes it over.
            _ = unmount(&placeholder.path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        }
    }
}

fn is_mount(folder: impl AsFd, path: &Path) -> bool {
    rustix::fs::statx(folder, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn is_read_only_mount(path: &Path) -> bool {
    // A link cannot be changed, only replaced.
    let is_read_only = || {
        path.is_symlink()
            || rustix::fs::statvfs(path)
                .is_ok_and(|found| found.f_flag.contains(StatVfsMountFlags::RDONLY))
    };
    is_mount(CWD, path) && is_read_only()
}

fn is_exposed(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() || found.file_type().is_socket())
}
