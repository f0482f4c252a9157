//! The files that a worker sees.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use rustix::fs::{CWD, FileType, Mode, fstat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_change, mount_remount, move_mount, open_tree, unmount,
};

use super::{Confinement, Granted};
use crate::Error;

pub(crate) const HOME: &str = "/run/home";
/// No grant may be above or below one of these.
pub(crate) const SYSTEM_FOLDERS: [&str; 10] =
    ["/proc", "/sys", "/dev", "/run", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"];
pub(crate) const PROGRAMS: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];
/// What ordinary tools read in `/etc`. None of it holds a secret.
const SETTINGS: [&str; 21] = [
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "group",
    "hosts",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "nsswitch.conf",
    "os-release",
    "passwd",
    "pki/ca-trust",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "protocols",
    "resolv.conf",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
];
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
const READ_ONLY: u64 = WRITABLE | libc::MOUNT_ATTR_RDONLY;
/// A device can be written on a read-only mount, and its mode cannot.
const DEVICE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_RDONLY;
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Gives the runtime directory, as a mount that is attached nowhere.
pub(super) fn build(confinement: &Confinement, private: &Path) -> Result<OwnedFd, Error> {
    let changes = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount_change("/", changes)
        .map_err(Error::during("cannot keep mounts from the rest of the machine"))?;
    let runtime = Tree::of(&private.join("runtime"), WRITABLE)?;
    // Another identity must be able to pass through the folders that are made here.
    let umask = rustix::process::umask(Mode::WGRP | Mode::WOTH);
    match &confinement.grants {
        Some(grants) => Root(private.join("root")).restrict(grants, private)?,
        None => Root("/".into()).keep_most(&confinement.working_directory, private)?,
    }
    for path in confinement.hidden.iter().filter(|path| path.exists()) {
        match path.is_dir() {
            true => Root("/".into()).mount(path, "tmpfs", PLAIN | MountFlags::RDONLY, c"mode=0")?,
            false => Root("/".into()).attach(Tree::of("/dev/null".as_ref(), READ_ONLY)?, path)?,
        }
    }
    rustix::process::umask(umask);
    // The old one may lie under a mount, and `/proc/self/cwd` would lead there.
    rustix::process::chdir("/").map_err(Error::during("cannot leave the working directory"))?;
    Ok(runtime.0)
}

/// A copy of the mounts at and below a path.
struct Tree(OwnedFd);

impl Tree {
    fn of(path: &Path, attributes: u64) -> Result<Self, Error> {
        let copy = || {
            let flags = OpenTreeFlags::OPEN_TREE_CLONE
                | OpenTreeFlags::OPEN_TREE_CLOEXEC
                | OpenTreeFlags::AT_RECURSIVE;
            let tree = open_tree(CWD, path, flags)?;
            // Private, or what is mounted there later would appear without these attributes.
            let change = libc::mount_attr {
                attr_set: attributes,
                attr_clr: 0,
                propagation: libc::MS_PRIVATE,
                userns_fd: 0,
            };
            let (whole, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&change));
            // SAFETY: the path ends with NUL, and `size` is that of `change`.
            Errno::result(unsafe {
                libc::syscall(
                    libc::SYS_mount_setattr,
                    tree.as_raw_fd(),
                    c"".as_ptr(),
                    whole,
                    &raw const change,
                    size,
                )
            })?;
            io::Result::Ok(Self(tree))
        };
        copy().map_err(Error::during(format_args!("cannot bind {path:?}")))
    }
}

/// The folder that is, or will be, `/`.
struct Root(PathBuf);

impl Root {
    fn keep_most(&self, working_directory: &Path, private: &Path) -> Result<(), Error> {
        let real = working_directory.canonicalize().ok().filter(|real| real.starts_with("/tmp"));
        let kept = real.map(|real| Ok::<_, Error>((Tree::of(&real, 0)?, real))).transpose()?;
        self.attach(Tree::of(&private.join("tmp"), WRITABLE)?, "/tmp")?;
        kept.into_iter().try_for_each(|(tree, path)| self.attach(tree, path))?;
        self.mount("/proc", "proc", PLAIN | MountFlags::NOEXEC, c"")?;
        let settings = ["/proc/sys", "/proc/sysrq-trigger", "/sys"].map(Path::new);
        settings
            .into_iter()
            .filter(|path| path.exists())
            .try_for_each(|path| self.attach(Tree::of(path, READ_ONLY)?, path))
    }

    fn restrict(&self, grants: &[Granted], private: &Path) -> Result<(), Error> {
        self.mount("/", "tmpfs", PLAIN, c"mode=755")?;
        self.add_system()?;
        self.attach(Tree::of(&private.join("tmp"), WRITABLE)?, "/tmp")?;
        self.attach(Tree::of(&private.join("home"), WRITABLE)?, HOME)?;
        // A write beside a grant must fail, and not vanish with the Session.
        let mut frames = vec![PathBuf::from("/")];
        for Granted { path, is_writable, was } in grants {
            let tree = Tree::of(path, if *is_writable { WRITABLE } else { READ_ONLY })?;
            if !fstat(&tree.0).is_ok_and(|now| (now.st_dev, now.st_ino) == *was) {
                return Err(Error(format!(
                    "the granted folder {path:?} has been replaced since the daemon started"
                )));
            }
            let top: PathBuf = path.components().take(3).collect();
            if path.starts_with("/tmp") && top != *path && !frames.contains(&top) {
                self.mount(&top, "tmpfs", PLAIN, c"mode=755")?;
                frames.push(top);
            }
            self.attach(tree, path)?;
        }
        // Read-only, since root needs no capability to write the kernel's settings.
        self.mount("/proc", "proc", PLAIN | MountFlags::NOEXEC | MountFlags::RDONLY, c"")?;
        let finish = || {
            for frame in frames {
                mount_remount(self.at(&frame), MountFlags::BIND | MountFlags::RDONLY | PLAIN, c"")?;
            }
            rustix::process::chdir(&self.0)?;
            rustix::process::pivot_root(".", ".")?;
            unmount(".", UnmountFlags::DETACH)
        };
        finish().map_err(Error::during("cannot change the root"))
    }

    fn add_system(&self) -> Result<(), Error> {
        for folder in PROGRAMS.map(Path::new) {
            match fs::read_link(folder) {
                Ok(target) => self.link(folder, target)?,
                Err(_) if folder.exists() => self.attach(Tree::of(folder, READ_ONLY)?, folder)?,
                Err(_) => {}
            }
        }
        for path in
            SETTINGS.iter().map(|name| Path::new("/etc").join(name)).filter(|path| path.exists())
        {
            self.attach(Tree::of(&path, READ_ONLY)?, &path)?;
        }
        for path in
            DEVICES.iter().map(|name| Path::new("/dev").join(name)).filter(|path| path.exists())
        {
            self.attach(Tree::of(&path, DEVICE)?, &path)?;
        }
        self.mount(
            "/dev/pts",
            "devpts",
            MountFlags::NOSUID | MountFlags::NOEXEC,
            c"newinstance,ptmxmode=666,mode=620",
        )?;
        self.mount("/dev/shm", "tmpfs", PLAIN, c"mode=1777")?;
        let links = [
            ("ptmx", "pts/ptmx"),
            ("fd", "/proc/self/fd"),
            ("stdin", "fd/0"),
            ("stdout", "fd/1"),
            ("stderr", "fd/2"),
        ];
        links
            .into_iter()
            .try_for_each(|(name, target)| self.link(&Path::new("/dev").join(name), target))
    }

    fn at(&self, path: &Path) -> PathBuf {
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    fn link(&self, path: &Path, target: impl AsRef<Path>) -> Result<(), Error> {
        symlink(target, self.at(path)).map_err(Error::during(format_args!("cannot link {path:?}")))
    }

    fn attach(&self, Tree(tree): Tree, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, point) = (path.as_ref(), self.at(path.as_ref()));
        let attach = || {
            if FileType::from_raw_mode(fstat(&tree)?.st_mode).is_dir() {
                fs::create_dir_all(&point)?;
            } else if !point.exists() {
                fs::create_dir_all(point.parent().unwrap_or(&point))?;
                fs::File::create(&point)?;
            }
            io::Result::Ok(move_mount(
                &tree,
                c"",
                CWD,
                &point,
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )?)
        };
        attach().map_err(Error::during(format_args!("cannot mount {path:?}")))
    }

    fn mount(
        &self,
        path: impl AsRef<Path>,
        kind: &str,
        flags: MountFlags,
        options: &CStr,
    ) -> Result<(), Error> {
        let (path, point) = (path.as_ref(), self.at(path.as_ref()));
        (fs::create_dir_all(&point).and_then(|()| Ok(mount(kind, &point, kind, flags, options)?)))
            .map_err(Error::during(format_args!("cannot mount {path:?}")))
    }
}
