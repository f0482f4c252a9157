//! A folder to a tar archive, and back.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use eip_files::{Packer, Stopped, in_words};
use eip_spec::types::{Access, SkippedEntry, XArchiveOpenReader};
use eip_spec::{Error, ErrorType};
use eip_walk::{Ignore, Options, Unreadable};

use super::filter::filter;
use super::text::BUFFER_BYTES;
use super::{Operand, Staged, walk};
use crate::base::Outcome;
use crate::methods::Op;
use crate::sys;

const MAX_NAMED_SKIPS: usize = 100;

/// Gives how many entries were skipped, and the first of them.
pub(crate) fn pack(
    op: &Op,
    root: &Operand,
    params: &XArchiveOpenReader,
    into: &mut Staged,
) -> Outcome<(u64, Vec<SkippedEntry>)> {
    let excluded = filter("exclude", &params.exclude)?;
    let ignore = if params.respect_git_ignore { Ignore::Git } else { Ignore::Nothing };
    let mut walk = walk::open(op, root, Options { ignore, ..Options::default() })?
        .without(move |relative| excluded.is_match(relative));
    let failed = |cause| root.failed(cause);
    let out = BufWriter::with_capacity(BUFFER_BYTES, Interruptible { op, out: into });
    let mut packer = Packer::new(out, &root.metadata()?, params.sparse).map_err(failed)?;
    let mut count = 0;
    let mut named = Vec::new();
    while let Some(step) = walk::step(op, root, &mut walk)? {
        let (relative, reason) = match step {
            Ok(entry) => {
                let reason = match op
                    .fence()
                    .entry(&root.path().join(&entry.relative), Access::ReadOnly)
                {
                    Ok(path) => packer.add(&entry.relative, &path).map_err(failed)?,
                    Err(cause) if sys::is_out_of_descriptors(&cause) => return Err(failed(cause)),
                    Err(cause) => Some(reason(cause)),
                };
                (entry.relative, reason)
            }
            Err(Unreadable { relative, cause }) => (relative, Some(reason(cause))),
        };
        let Some(reason) = reason else { continue };
        count += 1;
        if named.len() < MAX_NAMED_SKIPS {
            named.push(SkippedEntry::new(format!("{:.300}", relative.to_string_lossy()), reason));
        }
    }
    packer.finish().and_then(|mut out| out.flush()).map_err(failed)?;
    Ok((count, named))
}

fn reason(cause: io::Error) -> String {
    cause.downcast::<Error>().map_or_else(|cause| in_words(&cause), |refusal| refusal.message)
}

/// Lets a call be cancelled in the middle of a large file.
struct Interruptible<'a> {
    op: &'a Op,
    out: &'a mut Staged,
}

impl Write for Interruptible<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.op.check().map_err(io::Error::other)?;
        self.out.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

pub(crate) fn unpack(op: &Op, archive: File, destination: &Operand) -> Outcome<Metadata> {
    let failed = |cause| destination.failed(cause);
    let asked = Path::new(destination.spelled().as_str());
    let root = match asked.is_dir() {
        true => op.fence().folder_to_fill(asked),
        false => op.fence().entry(asked, Access::ReadWrite),
    };
    let root = root.map_err(failed)?;
    if let Err(Stopped { done, entry, cause }) =
        eip_files::unpack(op, archive, &root, op.limits().max_file_bytes)
    {
        let at =
            entry.map(|entry| format!("{:.300}: ", entry.to_string_lossy())).unwrap_or_default();
        let error = match cause.downcast::<Error>() {
            Ok(refusal) => destination
                .refuse(refusal.kind(), format!("{at}{}", refusal.message))
                .with_cause(refusal.cause()),
            Err(cause) if cause.kind() == io::ErrorKind::Other => {
                destination.refuse(ErrorType::InvalidParams, format!("{at}{cause}"))
            }
            Err(cause) => failed(io::Error::new(cause.kind(), format!("{at}{}", in_words(&cause)))),
        };
        return Err(super::tree::partial(error, done));
    }
    fs::metadata(&*root).map_err(failed)
}
