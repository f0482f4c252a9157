//! The next content of a file.

use std::any::Any;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufReader, ErrorKind, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::LazyLock;

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags, XattrFlags, fallocate, fgetxattr,
    flistxattr, fsetxattr, linkat, openat, renameat, renameat_with, unlinkat,
};
use rustix::io::Errno;

use crate::holes::Sparsely;
use crate::{BUFFER_BYTES, Caller, Spot, in_words};

/// The next content of a file. Dropping it leaves nothing behind.
#[derive(Debug)]
pub struct Draft {
    file: File,
    place: Place,
    keeps_holes: bool,
}

#[derive(Debug)]
enum Place {
    /// On the destination's filesystem, with no name. It vanishes even if this process is killed.
    Unnamed,
    Hidden(Hidden),
    /// Anywhere else, so that it can only be copied into place.
    Aside,
}

/// A hidden name. Whatever has it is removed on drop.
#[derive(Debug)]
pub(crate) struct Hidden {
    pub(crate) spot: Spot,
    _held: Box<dyn Any + Send + Sync>,
}

/// How a draft takes the place of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// In one step.
    Rename,
    /// Its bytes are copied over the old ones, because a new file would lack something that the old has.
    InPlace,
}

impl Hidden {
    pub(crate) fn beside(caller: &dyn Caller, spot: &Spot) -> Self {
        let (name, held) = caller.hidden_name(&spot.folder.path);
        Self { spot: spot.sibling(name), _held: held }
    }

    pub(crate) fn rename(&self, to: &Spot, flags: RenameFlags) -> rustix::io::Result<()> {
        let Spot { folder, name } = &self.spot;
        match flags.is_empty() {
            true => renameat(&folder.file, name, &to.folder.file, &to.name),
            false => renameat_with(&folder.file, name, &to.folder.file, &to.name, flags),
        }
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        // After a rename, nothing has the name.
        _ = unlinkat(&self.spot.folder.file, &self.spot.name, AtFlags::empty());
    }
}

impl Draft {
    /// Starts a draft in the folder of `spot`, with the permission `bits` less the umask.
    pub fn beside(caller: &dyn Caller, spot: &Spot, bits: u32) -> io::Result<Self> {
        // Only through /proc can a file be given a name later.
        static CAN_LINK: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/self/fd").is_dir());
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let open = || openat(&spot.folder.file, c".", flags, Mode::from_raw_mode(bits));
        match CAN_LINK.then(open) {
            None | Some(Err(Errno::OPNOTSUPP | Errno::ISDIR)) => Self::hidden(caller, spot, bits),
            Some(file) => Ok(Self::new(file?.into(), Place::Unnamed)),
        }
    }

    /// Likewise, for content that is at hand. A hidden name for so short a time is cheaper than none.
    pub fn hidden(caller: &dyn Caller, spot: &Spot, bits: u32) -> io::Result<Self> {
        let hidden = Hidden::beside(caller, spot);
        let file = hidden.spot.open(OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, bits)?;
        Ok(Self::new(file, Place::Hidden(hidden)))
    }

    /// Takes a file that is not beside any destination.
    pub fn aside(file: File) -> Self {
        Self::new(file, Place::Aside)
    }

    /// Starts a draft for [`save`](Self::save), and fails at once if that would be refused. The `bits`,
    /// less the umask, are for a new file.
    pub fn to_save(caller: &dyn Caller, spot: &Spot, bits: u32) -> io::Result<Self> {
        let Some(old) = spot.writable_file()? else {
            return Self::beside(caller, spot, bits);
        };
        // It is never more open than the file that it will replace.
        match Self::beside(caller, spot, old.mode() & 0o600) {
            Err(cause) if is_closed(&cause) => caller.spare_file().map(Self::aside),
            draft => draft,
        }
    }

    fn new(file: File, place: Place) -> Self {
        Self { file, place, keeps_holes: false }
    }

    /// Has each block of zeros that is written become a hole.
    pub fn keep_holes(&mut self, keeps: bool) {
        self.keeps_holes = keeps;
    }

    /// Whether blocks of zeros become holes.
    pub fn keeps_holes(&self) -> bool {
        self.keeps_holes
    }

    /// The file that holds the draft.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Makes the draft the content of the file at `spot`, and gives that file. Nothing is synced.
    pub fn save(&mut self, caller: &dyn Caller, spot: &Spot) -> io::Result<File> {
        let way = self.prepare(spot)?;
        self.put(caller, spot, way)
    }

    /// The first half of [`save`](Self::save). It checks the right to write, and gives the draft what the
    /// old file has.
    pub fn prepare(&self, spot: &Spot) -> io::Result<Way> {
        let old = spot.writable_file()?;
        let stands_in = match (&self.place, old) {
            (Place::Aside, _) => false,
            (_, Some(old)) => old.nlink() == 1 && self.inherit(spot, &old)?,
            (_, None) => true,
        };
        Ok(if stands_in { Way::Rename } else { Way::InPlace })
    }

    /// The second half of [`save`](Self::save).
    pub fn put(&mut self, caller: &dyn Caller, spot: &Spot, way: Way) -> io::Result<File> {
        if way == Way::Rename {
            match self.replace(caller, spot) {
                Err(cause) if is_closed(&cause) && spot.writable_file()?.is_some() => {}
                replaced => return replaced.and_then(|()| self.file.try_clone()),
            }
        }
        self.overwrite(spot)
    }

    /// Takes the owner, extended attributes and permission bits of the `old` file at `spot`, as far as
    /// that is permitted. Tells whether it was.
    pub fn inherit(&self, spot: &Spot, old: &Metadata) -> io::Result<bool> {
        let new = self.file.metadata()?;
        let has_owner = (old.uid(), old.gid()) == (new.uid(), new.gid())
            || fchown(&self.file, Some(old.uid()), Some(old.gid())).is_ok();
        if !has_owner {
            // Only root may give a file away, but its owner may be able to keep its group.
            _ = fchown(&self.file, None, Some(old.gid()));
        }
        let copied = spot.open(OFlags::RDONLY, 0).map(|old| copy_attributes(&old, &self.file));
        self.set_bits(old.mode())?;
        Ok(has_owner && copied.is_ok())
    }

    /// Sets the permission bits. Set-id bits are dropped: they were granted to other content.
    pub fn set_bits(&self, bits: u32) -> io::Result<()> {
        // Some filesystems have one mode for all files, and refuse to set even that.
        if self.file.metadata()?.mode() & 0o777 == bits & 0o777 {
            return Ok(());
        }
        self.file.set_permissions(Permissions::from_mode(bits & 0o777))
    }

    /// Gives the draft the name of `spot`, unless that is taken.
    pub fn create(&self, spot: &Spot) -> io::Result<()> {
        let Place::Hidden(hidden) = &self.place else { return self.link(spot) };
        match hidden.rename(spot, RenameFlags::NOREPLACE) {
            // NFS and some FUSE filesystems take no flags.
            Err(Errno::INVAL | Errno::NOSYS) if spot.metadata()?.is_some() => Err(Errno::EXIST),
            Err(Errno::INVAL | Errno::NOSYS) => hidden.rename(spot, RenameFlags::empty()),
            renamed => renamed,
        }
        .map_err(Into::into)
    }

    /// Gives the draft the name of `spot`, in place of any file or link that has it.
    pub fn replace(&mut self, caller: &dyn Caller, spot: &Spot) -> io::Result<()> {
        if let Place::Unnamed = self.place {
            match self.link(spot) {
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
                linked => return linked,
            }
        }
        Ok(self.hide(caller, spot)?.rename(spot, RenameFlags::empty())?)
    }

    /// Swaps the draft with the file at `spot`, and gives the hidden spot where that is now. A second
    /// call swaps them back. It gives `None` where no swap can be made.
    pub fn exchange(&mut self, caller: &dyn Caller, spot: &Spot) -> io::Result<Option<Spot>> {
        let hidden = self.hide(caller, spot)?;
        let Spot { folder, name } = &hidden.spot;
        // In this order, the last that a watcher hears of the name is that a file has come to it.
        let flags = RenameFlags::EXCHANGE;
        match renameat_with(&spot.folder.file, &spot.name, &folder.file, name, flags) {
            Ok(()) => Ok(Some(hidden.spot.clone())),
            Err(Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP) => Ok(None),
            Err(Errno::BUSY | Errno::XDEV | Errno::PERM | Errno::ACCESS) => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }

    /// A link cannot replace anything, so an unnamed draft needs a hidden name for a moment.
    fn hide(&mut self, caller: &dyn Caller, spot: &Spot) -> io::Result<&Hidden> {
        if let Place::Unnamed = self.place {
            let hidden = Hidden::beside(caller, spot);
            self.link(&hidden.spot)?;
            self.place = Place::Hidden(hidden);
        }
        match &self.place {
            Place::Hidden(hidden) => Ok(hidden),
            _ => Err(Errno::XDEV.into()),
        }
    }

    fn link(&self, spot: &Spot) -> io::Result<()> {
        let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        Ok(linkat(CWD, own, &spot.folder.file, &spot.name, AtFlags::SYMLINK_FOLLOW)?)
    }

    /// Once begun, this is not interrupted.
    fn overwrite(&self, spot: &Spot) -> io::Result<File> {
        let target = spot.open(OFlags::WRONLY, 0)?;
        let old = target.metadata()?;
        if !old.is_file() {
            return Err(Errno::INVAL.into());
        }
        let len = self.file.metadata()?.len();
        let mut content = BufReader::with_capacity(BUFFER_BYTES, &self.file);
        content.rewind()?;
        let written = if self.keeps_holes {
            target.set_len(0)?;
            io::copy(&mut content, &mut Sparsely(&target)).map(drop)
        } else {
            reserve(&target, 0, len)?;
            let shorten = |_| if old.len() > len { target.set_len(len) } else { Ok(()) };
            io::copy(&mut content, &mut &target).and_then(shorten)
        };
        written.map(|()| target).map_err(|cause| {
            let why = "it was being written in place, and may hold a part of the new content";
            io::Error::new(cause.kind(), format!("{}; {why}", in_words(&cause)))
        })
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.keeps_holes { Sparsely(&self.file).write(bytes) } else { self.file.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sets disk aside for a write in place, so that a full one stops it before its first byte.
pub fn reserve(file: &File, offset: u64, len: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, offset, len) {
        Err(cause @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(cause.into()),
        // Not every filesystem can.
        _ => Ok(()),
    }
}

/// Whether a folder's entry cannot be made or replaced, though the file there may be writable. That is so
/// in a closed or read-only folder, for a mount point, and in /proc.
fn is_closed(cause: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(cause),
        Some(Errno::ACCESS | Errno::PERM | Errno::ROFS | Errno::BUSY | Errno::XDEV | Errno::NOENT)
    )
}

/// Copies ACLs, labels and user attributes. File capabilities are dropped, like set-id bits.
fn copy_attributes(from: &File, to: &File) {
    const KERNEL_MAX: usize = 65_536;
    let Ok(len @ 1..) = flistxattr(from, &mut [0_u8; 0][..]) else { return };
    let mut names = vec![0; len];
    let Ok(len) = flistxattr(from, &mut names[..]) else { return };
    let mut value = vec![0; KERNEL_MAX];
    for name in names[..len].split(|&byte| byte == 0) {
        if name != b"security.capability"
            && let Ok(len) = fgetxattr(from, name, &mut value[..])
        {
            // A security policy may forbid a label, and then gives the file its own.
            _ = fsetxattr(to, name, &value[..len], XattrFlags::empty());
        }
    }
}
