//! Long calls, the parcels that go with them, and word of their progress.

use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{Call, Data, ErrorType};
use futures_util::TryStreamExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::files::{FileReader, FileWriter, from_io};
use crate::{Error, Result, Session, tasks};

const MAX_INLINE_BYTES: u64 = 64 << 10;
const CHUNK_BYTES: usize = 256 << 10;
/// Enough for a change to every entry that a checkpoint can have.
const MAX_REPORT_BYTES: u64 = 1 << 30;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

pub(super) type Listener = Arc<dyn Fn(&Progress) + Send + Sync>;

#[derive(Clone)]
pub(super) struct Courier {
    pub(super) session: Session,
    pub(super) listener: Option<Listener>,
}

/// Has the daemon forget a parcel, on drop.
struct Claim(Session, String);

impl Drop for Claim {
    fn drop(&mut self) {
        let (session, release) = (self.0.clone(), XParcelRelease::new(self.1.clone()));
        tasks::in_background(async move { session.call(release).await });
    }
}

impl Courier {
    pub(super) async fn check_offered(&self) -> Result<()> {
        if self.session.device().offers(XCheckpointCreate::METHOD).await? {
            return Ok(());
        }
        let why =
            "this daemon has no checkpoints and no sync (x.checkpoint.create); use a current envd";
        Err(eip_spec::Error::new(ErrorType::Unsupported, why).into())
    }

    pub(super) async fn call<P: Call>(&self, params: P) -> Result<P::Result> {
        self.check_offered().await?;
        let context = self.session.context();
        let ask = XCheckpointProgress::new(context.operation_id.clone());
        let follow = async {
            while let Some(listener) = &self.listener {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                // The call itself tells of any trouble.
                let answer = self.session.call(ask.clone()).await.ok();
                answer.and_then(|it| it.progress).inspect(|progress| listener(progress));
            }
            std::future::pending().await
        };
        tokio::select! {
            answer = self.session.call_with(context, params) => answer,
            never = follow => never,
        }
    }

    pub(super) async fn open(&self, parcel: Parcel) -> Result<FileReader> {
        let Some(name) = parcel.name else {
            let bytes = parcel.data.ok_or_else(|| Error::protocol("a parcel is empty"))?.0;
            let mut info = FileInfo::new(self.session.resolve(".")?, FileKind::File);
            info.size_bytes = Some(bytes.len() as u64);
            return Ok(FileReader::of_bytes(info, bytes));
        };
        let claim = Arc::new(Claim(self.session.clone(), name));
        FileReader::open_with(move || {
            let claim = claim.clone();
            async move { claim.0.open_transfer(XParcelOpenReader::new(claim.1.clone())).await }
        })
        .await
    }

    /// `failed` words a failure to write.
    pub(super) async fn receive(
        &self,
        parcel: Parcel,
        mut out: impl AsyncWrite + Unpin,
        failed: impl Fn(std::io::Error) -> Error,
    ) -> Result<()> {
        let mut progress = Progress::new(Stage::Sending, 0, parcel.size_bytes);
        let mut content = self.open(parcel).await?;
        while let Some(chunk) = content.try_next().await? {
            out.write_all(&chunk).await.map_err(&failed)?;
            self.advance(&mut progress, chunk.len());
        }
        out.flush().await.map_err(failed)
    }

    pub(super) async fn report(&self, parcel: Parcel) -> Result<ChangeReport> {
        let mut text = Vec::new();
        self.open(parcel)
            .await?
            .take(MAX_REPORT_BYTES)
            .read_to_end(&mut text)
            .await
            .map_err(from_io)?;
        serde_json::from_slice(&text).map_err(Error::protocol)
    }

    /// `len` is only for progress, and 0 if unknown.
    pub(super) async fn send(
        &self,
        mut content: impl AsyncRead + Unpin,
        len: u64,
    ) -> Result<ParcelToSend> {
        self.check_offered().await?;
        let most = MAX_INLINE_BYTES.min(self.session.descriptor().limits.max_request_bytes / 2);
        let (mut parcel, mut chunk) = (ParcelToSend::new(), Vec::new());
        (&mut content).take(most + 1).read_to_end(&mut chunk).await.map_err(unreadable)?;
        if chunk.len() as u64 <= most {
            parcel.data = Some(Data(chunk.into()));
            return Ok(parcel);
        }
        let name = self.session.context().operation_id;
        let opening = FileWriter::open(self.session.clone(), XParcelOpenWriter::new(name.clone()));
        let mut writer = tasks::uninterrupted(opening).await?;
        let mut progress = Progress::new(Stage::Sending, 0, len);
        chunk.reserve(CHUNK_BYTES);
        while !chunk.is_empty() {
            writer.write_all(&chunk).await.map_err(from_io)?;
            self.advance(&mut progress, chunk.len());
            chunk.clear();
            content.read_buf(&mut chunk).await.map_err(unreadable)?;
        }
        writer.commit().await?;
        parcel.name = Some(name);
        Ok(parcel)
    }

    fn advance(&self, progress: &mut Progress, bytes: usize) {
        progress.done += bytes as u64;
        self.listener.iter().for_each(|listener| listener(progress));
    }
}

/// What is read may be a download itself, whose error stays as it is.
fn unreadable(cause: std::io::Error) -> Error {
    let local = |cause| Error::Local(eip_files::in_words(&cause), crate::Cause::of(&cause));
    cause.downcast().unwrap_or_else(local)
}
