//! Copying a folder between the local filesystem and a Device.

mod fallback;
mod source;

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eip_spec::Method;
use eip_spec::types::{XArchiveOpenReader, XArchiveOpenWriter};
use futures_util::TryStreamExt;
use globset::GlobSet;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio_util::io::{InspectWriter, SyncIoBridge};

use self::source::Source;
use super::again::Attempts;
use super::here::{at, changing};
use super::{FileReader, FileWriter};
use crate::{Error, Result, Session, tasks};

const BUFFER_BYTES: usize = 256 << 10;
const MAX_NAMED_SKIPS: usize = 100;

type SkipListener = dyn Fn(&Path, &str) + Send + Sync;

/// Copies what is in a folder, in one stream, keeping modes, times, links, holes and empty folders.
///
/// The destination is made if need be. Folders merge, each file is [saved](Session::save) whole, and what
/// exists already keeps its mode. No entry can land outside the destination.
///
/// On a daemon without the extension `x.archive.*` it goes file by file, and commands see to links, modes
/// and times. If that daemon runs none, the files are copied, and the error says what was lost.
#[derive(Clone)]
pub struct FolderCopy {
    session: Session,
    excluded: Vec<String>,
    respects_git_ignore: bool,
    progress: Arc<dyn Fn(u64, u64) + Send + Sync>,
    on_skip: Arc<SkipListener>,
}

/// The entries that a copy lacks: how many, and the first of them with their reasons.
#[derive(Default)]
struct Skipped {
    count: u64,
    named: Vec<(PathBuf, String)>,
}

impl Skipped {
    fn add(&mut self, relative: impl Into<PathBuf>, reason: impl Into<String>) {
        self.count += 1;
        if self.named.len() < MAX_NAMED_SKIPS {
            self.named.push((relative.into(), reason.into()));
        }
    }
}

impl Session {
    /// Prepares to copy a folder, either way.
    pub fn folder_copy(&self) -> FolderCopy {
        FolderCopy {
            session: self.clone(),
            excluded: Vec::new(),
            respects_git_ignore: false,
            progress: Arc::new(|_, _| {}),
            on_skip: Arc::new(
                |relative, reason| tracing::warn!(path = ?relative, cause = %reason, "not copied"),
            ),
        }
    }
}

impl FolderCopy {
    /// Leaves out what matches `glob`: a name at any depth, or with a `/` a whole relative path.
    pub fn exclude(&mut self, glob: impl Into<String>) -> &mut Self {
        self.excluded.push(glob.into());
        self
    }

    /// Leaves out `.git`, and all that Git would ignore on the side that has the source.
    pub fn respect_git_ignore(&mut self, respects: bool) -> &mut Self {
        self.respects_git_ignore = respects;
        self
    }

    /// Has `listener` told of each further piece's bytes, and of the bytes in all, or 0 if unknown.
    pub fn on_progress(
        &mut self,
        listener: impl Fn(u64, u64) + Send + Sync + 'static,
    ) -> &mut Self {
        self.progress = Arc::new(listener);
        self
    }

    /// Has `listener` told of the first hundred skipped entries: the relative path, and the reason.
    pub fn on_skip(&mut self, listener: impl Fn(&Path, &str) + Send + Sync + 'static) -> &mut Self {
        self.on_skip = Arc::new(listener);
        self
    }

    /// Gives how many entries were skipped: sockets, devices, and what cannot be read.
    pub async fn upload(&self, from: impl AsRef<Path>, to: impl AsRef<str>) -> Result<u64> {
        let (from, to) = (from.as_ref(), self.session.locate(to.as_ref()).await?);
        let source =
            Source::new(from, self.filter()?, self.respects_git_ignore).map_err(at(from))?;
        let mut skipped = Skipped::default();
        let sent = match self.session.device().offers(Method::XArchiveOpenWriter).await? {
            true => self.send_archive(source, to.as_str(), &mut skipped).await,
            false => fallback::upload(self, source, to.as_str(), &mut skipped).await,
        };
        self.report(&skipped, sent)
    }

    /// Likewise. Nothing is unpacked until the whole archive has arrived and been verified.
    pub async fn download(&self, from: impl AsRef<str>, to: impl AsRef<Path>) -> Result<u64> {
        let (from, to) = (self.session.locate(from.as_ref()).await?, to.as_ref());
        let mut spool = spool_near(to).map_err(at(to))?;
        let filled = spool.try_clone().map_err(at(to))?;
        let mut skipped = Skipped::default();
        let has_archives = self.session.device().offers(Method::XArchiveOpenReader).await?;
        match has_archives {
            true => skipped = self.receive_archive(from.as_str(), filled).await.map_err(at(to))?,
            false => fallback::download(self, from.as_str(), filled, &mut skipped).await?,
        }
        let root = to.to_owned();
        let unpack = changing(move |here| {
            spool.rewind()?;
            eip_files::unpack(here, spool, &root, u64::MAX)
                .map_err(|stopped| io::Error::new(stopped.cause.kind(), stopped))
        });
        let mut outcome = unpack.await.map_err(at(to));
        if !has_archives && !self.session.has_shell() {
            outcome = outcome.and(Err(fallback::lost("modes")));
        }
        self.report(&skipped, outcome)
    }

    fn report(&self, skipped: &Skipped, outcome: Result<()>) -> Result<u64> {
        for (relative, reason) in &skipped.named {
            (self.on_skip)(relative, reason);
        }
        outcome.map(|()| skipped.count)
    }

    async fn send_archive(&self, source: Source, to: &str, skipped: &mut Skipped) -> Result<()> {
        let open = XArchiveOpenWriter::new(self.session.resolve(to)?);
        let keeps_holes = self.session.can_save().await?;
        let mut attempts = Attempts::default();
        loop {
            let opening = FileWriter::open(self.session.clone(), open.clone());
            let writer = tasks::uninterrupted(opening).await?;
            let progress = self.progress.clone();
            let counted = InspectWriter::new(writer, move |bytes| progress(bytes.len() as u64, 0));
            let mut out = BufWriter::with_capacity(BUFFER_BYTES, SyncIoBridge::new(counted));
            let source = source.clone();
            let packing = tasks::blocking(move || {
                let skipped = source.pack(&mut out, keeps_holes).map_err(at(&source.root))?;
                Ok((skipped, out.into_parts().0.into_inner().into_inner()))
            });
            let sent = match packing.await {
                Ok((left_out, writer)) => {
                    *skipped = left_out;
                    writer.commit().await.map(drop)
                }
                Err(error) => Err(error),
            };
            match sent {
                Err(error) if attempts.allow(&error) => {}
                sent => return sent,
            }
        }
    }

    async fn receive_archive(&self, from: &str, spool: File) -> io::Result<Skipped> {
        let mut open = XArchiveOpenReader::new(self.session.resolve(from)?);
        open.exclude = self.excluded.clone();
        open.respect_git_ignore = self.respects_git_ignore;
        open.sparse = self.session.can_save().await?;
        // After a cut the folder is packed again, and the last answer counts.
        let answer = Arc::new(Mutex::new((0, Skipped::default())));
        let session = self.session.clone();
        let told = answer.clone();
        let mut reader = FileReader::open_with(move || {
            let session = session.clone();
            let open = open.clone();
            let told = told.clone();
            async move {
                let (packed, route) = session.open_transfer(open).await?;
                let named = packed.skipped.into_iter().take(MAX_NAMED_SKIPS);
                let named = named.map(|entry| (entry.relative_path.into(), entry.reason)).collect();
                *told.lock() =
                    (packed.archive_bytes, Skipped { count: packed.skipped_entries, named });
                Ok((packed.opened, route))
            }
        })
        .await?;
        let total = answer.lock().0;
        let mut spool = tokio::fs::File::from(spool);
        while let Some(chunk) = reader.try_next().await? {
            spool.write_all(&chunk).await?;
            (self.progress)(chunk.len() as u64, total);
        }
        spool.flush().await?;
        Ok(std::mem::take(&mut answer.lock().1))
    }

    fn filter(&self) -> Result<GlobSet> {
        eip_walk::globs(&self.excluded).map_err(|cause| Error::Invalid(format!("exclude: {cause}")))
    }
}

/// A file with no name for the archive. The temporary folder, which may be memory, is the last choice.
fn spool_near(destination: &Path) -> io::Result<File> {
    let parent = std::path::absolute(destination)?.with_file_name("");
    (tempfile::tempfile_in(destination))
        .or_else(|_| tempfile::tempfile_in(parent))
        .or_else(|_| tempfile::tempfile())
}

impl fmt::Debug for FolderCopy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("FolderCopy").field("excluded", &self.excluded).finish_non_exhaustive()
    }
}
