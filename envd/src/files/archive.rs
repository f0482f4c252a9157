//! A folder to a tar archive, and back.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path};
use std::time::{Duration, SystemTime};

use eip_spec::ErrorType;
use eip_spec::types::{Access, XArchiveOpenReader};
use eip_walk::{Entry, Ignore, Kind, Options};
use tar::{EntryType, Header};

use super::filter::filter;
use super::text::BUFFER_BYTES;
use super::{Operand, Staged, walk};
use crate::runtime_dir::hidden_name_in;
use crate::session::Op;
use crate::sys::Folder;
use crate::{Outcome, sys};

/// Gives how many entries were skipped.
pub(crate) fn pack(
    op: &Op,
    root: &Operand,
    params: &XArchiveOpenReader,
    into: &mut Staged,
) -> Outcome<u64> {
    let excluded = filter("exclude", &params.exclude)?;
    let ignore = if params.respect_git_ignore { Ignore::Git } else { Ignore::Nothing };
    let mut walk = walk::open(op, root, Options { ignore, ..Options::default() })?
        .without(move |relative| excluded.is_match(relative));
    let (mut archive, mut skipped) =
        (tar::Builder::new(BufWriter::with_capacity(BUFFER_BYTES, into)), 0);
    let failed = |cause| root.failed(cause);
    archive.append_data(&mut header(&root.metadata()?), ".", io::empty()).map_err(failed)?;
    while let Some(step) = walk::step(op, root, &mut walk)? {
        let Ok(Entry { relative, kind }) = step else {
            skipped += 1;
            continue;
        };
        let open = || {
            let entry = op.fence().entry(&root.path().join(&relative), Access::ReadOnly)?;
            let file = (kind == Kind::File)
                .then(|| sys::without_following().read(true).open(&*entry))
                .transpose()?;
            let metadata =
                file.as_ref().map_or_else(|| fs::symlink_metadata(&*entry), File::metadata)?;
            io::Result::Ok((
                metadata.is_symlink().then(|| fs::read_link(&*entry)).transpose()?,
                file,
                metadata,
            ))
        };
        match open() {
            Ok((Some(target), _, metadata)) => {
                archive.append_link(&mut header(&metadata), &relative, target)
            }
            Ok((_, _, metadata)) if metadata.is_dir() => {
                archive.append_data(&mut header(&metadata), &relative, io::empty())
            }
            Ok((_, Some(file), metadata)) if metadata.is_file() => {
                let mut content = file.take(metadata.len());
                archive
                    .append_data(&mut header(&metadata), &relative, &mut content)
                    .map_err(failed)?;
                if content.limit() > 0 {
                    return Err(root.refuse(
                        ErrorType::Conflict,
                        format_args!("{relative:?} shrank while it was read"),
                    ));
                }
                Ok(())
            }
            Err(cause) if sys::is_out_of_descriptors(&cause) => Err(cause),
            _ => {
                skipped += 1;
                Ok(())
            }
        }
        .map_err(failed)?;
    }
    archive.into_inner().and_then(|mut buffered| buffered.flush()).map_err(failed)?;
    Ok(skipped)
}

fn header(metadata: &Metadata) -> Header {
    let mut header = Header::new_gnu();
    header.set_metadata_in_mode(metadata, tar::HeaderMode::Deterministic);
    header.set_mode(metadata.mode() & 0o777);
    header.set_mtime(metadata.mtime().max(0).unsigned_abs());
    header
}

pub(crate) fn unpack(op: &Op, archive: File, destination: &Operand) -> Outcome<Metadata> {
    let mut done = 0;
    let mut all = || {
        let asked = Path::new(destination.spelled().as_str());
        if !asked.is_dir() {
            fs::create_dir(&*op.fence().entry(asked, Access::ReadWrite)?)?;
        }
        let root = File::open(op.fence().folder_to_fill(asked)?.join(""))?;
        let mut tree = Tree {
            op,
            open: vec![Level {
                name: OsString::new(),
                folder: Folder(root.try_clone()?),
                stamp: None,
            }],
        };
        for entry in
            tar::Archive::new(BufReader::with_capacity(BUFFER_BYTES, &archive)).entries()?
        {
            op.check().map_err(io::Error::other)?;
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            tree.add(&path, &mut entry).map_err(|cause| {
                io::Error::new(cause.kind(), format!("{:.300}: {cause}", path.to_string_lossy()))
            })?;
            done += 1;
        }
        tree.leave_to(0)?;
        root.metadata()
    };
    all().map_err(|cause| {
        let is_malformed = cause.kind() == io::ErrorKind::Other
            && cause.get_ref().is_some_and(|inner| !inner.is::<eip_spec::Error>());
        let error = if is_malformed {
            destination.refuse(ErrorType::InvalidParams, cause)
        } else {
            destination.failed(cause)
        };
        super::tree::partial(error, done)
    })
}

/// The folders from the destination down to the last entry. Each was opened from the one above without
/// following a link, so nothing can lead out.
struct Tree<'a> {
    op: &'a Op,
    open: Vec<Level>,
}

struct Level {
    name: OsString,
    folder: Folder,
    /// For when the folder is left: filling it changes its time, and may need rights that it will lose.
    stamp: Option<Stamp>,
}

#[derive(Clone, Copy)]
struct Stamp {
    mode: u32,
    modified: u32,
}

impl Stamp {
    fn put_on(self, file: &File) -> io::Result<()> {
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(self.modified.into()))?;
        file.set_permissions(Permissions::from_mode(self.mode))
    }
}

impl Tree<'_> {
    fn add(&mut self, path: &Path, entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
        let name = |part| match part {
            Component::Normal(name) => Ok(name),
            _ => Err(io::Error::other("a path must stay inside the folder")),
        };
        let names = path
            .components()
            .filter(|&part| part != Component::CurDir)
            .map(name)
            .collect::<io::Result<Vec<_>>>()?;
        let stamp = Stamp {
            mode: entry.header().mode()? & 0o777,
            modified: entry.header().mtime()?.try_into().unwrap_or(u32::MAX),
        };
        let (kind, target, len) = (
            entry.header().entry_type(),
            entry.link_name()?.map(|target| target.into_owned()),
            entry.size(),
        );
        match (kind, names.split_last(), target) {
            (EntryType::XGlobalHeader, ..) => Ok(()),
            (EntryType::Directory, ..) => self.enter(&names).map(|level| level.stamp = Some(stamp)),
            (EntryType::Symlink, Some((name, above)), Some(target)) => {
                self.put(above, name, |folder, name| {
                    folder.create_link(name, &target, stamp.modified.into())
                })
            }
            (EntryType::Regular, ..) if len > self.op.limits().max_file_bytes => {
                Err(io::Error::new(io::ErrorKind::FileTooLarge, "it is over max_file_bytes"))
            }
            (EntryType::Regular, Some((name, above)), _) => {
                self.put(above, name, |folder, name| {
                    let file = folder.create_file(name)?;
                    let mut fill = || {
                        let mut out =
                            BufWriter::with_capacity(crate::size(len).min(BUFFER_BYTES), &file);
                        if io::copy(entry, &mut out)? < len {
                            return Err(io::Error::other("the archive ends inside it"));
                        }
                        out.flush().and_then(|()| stamp.put_on(&file))
                    };
                    fill().inspect_err(|_| folder.remove(name))
                })
            }
            _ => Err(io::Error::other("it is no file, folder or symbolic link")),
        }
    }

    /// `make` fails with `AlreadyExists` before it has done anything. What is there is then replaced whole.
    fn put(
        &mut self,
        above: &[&OsStr],
        name: &OsStr,
        mut make: impl FnMut(&Folder, &OsStr) -> io::Result<()>,
    ) -> io::Result<()> {
        let folder = &self.enter(above)?.folder;
        match make(folder, name) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                let hidden = hidden_name_in("".as_ref()).into_os_string();
                make(folder, &hidden)
                    .and_then(|()| folder.rename(&hidden, name))
                    .inspect_err(|_| folder.remove(&hidden))
            }
            made => made,
        }
    }

    fn enter(&mut self, names: &[&OsStr]) -> io::Result<&mut Level> {
        let shared = self.open[1..]
            .iter()
            .zip(names)
            .take_while(|(level, name)| level.name == **name)
            .count();
        self.leave_to(shared + 1)?;
        for (depth, &name) in names.iter().enumerate().skip(shared) {
            let folder = self.open[depth].folder.enter(name)?;
            self.op.fence().admits_folder(&folder.0)?;
            self.open.push(Level { name: name.into(), folder, stamp: None });
        }
        Ok(&mut self.open[names.len()])
    }

    fn leave_to(&mut self, depth: usize) -> io::Result<()> {
        self.open.drain(depth..).rev().try_for_each(|level| {
            match level.stamp.map(|stamp| stamp.put_on(&level.folder.0)) {
                // Another user's folder can be filled, and not changed.
                Some(Err(cause)) if cause.kind() != io::ErrorKind::PermissionDenied => Err(cause),
                _ => Ok(()),
            }
        })
    }
}
