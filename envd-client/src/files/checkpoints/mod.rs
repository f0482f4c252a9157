//! Checkpoints of a folder on a Device.

mod courier;
mod sync;
mod watch;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use eip_spec::types::*;
use tokio::io::AsyncRead;

use self::courier::Courier;
pub use self::sync::FolderSync;
pub use self::watch::SyncWatch;
use super::here::at;
use crate::{FileReader, Result, Session};

/// The checkpoints of one folder. They are kept on the Device, and outlast the Session.
///
/// A checkpoint is named by its name, or by its id as text. Each `…_with` method lets you change the
/// params of the call.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (folder, stores) = (tempfile::tempdir()?, tempfile::tempdir()?);
/// # let config = eip_envd::Config::from_json(serde_json::json!({ "checkpoint_directory": stores.path() }))?;
/// # let engine = eip_envd::Engine::start(config.working_directory(folder.path()))?;
/// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
/// session.write("notes.txt", "keep this").await?;
/// let checkpoints = session.checkpoints(".")?;
/// checkpoints.create("before").await?;
///
/// session.remove_file("notes.txt").await?;
/// assert_eq!(checkpoints.diff("before").await?.report.changes[0].relative_path, "notes.txt");
/// assert!(checkpoints.restore("before").await?.failed.is_empty());
/// assert_eq!(session.read("notes.txt").await?, b"keep this");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Checkpoints {
    courier: Courier,
    folder: FilePath,
}

/// What has changed since a checkpoint.
#[derive(Debug)]
#[non_exhaustive]
pub struct Diff {
    /// Each path that differs, and what was not compared.
    pub report: ChangeReport,
    /// What `git apply` takes, if a `patch` was asked for.
    pub patch: Option<FileReader>,
}

impl Session {
    /// The checkpoints of a folder, which need not exist. It needs the extension `x.checkpoint.*`.
    pub fn checkpoints(&self, folder: impl AsRef<str>) -> Result<Checkpoints> {
        let courier = Courier { session: self.clone(), listener: None };
        Ok(Checkpoints { courier, folder: self.resolve(folder)? })
    }
}

impl Checkpoints {
    /// Has `listener` told how far long work has got, a few times a second or more.
    #[must_use]
    pub fn on_progress(mut self, listener: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.courier.listener = Some(Arc::new(listener));
        self
    }

    /// Saves all that is in the folder, under a name that is free.
    pub async fn create(&self, name: impl Into<String>) -> Result<XCheckpointSaved> {
        self.create_with(|create| create.name = Some(name.into())).await
    }

    /// Likewise. One that is given no name goes when room is needed.
    pub async fn create_with(
        &self,
        change: impl FnOnce(&mut XCheckpointCreate),
    ) -> Result<XCheckpointSaved> {
        self.courier.call(changed(XCheckpointCreate::new(self.folder.clone()), change)).await
    }

    /// All of them, oldest first.
    pub async fn list(&self) -> Result<Vec<Checkpoint>> {
        let (mut list, mut all) = (XCheckpointList::new(self.folder.clone()), Vec::new());
        loop {
            let page = self.courier.call(list.clone()).await?;
            let last = page.checkpoints.last().map(|it| it.id).filter(|&id| id > list.after);
            all.extend(page.checkpoints);
            match last.filter(|_| page.has_more) {
                Some(id) => list.after = id,
                None => return Ok(all),
            }
        }
    }

    /// Deletes all of these, or none if one is unknown.
    pub async fn delete(&self, checkpoints: impl IntoIterator<Item: Into<String>>) -> Result<()> {
        let names = Vec::from_iter(checkpoints.into_iter().map(Into::into));
        if !names.is_empty() {
            self.courier.call(XCheckpointDelete::new(self.folder.clone(), names)).await?;
        }
        Ok(())
    }

    /// Lists what has changed since a checkpoint.
    pub async fn diff(&self, from: impl Into<String>) -> Result<Diff> {
        self.diff_with(from, |_| {}).await
    }

    /// Likewise, and can give a patch, or compare two checkpoints.
    pub async fn diff_with(
        &self,
        from: impl Into<String>,
        change: impl FnOnce(&mut XCheckpointDiff),
    ) -> Result<Diff> {
        let diff = changed(XCheckpointDiff::new(self.folder.clone(), from.into()), change);
        let XCheckpointDiffResult { report, patch, .. } = self.courier.call(diff).await?;
        let report = self.courier.report(report).await?;
        let Some(patch) = patch else { return Ok(Diff { report, patch: None }) };
        Ok(Diff { report, patch: Some(self.courier.open(patch).await?) })
    }

    /// Saves the present as the report's `undo`, and makes the folder as it was.
    ///
    /// A path that cannot be restored stops no other, so see whether the report's `failed` is empty.
    pub async fn restore(&self, checkpoint: impl Into<String>) -> Result<ChangeReport> {
        self.restore_with(checkpoint, |_| {}).await
    }

    /// Likewise, and can choose paths, or only tell what it would do.
    pub async fn restore_with(
        &self,
        checkpoint: impl Into<String>,
        change: impl FnOnce(&mut XCheckpointRestore),
    ) -> Result<ChangeReport> {
        let restore =
            changed(XCheckpointRestore::new(self.folder.clone(), checkpoint.into()), change);
        self.courier.report(self.courier.call(restore).await?.report).await
    }

    /// A checkpoint as one stream of bytes, which [`import`](Self::import) takes on any Device.
    pub async fn export(&self, checkpoint: impl Into<String>) -> Result<FileReader> {
        self.courier.open(self.pack(checkpoint.into()).await?).await
    }

    /// Saves that in a new file of the host's, whole or not at all. Only its owner may read it.
    pub async fn export_to(
        &self,
        checkpoint: impl Into<String>,
        file: impl AsRef<Path>,
    ) -> Result<()> {
        let (file, failed) = (file.as_ref(), at(file.as_ref()));
        if file.symlink_metadata().is_ok() {
            return Err(failed(std::io::Error::new(
                std::io::ErrorKind::AlreadyExists,
                "exists already",
            )));
        }
        let folder = std::path::absolute(file).map_err(&failed)?.with_file_name("");
        let (draft, name) = tempfile::Builder::new()
            .prefix(eip_files::HIDDEN_PREFIX)
            .tempfile_in(folder)
            .map_err(&failed)?
            .into_parts();
        let mut draft = tokio::fs::File::from(draft);
        self.courier.receive(self.pack(checkpoint.into()).await?, &mut draft, &failed).await?;
        draft.sync_all().await.map_err(&failed)?;
        name.persist_noclobber(file).map_err(|refusal| failed(refusal.error))
    }

    async fn pack(&self, checkpoint: String) -> Result<Parcel> {
        Ok(self.courier.call(XCheckpointExport::new(self.folder.clone(), checkpoint)).await?.pack)
    }

    /// Adds an exported checkpoint to these. It changes nothing in the folder.
    pub async fn import(&self, exported: impl AsyncRead + Unpin) -> Result<XCheckpointSaved> {
        self.import_with(exported, |_| {}).await
    }

    /// Likewise, and can give it another name.
    pub async fn import_with(
        &self,
        exported: impl AsyncRead + Unpin,
        change: impl FnOnce(&mut XCheckpointImport),
    ) -> Result<XCheckpointSaved> {
        let bundle = self.courier.send(exported, 0).await?;
        self.courier
            .call(changed(XCheckpointImport::new(self.folder.clone(), bundle), change))
            .await
    }

    /// Fills another folder, on any Device, from a checkpoint, and gives it that checkpoint too. The
    /// folder must be empty or missing.
    pub async fn fork(
        &self,
        checkpoint: impl Into<String>,
        into: &Self,
    ) -> Result<XCheckpointSaved> {
        into.courier.check_offered().await?;
        into.import_with(self.export(checkpoint).await?, |import| import.fork = true).await
    }
}

fn changed<T>(mut params: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut params);
    params
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Checkpoints").field("folder", &self.folder).finish_non_exhaustive()
    }
}
