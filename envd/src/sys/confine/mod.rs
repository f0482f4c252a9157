//! Putting a worker behind the execution boundary.
//!
//! ```text
//! daemon ── warden ══ keepers' parent (PID 1) ─┬─ worker
//!                  ╰ namespaces                ╰─ keeper ── command
//! ```
//!
//! A boundary that only changes the identity needs no namespace, and there the daemon's child is the worker,
//! unless its user may not run the daemon's program.

mod catch;
mod disarm;
mod filters;
mod guards;
mod harmless;
mod mount_guards;
mod placeholder;
mod privilege;
mod repositories;
mod sockets;
mod view;
mod warden;

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, ForkResult, dup2_stdin, dup2_stdout, fork};
use serde::{Deserialize, Serialize};

pub(crate) use self::catch::{Catch, Caught};
use self::guards::Guards;
pub use self::mount_guards::MountGuards;
#[cfg(feature = "checkpoints")]
pub(crate) use self::placeholder::is_blank_folder;
pub(crate) use self::privilege::why_no_other_user;
pub(crate) use self::repositories::GitUser;
pub(crate) use self::view::{HOME, PROGRAMS, SYSTEM_FOLDERS};
use super::keeper;
use super::reexec::close_inherited_descriptors;
use crate::Error;

/// What a worker does to itself, before it reads a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Confinement {
    pub(crate) identity: Option<User>,
    pub(crate) blocks_privilege_gain: bool,
    /// Whether it has a network namespace of its own.
    pub(crate) denies_network: bool,
    /// With this, the connections that it makes there go to a gateway.
    pub(crate) catch: Option<Catch>,
    /// With these, it sees no other files but the system's programs.
    pub(crate) grants: Option<Vec<Granted>>,
    /// Paths in those that are writable although the host may run them.
    pub(crate) unguarded: Vec<PathBuf>,
    pub(crate) git_user: GitUser,
    /// The daemon's own files.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) working_directory: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) groups: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Granted {
    pub(crate) path: PathBuf,
    pub(crate) is_writable: bool,
    /// The device and inode that the path had at the start.
    pub(crate) was: (u64, u64),
}

/// What a worker has once it is confined.
pub(crate) struct Inside {
    /// Its runtime directory, which may have no path here.
    pub(crate) runtime: File,
    /// Likewise, the folder of its checkpoints.
    pub(crate) checkpoints: Option<File>,
    pub(crate) keepers_parent: Option<UnixStream>,
}

impl Confinement {
    /// The folders that a worker's private one holds.
    pub(crate) const PRIVATE: [&str; 4] = ["runtime", "tmp", "home", "root"];

    /// Another identity, and nothing more.
    pub(crate) fn only_as(user: User) -> Self {
        Self {
            identity: Some(user),
            blocks_privilege_gain: false,
            denies_network: false,
            catch: None,
            grants: None,
            unguarded: Vec::new(),
            git_user: GitUser::from_env(),
            hidden: Vec::new(),
            working_directory: "/".into(),
        }
    }

    pub(crate) fn has_namespaces(&self) -> bool {
        self.denies_network || self.grants.is_some()
    }

    /// Where it sees the files that make its commands trust a gateway.
    pub(crate) fn trust_folder(&self) -> &'static str {
        if self.grants.is_some() { "/run/trust" } else { "/tmp/.trust" }
    }

    /// Whether it has no way to a server of the host, not even a socket in a grant.
    fn is_offline(&self) -> bool {
        self.denies_network && self.catch.is_none()
    }

    fn writable(&self) -> impl Iterator<Item = &Path> {
        self.grants.iter().flatten().filter(|grant| grant.is_writable).map(|grant| &*grant.path)
    }

    /// The caller must have one thread. This may return in another process, which takes its place.
    pub(crate) fn enter(
        &self,
        private: &Path,
        checkpoints: Option<&Path>,
    ) -> Result<Inside, Error> {
        if !self.has_namespaces() {
            let runtime =
                File::open(private.join("runtime")).map_err(Error::during("runtime directory"))?;
            let checkpoints = checkpoints.and_then(|folder| File::open(folder).ok());
            let oom_score = keeper::oom_score();
            privilege::change_identity(self)?;
            let mut keepers_parent = None;
            // The keepers' parent cannot be started later from a program that only root may run.
            if nix::unistd::access("/proc/self/exe", AccessFlags::X_OK) == Err(Errno::EACCES) {
                keepers_parent =
                    Some(self.leave_a_parent(oom_score).map_err(Error::during("cannot fork"))?);
                // The daemon kills a worker by killing its own child.
                prctl::set_pdeathsig(Signal::SIGKILL).map_err(Error::during("prctl"))?;
            }
            return Ok(Inside { runtime, checkpoints, keepers_parent });
        }
        let sockets = sockets::to_hide(self)?;
        let is_privileged = self.unshare().map_err(Error::during(why_no_namespaces()))?;
        let mut guards = Guards::new(self);
        for grant in self.writable() {
            repositories::guard(grant, &self.git_user, &mut guards);
        }
        for path in self.hidden.iter().cloned().chain(sockets) {
            guards.hide(path);
        }
        let warden = warden::leave(self, guards.finish()?).map_err(Error::during("cannot fork"))?;
        let oom_score = keeper::oom_score();
        if self.denies_network {
            raise_loopback().map_err(Error::during("cannot raise the loopback interface"))?;
        }
        self.catch.iter().try_for_each(Catch::set_up)?;
        let checkpoints = checkpoints.and_then(view::apart);
        let runtime = view::build(self, private)?;
        warden.await_guards()?;
        match self.grants {
            Some(_) => filters::limit_files(self, [&runtime].into_iter().chain(&checkpoints)),
            None => filters::limit_sockets(&runtime),
        }
        .map_err(Error::during("cannot apply Landlock, which needs Linux 5.19"))?;
        filters::limit_system_calls(self.blocks_privilege_gain)
            .map_err(Error::during("cannot apply seccomp"))?;
        privilege::give_up(self, is_privileged)?;
        // Both come last, because a change of identity undoes them.
        (prctl::set_dumpable(false).and(prctl::set_pdeathsig(Signal::SIGKILL)))
            .map_err(Error::during("prctl"))?;
        let keepers_parent =
            self.leave_a_parent(oom_score).map_err(Error::during("cannot fork"))?;
        Ok(Inside {
            runtime: runtime.into(),
            checkpoints: checkpoints.map(Into::into),
            keepers_parent: Some(keepers_parent),
        })
    }

    /// Tells whether it did without a user namespace.
    fn unshare(&self) -> nix::Result<bool> {
        let mut kinds = CloneFlags::CLONE_NEWNS
            | CloneFlags::CLONE_NEWPID
            | CloneFlags::CLONE_NEWIPC
            | CloneFlags::CLONE_NEWUTS;
        kinds.set(CloneFlags::CLONE_NEWNET, self.denies_network);
        match unshare(kinds) {
            Err(Errno::EPERM) if self.identity.is_none() => {
                OwnMaps::new().enter().and_then(|()| unshare(kinds)).map(|()| false)
            }
            done => done.map(|()| true),
        }
    }

    /// As the first process of the namespace, the keepers' parent cannot be killed from inside.
    fn leave_a_parent(&self, oom_score: io::Result<File>) -> io::Result<UnixStream> {
        let (near, far) = UnixStream::pair()?;
        // SAFETY: this process has one thread.
        let ForkResult::Parent { child } = (unsafe { fork() })? else { return Ok(near) };
        keeper::raise_oom_score(oom_score);
        if self.grants.is_some() {
            filters::keep_signals_below().map_err(io::Error::other)?;
        }
        dup2_stdin(&far).and(dup2_stdout(&far))?;
        close_inherited_descriptors();
        keeper::become_parent(Some(child))
    }
}

fn why_no_namespaces() -> &'static str {
    let rule = std::fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    match rule.is_ok_and(|rule| rule.trim() == "1") {
        true => {
            "cannot make namespaces; AppArmor forbids that, so install the profile apparmor-eip in /etc/apparmor.d"
        }
        false => {
            "cannot make namespaces; that needs root, or user namespaces, which a container or a sysctl may forbid"
        }
    }
}

fn raise_loopback() -> nix::Result<()> {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
    const UP: u16 = 1;
    let socket = socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // An `ifreq`: a name of 16 bytes, and then the flags.
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[16..18].copy_from_slice(&UP.to_ne_bytes());
    // SAFETY: the kernel reads one `ifreq`, and `request` is as large.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_ioctl, socket.as_raw_fd(), libc::SIOCSIFFLAGS, request.as_ptr())
    })
    .map(drop)
}

/// A user namespace in which this process keeps its own ids.
pub(super) struct OwnMaps([(&'static CStr, String); 3]);

impl OwnMaps {
    pub(super) fn new() -> Self {
        let own = super::identity();
        Self([
            (c"/proc/self/setgroups", "deny".into()),
            (c"/proc/self/uid_map", format!("{0} {0} 1", own.uid)),
            (c"/proc/self/gid_map", format!("{0} {0} 1", own.gid)),
        ])
    }

    /// It allocates nothing.
    pub(super) fn enter(&self) -> nix::Result<()> {
        unshare(CloneFlags::CLONE_NEWUSER)?;
        self.0.iter().try_for_each(|(path, text)| {
            nix::unistd::write(
                open(*path, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty())?,
                text.as_bytes(),
            )
            .map(drop)
        })
    }
}
