//! Moving a folder that came with a container's image. The overlay filesystem cannot rename one, so the
//! tree is made anew, with links to the same files, and the old one is removed.

use std::fs::{self, File, FileTimes, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown, symlink};
use std::path::{Path, PathBuf};

use eip_spec::types::Access;

use crate::methods::Op;
use crate::sys;

/// Whether a rename from `from` to `to` that "crosses devices" does so only because of a layer.
pub(super) fn is_in_layer(from: &Path, to_folder: &Path) -> bool {
    let device =
        |path: &Path| fs::symlink_metadata(path).ok().filter(Metadata::is_dir).map(|it| it.dev());
    sys::is_on_overlay(from)
        && device(from).is_some_and(|own| device(&to_folder.join("")) == Some(own))
}

/// Makes the tree at `from` again at `to`. It fails if the old one could not be removed afterwards.
pub(super) fn duplicate(op: &Op, from: &Path, to: &Path) -> io::Result<()> {
    enum Step {
        Make(PathBuf),
        /// Filling a folder changes its time, and may need rights that it will lose.
        Finish(PathBuf, Box<Metadata>),
    }
    let device = fs::symlink_metadata(from)?.dev();
    let pin = |root: &Path, below: &Path| {
        let path: PathBuf = root.join(below).components().collect();
        op.fence().entry(&path, Access::ReadWrite)
    };
    let mut steps = vec![Step::Make(PathBuf::new())];
    while let Some(step) = steps.pop() {
        op.check().map_err(io::Error::other)?;
        let below = match step {
            Step::Make(below) => below,
            Step::Finish(below, old) => {
                take_after(&pin(to, &below)?, &old)?;
                continue;
            }
        };
        let source = pin(from, &below)?;
        let twin = pin(to, &below)?;
        let old = fs::symlink_metadata(&*source)?;
        if !old.is_dir() {
            fs::hard_link(&*source, &*twin).or_else(|cause| copy(&source, &twin, &old, cause))?;
            continue;
        }
        if old.dev() != device {
            return Err(io::Error::new(ErrorKind::ResourceBusy, "it holds a mount point"));
        }
        sys::may_write(&source)?;
        fs::DirBuilder::new().mode(0o700).create(&*twin)?;
        steps.push(Step::Finish(below.clone(), old.into()));
        for entry in fs::read_dir(&*source)? {
            steps.push(Step::Make(below.join(entry?.file_name())));
        }
    }
    Ok(())
}

/// For another user's file, to which no link may be made.
fn copy(source: &Path, twin: &Path, old: &Metadata, refusal: io::Error) -> io::Result<()> {
    match refusal.kind() {
        ErrorKind::PermissionDenied if old.is_symlink() => symlink(fs::read_link(source)?, twin),
        ErrorKind::PermissionDenied if old.is_file() => {
            let mut content = sys::without_following().read(true).open(source)?;
            io::copy(&mut content, &mut File::create_new(twin)?)?;
            take_after(twin, old)
        }
        _ => Err(refusal),
    }
}

fn take_after(twin: &Path, old: &Metadata) -> io::Result<()> {
    let file = sys::without_following().read(true).open(twin)?;
    file.set_times(FileTimes::new().set_modified(old.modified()?))?;
    // Only root may give a file away. Without its owner, it must not keep a set-id bit.
    let mask =
        if fchown(&file, Some(old.uid()), Some(old.gid())).is_ok() { 0o7777 } else { 0o1777 };
    file.set_permissions(fs::Permissions::from_mode(old.mode() & mask))
}
