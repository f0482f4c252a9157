//! Environments from a git repository, each kept as it was at one commit.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;

use super::{Definition, Document, Shelf, Store, duplicate, key, paths_in};
use crate::{Error, Result};

const RECORD: &str = "source.json";
const FILES: &str = "files";

#[derive(Serialize, Deserialize)]
struct Record {
    record_version: u32,
    url: String,
    commit: String,
}

/// A repository that has been fetched. Nothing of it has run, and dropping it leaves no trace.
#[derive(Debug)]
pub struct Download {
    store: Store,
    draft: TempDir,
    destination: PathBuf,
    definitions: Vec<Definition>,
}

impl Store {
    /// Fetches a git URL, a path, or a Hub id (`owner/name`), at `revision` or its newest commit.
    /// With no revision, a folder that has an `openenv.yaml` is copied as it is.
    pub async fn download(&self, source: &str, revision: Option<&str>) -> Result<Download> {
        let (url, parent) = (git_url(source)?, self.config.join("installed"));
        let draft = fs::create_dir_all(&parent).and_then(|()| TempDir::new_in(&parent));
        let draft = draft.map_err(|cause| Error::failure(cause).within(parent.display()))?;
        let commit = fetch(&url, revision, draft.path()).await?;
        let destination = parent.join(format!("{:.16}", crate::sha256_hex(&url)));
        let record = json!(Record { record_version: 1, url, commit }).to_string();
        fs::write(draft.path().join(RECORD), record).map_err(Error::failure)?;

        let shelf = shelf(draft.path());
        let others: Vec<_> = self
            .shelves()
            .into_iter()
            .filter(|other| !other.manifests.starts_with(&destination))
            .collect();
        for (new, old) in shelf.entries().flat_map(|new| {
            others.iter().flat_map(Shelf::entries).map(move |old| (new.name.clone(), old))
        }) {
            if key(&new) == key(&old.name) {
                return Err(duplicate(&new, [Path::new(source), &old.path].into_iter()));
            }
        }
        let trial = Self {
            config: draft.path().into(),
            shelves: [others, vec![shelf.clone()]].concat(),
            ..self.clone()
        };
        let definitions: Vec<_> =
            shelf.entries().map(|entry| trial.find(&entry.name)).collect::<Result<_>>()?;
        if definitions.is_empty() {
            return Err(Error::lacks(
                "the repository has no manifest in .eip/environments or environments, and no openenv.yaml",
            ));
        }
        Ok(Download { store: self.clone(), draft, destination, definitions })
    }

    /// Removes all that was installed with this environment, and gives those names. It refuses
    /// while one of them has a target, which nothing could destroy afterwards.
    pub fn uninstall(&self, name: &str) -> Result<Vec<String>> {
        for folder in paths_in(&self.config.join("installed")) {
            let names: Vec<_> = shelf(&folder).entries().map(|entry| entry.name).collect();
            if names.iter().any(|known| key(known) == key(name)) {
                let mark = shelf(&folder).mark;
                let is_in_use = |name: &&String| {
                    self.states_from(&(key(name) + &mark)).any(|(_, state)| state.has_target())
                };
                if let Some(name) = names.iter().find(is_in_use) {
                    return Err(Error::conflict(format_args!(
                        "{name} has a target; destroy that first"
                    )));
                }
                return fs::remove_dir_all(folder).map(|()| names).map_err(Error::failure);
            }
        }
        Err(Error::spec(format_args!(
            "{name} was not installed; it is {}",
            self.find(name)?.path.display()
        )))
    }

    pub(super) fn installed(&self) -> Vec<Shelf> {
        paths_in(&self.config.join("installed")).iter().map(|folder| shelf(folder)).collect()
    }
}

impl Download {
    /// The environments in it, to show before [`Self::install`].
    pub fn definitions(&self) -> &[Definition] {
        &self.definitions
    }

    /// Installs and trusts them, in place of an earlier download from the same source.
    pub fn install(self) -> Result<Vec<Definition>> {
        let (from, here) = (self.draft.path(), rustix::fs::CWD);
        // A container may have the old folder mounted.
        if fs::read(from.join(RECORD)).ok() != fs::read(self.destination.join(RECORD)).ok() {
            let exchange = || {
                rustix::fs::renameat_with(
                    here,
                    from,
                    here,
                    &self.destination,
                    rustix::fs::RenameFlags::EXCHANGE,
                )
            };
            (fs::create_dir_all(&self.destination).and_then(|()| Ok(exchange()?)))
                .map_err(|cause| Error::failure(cause).within(self.destination.display()))?;
        }
        let installed = self.definitions.iter().map(|definition| {
            let definition = self.store.find(&definition.name)?;
            self.store.trust(&definition).map(|()| definition)
        });
        installed.collect()
    }
}

/// Puts the files in `draft`, and gives their commit.
async fn fetch(url: &str, revision: Option<&str>, draft: &Path) -> Result<String> {
    let files = draft.join(FILES);
    #[cfg(feature = "openenv")]
    if revision.is_none() && url.starts_with('/') && crate::openenv::is_in(url.as_ref()) {
        let from = PathBuf::from(url);
        return crate::blocking(move || crate::openenv::copy(&from, &files)).await;
    }
    git(draft, &["init", "-q", "--template=", FILES]).await?;
    git(&files, &["fetch", "-q", "--depth=1", "--", url, revision.unwrap_or("HEAD")])
        .await
        .map_err(|error| error.within(url))?;
    git(&files, &["checkout", "-q", "FETCH_HEAD"]).await?;
    let commit = git(&files, &["rev-parse", "HEAD"]).await?;
    fs::remove_dir_all(files.join(".git")).map(|()| commit).map_err(Error::failure)
}

fn shelf(folder: &Path) -> Shelf {
    let (files, record) = (folder.join(FILES), Document::read(&folder.join(RECORD)));
    let record = record.and_then(|document| document.parse::<Record>("record_version")).ok();
    let root =
        Some(files.join(".eip")).filter(|root| root.is_dir()).unwrap_or_else(|| files.clone());
    let source = record.as_ref().map(|record| format!("{} at {}", record.url, record.commit));
    Shelf {
        #[cfg(feature = "openenv")]
        openenv: record.and_then(|record| crate::openenv::Folder::added(&files, &record.url)),
        project: Some(files),
        source,
        ..Shelf::below(&root, true)
    }
}

fn git_url(source: &str) -> Result<String> {
    if let Ok(url) = url::Url::parse(source)
        && (url.password().is_some()
            || url.scheme().starts_with("http") && !url.username().is_empty())
    {
        return Err(Error::spec(
            "a source must hold no credential; let git's credential helper supply it",
        ));
    }
    match source.split('/').collect::<Vec<_>>()[..] {
        _ if source.starts_with(['/', '.', '~']) => {
            Ok(super::real(&crate::settings::host_path(source)?).display().to_string())
        }
        _ if source.contains(':') => Ok(source.into()),
        [owner, name] if [owner, name].into_iter().all(crate::envelope::is_name) => {
            let hub =
                std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
            Ok(format!("{}/spaces/{source}", hub.trim_end_matches('/')))
        }
        _ => Err(Error::spec(
            "a source must be a git URL, a path that starts with / or ., or a Hub id such as owner/name",
        )),
    }
}

/// With nothing that would run a repository's code, or let it name a file of the host's.
async fn git(folder: &Path, arguments: &[&str]) -> Result<String> {
    let mut git = tokio::process::Command::new("git");
    for setting in ["core.hooksPath=/dev/null", "core.symlinks=false", "protocol.ext.allow=never"] {
        git.args(["-c", setting]);
    }
    // Set when `eip` is called from a hook of another repository.
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"] {
        git.env_remove(variable);
    }
    git.args(arguments)
        .current_dir(folder)
        .envs([("GIT_TERMINAL_PROMPT", "0"), ("GIT_LFS_SKIP_SMUDGE", "1")]);
    let output = git.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|cause| Error::lacks(format_args!("cannot run git: {cause}")))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        return Err(Error::unavailable(format_args!(
            "git failed: {:.500}",
            complaint.lines().next().unwrap_or_default()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}
