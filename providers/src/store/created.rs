//! Environments that were named by a call, and not by a file. The store writes their manifests.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use super::definition::check_name;
use super::states::make_folder_of;
use super::{Access, Store, key};
use crate::{Certainty, Entered, Error, Result, Spec, Status};

const HEADER: &str =
    "# This file goes with its target. To keep it, move it to the folder of your manifests.\n";

/// What [`Store::create`] makes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    /// Of a provider that creates its target.
    pub spec: Spec,
    /// As [`Options::labels`](crate::Options::labels).
    pub labels: BTreeMap<String, String>,
    /// As [`Options::ttl`](crate::Options::ttl).
    pub ttl: Option<Duration>,
    /// As [`Options::idle_limit`](crate::Options::idle_limit).
    pub idle_limit: Option<Duration>,
}

impl Recipe {
    /// With no label and no limit.
    pub fn new(spec: Spec) -> Self {
        Self { spec, labels: BTreeMap::new(), ttl: None, idle_limit: None }
    }

    fn manifest(&self) -> Result<String> {
        let mut keys = json!({
            "manifest_version": 1,
            "provider": self.spec.provider_key(),
            "ttl_seconds": self.ttl.map(|ttl| ttl.as_secs_f64()),
            "idle_limit_seconds": self.idle_limit.map(|limit| limit.as_secs_f64()),
            "labels": self.labels,
            "configuration": self.spec.configuration(),
        });
        keys.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
        toml::to_string(&keys).map_err(|_| Error::spec("a manifest cannot hold null"))
    }
}

/// The manifest of a name that has no target of its own. Dropping this removes it.
struct Reservation(Option<PathBuf>);

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(path) = &self.0
            && let Err(cause) = std::fs::remove_file(path)
        {
            tracing::warn!("cannot remove {path:?}: {cause}");
        }
    }
}

impl Store {
    /// Refuses what no environment can be called, and gives the rule.
    pub fn check_name(name: &str) -> Result<()> {
        check_name(name).map_err(|why| Error::spec(format_args!("a name {why}")))
    }

    /// Gives a new environment a name, creates its target, and enters it. The name goes when the target
    /// is destroyed or pruned. If this fails, neither is left. A target that the name has from before
    /// is refused, and left alone.
    pub async fn create(&self, name: &str, recipe: &Recipe, access: &Access) -> Result<Entered> {
        Self::check_name(name)?;
        let mut options = crate::Options::new(name);
        (options.labels, options.ttl, options.idle_limit) =
            (recipe.labels.clone(), recipe.ttl, recipe.idle_limit);
        options.check_for_target(true)?;
        self.catalog.validate(&recipe.spec)?;
        let mut reservation = Reservation(Some(self.write_manifest(name, &recipe.manifest()?)?));
        let named = self.named(name, access)?;
        // The turn lasts through the rollback, so whatever appears after the look is this call's.
        let (mut options, _turn) = named.begin().await?;
        // Until the turn was taken, a prune could take the name for that of an interrupted create.
        if !named.definition().path.exists() {
            reservation.0 = None;
            return Err(Error::conflict(format_args!(
                "{name} was pruned as it was being created; try again"
            )));
        }
        let _watching = access.watch(&mut options, || {});
        let patience = options.start_timeout.unwrap_or(Duration::MAX);
        let environment = named.bind(options)?;
        let status =
            tokio::time::timeout(patience, environment.reconcile()).await.unwrap_or_else(|_| {
                Err(Error::timeout(format_args!("its backend did not answer within {patience:?}")))
            });
        // The look has saved the state of what it found, and `destroy` needs no more than that.
        if status.map_err(|error| error.within(name))? != Status::Absent {
            return Err(Error::conflict(format_args!(
                "{name} still has a target from before, which was left alone; choose another name, or remove that \
                 with its files by `eip env destroy {name}`"
            )));
        }
        // From here on there may be a target, which needs its name even if this call is dropped.
        let path = reservation.0.take();
        let error = match environment.connect().await {
            Ok(connection) => return Ok(environment.entered(connection)),
            Err(error) => error.within(name),
        };
        let may_exist = environment.state().is_some() || error.certainty() == Certainty::Unknown;
        if may_exist && let Err(cause) = environment.destroy().await {
            tracing::warn!("{name}: {cause}; `eip env destroy {name}` tries again");
        } else {
            reservation.0 = path;
        }
        Err(error)
    }

    fn write_manifest(&self, name: &str, text: &str) -> Result<PathBuf> {
        let taken = || {
            Error::conflict(format_args!(
                "there is an environment {name} already; choose another name, or destroy that one"
            ))
        };
        // A state without a manifest has a target too.
        let has_state = self.states_from(&key(name)).next().is_some();
        if has_state || self.entries().iter().any(|entry| key(&entry.name) == key(name)) {
            return Err(taken());
        }
        // Every spelling of a name has one file, so that of two callers only one gets it.
        let path = self.created_folder().join(format!("{}.toml", key(name)));
        let write = || {
            let mut draft = tempfile::NamedTempFile::new_in(make_folder_of(&path)?)?;
            write!(draft, "{HEADER}name = \"{name}\"\n{text}")?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(&path).map(drop).map_err(io::Error::from)
        };
        match write() {
            Ok(()) => Ok(path),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Err(taken()),
            Err(cause) => Err(Error::failure(format_args!("cannot write {path:?}: {cause}"))),
        }
    }

    pub(super) fn created_folder(&self) -> PathBuf {
        self.state.join("created")
    }

    /// Frees a name that [`Store::create`] gave, once it has no target.
    pub(super) fn release_name(&self, stem: &str) {
        let path = self.created_folder().join(format!("{stem}.toml"));
        if path.exists()
            && self.states_from(stem).next().is_none()
            && let Err(cause) = std::fs::remove_file(&path)
        {
            tracing::warn!("cannot remove {path:?}: {cause}");
        }
    }
}
