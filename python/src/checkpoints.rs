//! Checkpoints, and syncing a folder.

use std::path::PathBuf;
use std::sync::Arc;

use envd_client::spec::types::{PatchKind, Progress, Selection, Sieve};
use envd_client::{Cause, Error, FolderSync, Session, SyncWatch};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::json;

use crate::call::Call;
use crate::failure::Result;
use crate::from_json;
use crate::place::{Place, Then};
use crate::runtime::Owned;

/// The latest word of progress. Python asks for it, since no Rust thread may call Python.
#[pyclass(frozen, module = "eip._native")]
#[derive(Default)]
pub(crate) struct Gauge(Arc<Mutex<Option<Progress>>>);

#[pymethods]
impl Gauge {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn read(&self) -> String {
        json!(*self.0.lock()).to_string()
    }
}

impl Gauge {
    fn listener(&self) -> impl Fn(&Progress) + Clone + Send + Sync + use<> {
        let latest = self.0.clone();
        *latest.lock() = None;
        move |progress| *latest.lock() = Some(progress.clone())
    }
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Create {
        name: Option<String>,
        note: Option<String>,
        replace: bool,
        sieve: Sieve,
        verify: bool,
        any_folder: bool,
    },
    List {},
    Delete {
        names: Vec<String>,
    },
    Diff {
        from: String,
        to: Option<String>,
        selection: Selection,
        patch: bool,
        verify: bool,
    },
    Restore {
        checkpoint: String,
        selection: Selection,
        dry_run: bool,
        verify: bool,
    },
    Export {
        checkpoint: String,
        file: PathBuf,
    },
    Import {
        file: PathBuf,
        name: Option<String>,
        any_folder: bool,
    },
}

/// Gives the result as JSON, and a patch.
pub(crate) fn step(place: &Place, folder: String, step: &str, gauge: &Gauge) -> Result<Call> {
    let (step, listener): (Step, _) = (from_json(step)?, gauge.listener());
    place.call(|session| async move {
        let (all, mut text) = (session.checkpoints(folder)?.on_progress(listener), Vec::new());
        let result = match step {
            Step::Create { name, note, replace, sieve, verify, any_folder } => {
                let creating = all.create_with(|create| {
                    (create.name, create.note, create.replace) = (name, note, replace);
                    (create.sieve, create.verify, create.any_folder) = (sieve, verify, any_folder);
                });
                json!(creating.await?)
            }
            Step::List {} => json!(all.list().await?),
            Step::Delete { names } => json!(all.delete(names).await?),
            Step::Diff { from, to, selection, patch, verify } => {
                let asking = all.diff_with(from, |diff| {
                    (diff.to, diff.selection, diff.verify) = (to, selection, verify);
                    diff.patch = patch.then_some(PatchKind::Whole);
                });
                let mut diff = asking.await?;
                while let Some(patch) = &mut diff.patch
                    && let Some(chunk) = patch.try_next().await?
                {
                    text.extend_from_slice(&chunk);
                }
                json!(diff.report)
            }
            Step::Restore { checkpoint, selection, dry_run, verify } => {
                let restoring = all.restore_with(checkpoint, |restore| {
                    (restore.selection, restore.dry_run, restore.verify) =
                        (selection, dry_run, verify);
                });
                json!(restoring.await?)
            }
            Step::Export { checkpoint, file } => json!(all.export_to(checkpoint, file).await?),
            Step::Import { file, name, any_folder } => {
                let unopened =
                    |cause| Error::Local(format!("{file:?}: {cause}"), Cause::of(&cause));
                let file = tokio::fs::File::open(&file).await.map_err(unopened)?;
                json!(
                    all.import_with(file, |it| (it.name, it.any_folder) = (name, any_folder))
                        .await?
                )
            }
        };
        Ok((result.to_string(), text))
    })
}

/// Each end is a place and a folder there.
pub(crate) fn fork(
    from: (&Place, String),
    checkpoint: String,
    to: (&Place, String),
    gauge: &Gauge,
) -> Result<Call> {
    let open = |(place, folder): (&Place, String)| {
        let listener = gauge.listener();
        place.perform(Then::Keep, |session: Session| async move {
            Ok(session.checkpoints(folder)?.on_progress(listener))
        })
    };
    let (from, to) = (open(from)?, open(to)?);
    Ok(Call::new(async { Ok(json!(from.await?.fork(checkpoint, &to.await?).await?).to_string()) }))
}

#[derive(Clone, Deserialize)]
struct SyncRequest {
    here: PathBuf,
    there: String,
    is_push: bool,
    sieve: Sieve,
    delete: bool,
    force: bool,
    git: bool,
    dry_run: bool,
    any_folder: bool,
}

impl SyncRequest {
    fn prepare(&self, session: &Session) -> FolderSync {
        let mut sync = session.folder_sync();
        sync.sieve(self.sieve.clone()).any_folder(self.any_folder).dry_run(self.dry_run);
        sync.delete(self.delete).force(self.force).pull_git(self.git);
        sync
    }
}

pub(crate) fn sync(place: &Place, request: &str, gauge: &Gauge) -> Result<Call> {
    let (request, listener): (SyncRequest, _) = (from_json(request)?, gauge.listener());
    place.call(|session| async move {
        let (mut sync, SyncRequest { here, there, is_push, .. }) =
            (request.prepare(&session), request);
        sync.on_progress(listener);
        let report =
            if is_push { sync.push(here, there).await } else { sync.pull(there, here).await };
        Ok(json!(report?).to_string())
    })
}

pub(crate) fn keep_syncing(place: &Place, request: &str, gauge: &Gauge) -> Result<Call> {
    let (request, listener): (SyncRequest, _) = (from_json(request)?, gauge.listener());
    let opening = place.perform(Then::Keep, |session| async move {
        let (mut sync, SyncRequest { here, there, is_push, .. }) =
            (request.prepare(&session), request);
        sync.on_progress(listener);
        if is_push {
            sync.keep_pushing(here, there).await
        } else {
            sync.keep_pulling(there, here).await
        }
    })?;
    Ok(Call::new(async { Owned::new(opening.await?.into()).map(Syncing) }))
}

#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Syncing(Owned<tokio::sync::Mutex<SyncWatch>>);

#[pymethods]
impl Syncing {
    fn next(&self) -> Result<Call> {
        let watch = self.0.share()?;
        Ok(Call::new(async move { Ok(json!(watch.lock().await.next().await?).to_string()) }))
    }
}
