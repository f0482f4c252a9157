//! Copying one file between the local filesystem and a Device, as `cp` would.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eip_files::{Draft, Spot};
use eip_spec::ErrorType;
use eip_spec::types::{FileInfo, FilePath, XFileOpenWriter, XFileStat};
use futures_util::TryStreamExt;
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufReader};

use super::FileReader;
use super::here::{at, changing};
use super::save::Source;
use crate::{Cause, Error, Result, Session};

impl Session {
    /// [Saves](Self::save) the rest of an open local file, which may be a pipe, on the Device.
    ///
    /// A new file gets its source's mode, less the umask, and holes stay holes. `progress` is told how many
    /// bytes have been sent so far.
    pub async fn upload(
        &self,
        from: File,
        to: impl AsRef<str>,
        progress: impl Fn(u64) + Sync,
    ) -> Result<FileInfo> {
        let metadata = from.metadata().await.map_err(at("the source".as_ref()))?;
        let mut open = XFileOpenWriter::new(self.locate(to.as_ref()).await?);
        let limit = self.descriptor().limits.max_file_bytes;
        if metadata.is_file() && metadata.len() > limit {
            let path = open.path.as_str();
            let why = format!("{path}: would be larger than {limit} bytes (max_file_bytes)");
            let refusal = eip_spec::Error::new(ErrorType::QuotaExceeded, why);
            return Err(refusal.with_cause(Cause::TooLarge).into());
        }
        if metadata.is_file() {
            open.permissions = metadata.mode() & 0o777;
            open.sparse = eip_files::has_holes(&metadata);
        }
        let content = Box::new(BufReader::with_capacity(1 << 20, from));
        self.save_from(open, Source { content, progress: &progress }).await
    }

    /// Saves a file of the Device locally, in that same way. A local device or pipe is written to.
    pub async fn download(
        &self,
        from: impl AsRef<str>,
        to: impl AsRef<Path>,
        progress: impl Fn(u64),
    ) -> Result<()> {
        let from = self.locate(from.as_ref()).await?;
        let (reader, (bits, is_sparse)) =
            tokio::try_join!(self.open_to_end(from.as_str()), self.bits_and_holes(&from))?;
        let to = to.as_ref();
        let received = match tokio::fs::metadata(to).await {
            Ok(old) if !old.is_file() => stream(reader, to).await,
            _ => save(reader, to.into(), bits, is_sparse, progress).await,
        };
        received.map_err(at(to))
    }

    async fn bits_and_holes(&self, path: &FilePath) -> Result<(u32, bool), Error> {
        if self.can_save().await? {
            let found = self.call(XFileStat::new(path.clone())).await?;
            return Ok((found.permissions & 0o777, found.sparse));
        }
        let bits = match self.examine(path).await? {
            Some(examined) => examined.bits,
            // Nothing tells whether the source is private, so its copy is.
            None if self.stat(path.as_str()).await?.executable == Some(true) => 0o700,
            None => 0o600,
        };
        Ok((bits, false))
    }
}

async fn stream(mut reader: FileReader, to: &Path) -> io::Result<()> {
    let mut out = File::options().write(true).open(to).await?;
    while let Some(chunk) = reader.try_next().await? {
        out.write_all(&chunk).await?;
    }
    out.flush().await
}

async fn save(
    mut reader: FileReader,
    mut to: PathBuf,
    bits: u32,
    is_sparse: bool,
    progress: impl Fn(u64),
) -> io::Result<()> {
    let start = changing(move |here| {
        if to.is_symlink() {
            let dangling =
                |cause: io::Error| io::Error::new(cause.kind(), "is a link that leads to no file");
            to = to.canonicalize().map_err(dangling)?;
        } else if to.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(io::Error::new(io::ErrorKind::NotADirectory, "is not a folder"));
        }
        let spot = Spot::at(&to)?;
        Ok((Draft::to_save(here, &spot, bits)?, spot))
    });
    let (mut draft, spot) = start.await?;
    draft.keep_holes(is_sparse);
    let mut received = 0;
    while let Some(chunk) = reader.try_next().await? {
        received += chunk.len() as u64;
        draft = changing(move |_| draft.write_all(&chunk).map(|()| draft)).await?;
        progress(received);
    }
    File::from(draft.file().try_clone()?).sync_all().await?;
    changing(move |here| draft.save(here, &spot).map(drop)).await
}
