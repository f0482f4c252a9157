//! The files that a worker sees.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use rustix::fs::{CWD, FileType, Mode, fstat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_change, mount_remount, move_mount, open_tree, unmount,
};

use super::{Catch, Confinement, Granted};
use crate::Error;

pub(crate) const HOME: &str = "/run/home";
/// No grant may be above or below one of these.
pub(crate) const SYSTEM_FOLDERS: [&str; 10] =
    ["/proc", "/sys", "/dev", "/run", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"];
pub(crate) const PROGRAMS: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];
/// What ordinary tools read in `/etc`. None of it holds a secret.
const SETTINGS: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "debian_version",
    "fonts",
    "gai.conf",
    "group",
    "host.conf",
    "hosts",
    "inputrc",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "locale.alias",
    "localtime",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "nsswitch.conf",
    "os-release",
    "passwd",
    "perl",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "protocols",
    "resolv.conf",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
    "timezone",
];
/// Folders in `/etc` whose names go on with a version. Java's `management` may hold passwords.
const VERSIONED_SETTINGS: [&str; 2] = ["java", "python"];
/// They name a company's mirror of packages, and are shown unless they seem to hold a login.
const MIRROR_SETTINGS: [&str; 2] = ["npmrc", "pip.conf"];
const SYSTEM_BUNDLES: [&str; 2] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"];
const PROCESSORS: &str = "/sys/devices/system/cpu";
/// A folder with more entries than this is in general use.
const MAX_FROZEN_ENTRIES: usize = 64;
const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

pub(super) const WRITABLE: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
pub(super) const READ_ONLY: u64 = WRITABLE | libc::MOUNT_ATTR_RDONLY;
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
    let network = network_files(confinement, private)?;
    match &confinement.grants {
        Some(grants) => {
            link_home(confinement, &private.join("home")).map_err(Error::during(
                "cannot link the granted folders into the sandbox's home",
            ))?;
            Root(private.join("root")).restrict(grants, network, private)?;
        }
        None => {
            let root = Root("/".into());
            root.keep_most(confinement, private)?;
            // Nothing is made in the machine's own `/etc`.
            let has_place = |path: &str| !path.starts_with("/etc") || Path::new(path).exists();
            (network.into_iter().filter(|(_, path)| has_place(path)))
                .try_for_each(|(tree, path)| root.attach(tree, path))?;
        }
    }
    // The warden hides the files.
    for path in confinement.hidden.iter().filter(|path| path.is_dir()) {
        Root("/".into()).mount(path, "tmpfs", PLAIN | MountFlags::RDONLY, c"mode=0")?;
    }
    rustix::process::umask(umask);
    // The old one may lie under a mount, and `/proc/self/cwd` would lead there.
    rustix::process::chdir("/").map_err(Error::during("cannot leave the working directory"))?;
    Ok(runtime.0)
}

/// A folder, as a mount that is attached nowhere.
pub(super) fn apart(folder: &Path) -> Option<OwnedFd> {
    Tree::of(folder, WRITABLE).ok().map(|tree| tree.0)
}

/// What a Session behind a gateway sees in place of the machine's files, and where.
fn network_files(
    confinement: &Confinement,
    private: &Path,
) -> Result<Vec<(Tree, &'static str)>, Error> {
    let folder = private.join(Catch::FOLDER);
    let mut places = vec![("resolv.conf", "/etc/resolv.conf"), ("hosts", "/etc/hosts")];
    if folder.join("bundle.pem").exists() {
        places.push(("", confinement.trust_folder()));
        // Outside a sandbox, a package that is installed may have to replace it.
        let system = SYSTEM_BUNDLES.into_iter().filter(|path| Path::new(path).exists());
        places.extend(system.filter(|_| confinement.grants.is_some()).map(|it| ("bundle.pem", it)));
    }
    let places = places.into_iter().filter(|_| confinement.catch.is_some());
    places.map(|(name, path)| Ok((Tree::of(&folder.join(name), READ_ONLY)?, path))).collect()
}

/// A tool looks for `~/.rustup` or `~/.m2` in the home folder that it is given.
fn link_home(confinement: &Confinement, home: &Path) -> io::Result<()> {
    let real = confinement.git_user.home().and_then(|home| home.canonicalize().ok());
    let Some(real) = real.filter(|_| confinement.identity.is_none()) else { return Ok(()) };
    for Granted { path, .. } in confinement.grants.iter().flatten() {
        if let Ok(name) = path.strip_prefix(&real)
            && name.to_string_lossy().starts_with('.')
        {
            fs::create_dir_all(home.join(name.parent().unwrap_or(name)))?;
            symlink(path, home.join(name))?;
        }
    }
    Ok(())
}

fn settings() -> impl Iterator<Item = PathBuf> {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    let is_versioned = |entry: &fs::DirEntry| {
        VERSIONED_SETTINGS
            .iter()
            .any(|start| entry.file_name().to_string_lossy().starts_with(start))
    };
    let versioned = (entries("/etc".as_ref()).filter(is_versioned))
        .flat_map(move |folder| entries(&folder.path()))
        .filter(|entry| entry.file_name() != "management");
    let has_no_login = |path: &PathBuf| {
        let text = fs::read_to_string(path).map(|text| text.to_lowercase());
        text.is_ok_and(|text| {
            !["@", "auth", "key", "pass", "token"].iter().any(|sign| text.contains(sign))
        })
    };
    let in_etc = |name| Path::new("/etc").join(name);
    (SETTINGS.iter().copied().map(in_etc))
        .chain(MIRROR_SETTINGS.into_iter().map(in_etc).filter(has_no_login))
        .chain(versioned.map(|entry| entry.path()))
}

/// A copy of the mounts at and below a path.
pub(super) struct Tree(OwnedFd);

impl Tree {
    pub(super) fn of(path: &Path, attributes: u64) -> Result<Self, Error> {
        Self::copy(CWD, path, OpenTreeFlags::empty(), attributes)
            .map_err(Error::during(format_args!("cannot bind {path:?}")))
    }

    /// If the path is a link, this is the link itself.
    pub(super) fn at(folder: impl AsFd, path: &Path, attributes: u64) -> io::Result<Self> {
        Self::copy(folder, path, OpenTreeFlags::AT_SYMLINK_NOFOLLOW, attributes)
    }

    fn copy(
        folder: impl AsFd,
        path: &Path,
        flags: OpenTreeFlags,
        attributes: u64,
    ) -> io::Result<Self> {
        let flags = flags
            | OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE;
        let tree = open_tree(folder, path, flags)?;
        // Private, or what is mounted there later would appear without these attributes.
        let change = libc::mount_attr {
            attr_set: attributes,
            attr_clr: 0,
            propagation: libc::MS_PRIVATE,
            userns_fd: 0,
        };
        // SAFETY: the path ends with NUL, and the size is that of `change`.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                tree.as_raw_fd(),
                c"".as_ptr(),
                libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
                &raw const change,
                size_of_val(&change),
            )
        })
        .map_err(|errno| match errno {
            Errno::ENOSYS => io::Error::other("that needs Linux 5.12 or later"),
            _ => errno.into(),
        })?;
        Ok(Self(tree))
    }

    pub(super) fn put(self, folder: impl AsFd, path: &Path) -> io::Result<()> {
        Ok(move_mount(&self.0, c"", folder, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    }
}

/// The folder that is, or will be, `/`.
struct Root(PathBuf);

impl Root {
    fn keep_most(&self, confinement: &Confinement, private: &Path) -> Result<(), Error> {
        let work = confinement.working_directory.canonicalize().ok();
        let kept = work.as_ref().filter(|work| work.starts_with("/tmp"));
        let kept = kept.map(|work| Ok::<_, Error>((Tree::of(work, 0)?, work))).transpose()?;
        self.attach(Tree::of(&private.join("tmp"), WRITABLE)?, "/tmp")?;
        kept.into_iter().try_for_each(|(tree, path)| self.attach(tree, path))?;
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let is_worked_in = |folder: &Path| {
            let is_work = work
                .as_ref()
                .is_some_and(|work| folder.starts_with(work) && work.parent().is_some());
            is_work || Some(folder) == home.as_deref() || folder.iter().count() <= 2
        };
        let secrets = confinement.hidden.iter().filter(|path| path.is_file());
        let folders: BTreeSet<_> = secrets.filter_map(|path| path.parent()).collect();
        for folder in folders.into_iter().filter(|folder| !is_worked_in(folder)) {
            self.freeze(folder, &confinement.hidden)?;
        }
        self.mount("/proc", "proc", PLAIN | MountFlags::NOEXEC, c"")?;
        let settings = ["/proc/sys", "/proc/sysrq-trigger", "/sys"].map(Path::new);
        settings
            .into_iter()
            .filter(|path| path.exists())
            .try_for_each(|path| self.attach(Tree::of(path, READ_ONLY)?, path))
    }

    /// Shows only the entries that a folder has now, less the hidden ones. So a secret's successor
    /// never appears, under its name or a draft's. A folder that is in general use is left alone.
    fn freeze(&self, folder: &Path, hidden: &[PathBuf]) -> Result<(), Error> {
        let (Ok(was), Ok(entries)) = (folder.metadata(), folder.read_dir()) else { return Ok(()) };
        let paths = entries.flatten().map(|entry| entry.path());
        let shown: Vec<_> =
            paths.filter(|path| !hidden.contains(path)).take(MAX_FROZEN_ENTRIES + 1).collect();
        if shown.len() > MAX_FROZEN_ENTRIES || was.mode() & libc::S_ISVTX != 0 {
            return Ok(());
        }
        // An entry that has just gone is not shown.
        let trees: Vec<_> =
            shown.iter().filter_map(|path| Some((Tree::at(CWD, path, 0).ok()?, path))).collect();
        self.mount(folder, "tmpfs", PLAIN, c"")?;
        trees.into_iter().try_for_each(|(tree, path)| self.attach(tree, path))?;
        // It fails only in a user namespace, whose one user could list the folder already.
        _ = chown(folder, Some(was.uid()), Some(was.gid()));
        fs::set_permissions(folder, was.permissions())
            .and_then(|()| {
                Ok(mount_remount(folder, MountFlags::BIND | MountFlags::RDONLY | PLAIN, c"")?)
            })
            .map_err(Error::during(format_args!("cannot mount {folder:?}")))
    }

    fn restrict(
        &self,
        grants: &[Granted],
        network: Vec<(Tree, &str)>,
        private: &Path,
    ) -> Result<(), Error> {
        self.mount("/", "tmpfs", PLAIN, c"mode=755")?;
        self.add_system()?;
        network.into_iter().try_for_each(|(tree, path)| self.attach(tree, path))?;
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
        for path in settings().chain([PROCESSORS.into()]).filter(|path| path.exists()) {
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

    fn attach(&self, tree: Tree, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, point) = (path.as_ref(), self.at(path.as_ref()));
        let attach = || {
            if FileType::from_raw_mode(fstat(&tree.0)?.st_mode).is_dir() {
                fs::create_dir_all(&point)?;
            } else if !point.exists() {
                fs::create_dir_all(point.parent().unwrap_or(&point))?;
                fs::File::create(&point)?;
            }
            tree.put(CWD, &point)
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
