//! Copying a folder between the local filesystem and a Device.

mod fallback;
mod local;

use std::io::{BufReader, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use eip_spec::Method;
use eip_spec::types::{XArchiveOpenReader, XArchiveOpenWriter};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use tokio_util::io::{InspectReader, InspectWriter, SyncIoBridge};

use self::local::{Destination, Source};
use super::{FileReader, FileWriter};
use crate::{Error, Result, Session};

const BUFFER_BYTES: usize = 256 << 10;

/// Copies what is in a folder, in one stream, keeping modes, times, links and empty folders.
///
/// The destination is made if need be. Folders merge, and each file replaces another whole. No entry can
/// land outside the destination. On a daemon without the extension `x.archive.*` it goes file by file,
/// keeps no times and only the executable bit, and skips links.
#[derive(Clone)]
pub struct FolderCopy {
    session: Session,
    excluded: Vec<String>,
    respects_git_ignore: bool,
    progress: Arc<dyn Fn(u64, u64) + Send + Sync>,
}

impl Session {
    /// Prepares to copy a folder, either way.
    pub fn folder_copy(&self) -> FolderCopy {
        FolderCopy {
            session: self.clone(),
            excluded: Vec::new(),
            respects_git_ignore: false,
            progress: Arc::new(|_, _| {}),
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

    /// Gives how many entries were skipped: sockets, devices, and what cannot be read.
    pub async fn upload(&self, from: impl AsRef<Path>, to: impl AsRef<str>) -> Result<u64> {
        let source = Source::new(from.as_ref(), self.filter()?, self.respects_git_ignore)?;
        if !self.session.device().offers(Method::XArchiveOpenWriter).await? {
            return fallback::upload(self, source, to.as_ref()).await;
        }
        let open = XArchiveOpenWriter::new(self.session.resolve(to)?);
        let (writer, progress) = (
            crate::uninterrupted(FileWriter::open(self.session.clone(), open)).await?,
            self.progress.clone(),
        );
        let out = SyncIoBridge::new(InspectWriter::new(writer, move |bytes: &[u8]| {
            progress(bytes.len() as u64, 0)
        }));
        let (skipped, writer) = blocking(move || {
            let mut out = BufWriter::with_capacity(BUFFER_BYTES, out);
            let skipped = source.pack(&mut out)?;
            out.flush().map(|()| (skipped, out.into_parts().0.into_inner().into_inner()))
        })
        .await?;
        writer.commit().await.map(|_| skipped)
    }

    /// Likewise. Nothing is unpacked until the whole archive has arrived and been verified.
    pub async fn download(&self, from: impl AsRef<str>, to: impl AsRef<Path>) -> Result<u64> {
        let to = to.as_ref().to_owned();
        if !self.session.device().offers(Method::XArchiveOpenReader).await? {
            return fallback::download(self, from.as_ref(), to).await;
        }
        let (session, mut open) =
            (self.session.clone(), XArchiveOpenReader::new(self.session.resolve(from)?));
        (open.exclude, open.respect_git_ignore) = (self.excluded.clone(), self.respects_git_ignore);
        let counts = Arc::new(parking_lot::Mutex::new((0, 0)));
        let told = counts.clone();
        let reader = FileReader::open_with(move || {
            let (session, open, told) = (session.clone(), open.clone(), told.clone());
            async move {
                let (packed, link) = session.open_transfer(open).await?;
                *told.lock() = (packed.archive_bytes, packed.skipped_entries);
                Ok((session, (packed.opened, link)))
            }
        })
        .await?;
        let (total, skipped) = *counts.lock();
        let progress = self.progress.clone();
        let reader = SyncIoBridge::new(InspectReader::new(reader, move |bytes: &[u8]| {
            progress(bytes.len() as u64, total)
        }));
        blocking(move || {
            Destination::new(to)?.unpack(BufReader::with_capacity(BUFFER_BYTES, reader))
        })
        .await
        .map(|()| skipped)
    }

    fn filter(&self) -> Result<GlobSet> {
        let refuse = |cause: globset::Error| Error::Invalid(format!("exclude: {}", cause.kind()));
        let mut set = GlobSetBuilder::new();
        for glob in self.excluded.iter().map(|glob| glob.trim_end_matches('/')) {
            let whole = if glob.contains('/') {
                glob.trim_start_matches('/').into()
            } else {
                format!("**/{glob}")
            };
            set.add(GlobBuilder::new(&whole).literal_separator(true).build().map_err(refuse)?);
        }
        set.build().map_err(refuse)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    crate::joined(tokio::task::spawn_blocking(|| work().map_err(local_error)).await)
}

fn local_error(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::Local(other.to_string()))
}

impl fmt::Debug for FolderCopy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("FolderCopy").field("excluded", &self.excluded).finish_non_exhaustive()
    }
}
