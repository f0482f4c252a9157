//! Finding and removing what we have created, on every backend that a store knows of.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use serde_json::json;

use super::{Definition, Store, fill_credential, paths_in, states};
use crate::document::read_text;
use crate::{Batch, Error, Found, Options, Result, Role, Selection, Site, Spec, State, StateCell};

/// It is asked even if no manifest names it, because a throw-away has none.
const USUAL_PROVIDER: &str = "docker";

/// What was found, and where it was looked for.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Inventory {
    /// Oldest first.
    pub found: Vec<Found>,
    /// The name of each site that answered.
    pub sites: Vec<String>,
    /// Why each other one did not.
    pub faults: Vec<Error>,
    /// Names from [`Store::create`] that have neither a state nor a target, as after an interruption.
    /// [`Store::free_names`] takes them.
    pub unused_names: Vec<String>,
}

impl Store {
    /// Asks the backend of each trusted manifest, and the Docker engine that the `docker` command would
    /// use. With `providers`, it asks only the manifests of those, and the backend that each has with no
    /// settings. It needs no state.
    pub async fn inventory(&self, providers: &[String], selection: &Selection) -> Inventory {
        let mut inventory = Inventory::default();
        let mut sites = Vec::new();
        for definition in self.one_for_each_backend(providers) {
            let site = async { self.site(&definition.spec, self.options(&definition)?).await };
            sites.push(site.await.map_err(|error| error.within(&definition.name)));
        }
        let mut unasked = None;
        for key in providers
            .iter()
            .map(String::as_str)
            .chain(providers.is_empty().then_some(USUAL_PROVIDER))
        {
            let site =
                async { self.site(&Spec::new(key, json!({}))?, Options::new("inventory")).await };
            match site.await {
                Err(error) if providers.is_empty() => unasked = Some(error),
                site => sites.push(site),
            }
        }
        // A machine that uses only a cluster need have no Docker.
        match unasked {
            Some(error) if sites.is_empty() => inventory.faults.push(error),
            Some(error) => tracing::warn!("{error}"),
            None => {}
        }
        let mut seen = HashSet::new();
        for site in sites {
            if let Err(error) = async { inventory.add(site?).await }.await {
                inventory.faults.push(error);
            }
        }
        // A backend that did not answer may have their targets.
        if inventory.faults.is_empty() {
            let unused = self.without_target(&inventory.found, selection).into_iter();
            inventory.unused_names =
                unused.filter(|it| is_of(providers, it)).map(|it| it.name).collect();
        }
        // One backend may have several names.
        inventory.found.retain(|found| selection.matches(found) && seen.insert(found.id.clone()));
        inventory.found.sort_by(|one, other| {
            (one.created, &one.environment_id).cmp(&(other.created, &other.environment_id))
        });
        inventory
    }

    /// Removes each, running or not, and then its state and any name that [`Store::create`] gave it.
    /// Gives a result for each, in order.
    pub async fn prune(&self, all: &[Found]) -> Vec<Result<()>> {
        let batch = &Batch::default();
        let outcomes = batch.each(all, |found| batch.insist(|| found.site.remove(found))).await;
        let gone = all.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
        let gone: Vec<_> = gone.map(|(found, _)| found).collect();
        self.forget(&gone.iter().map(|found| &*found.id).collect());
        self.free_names_of(&gone);
        outcomes
    }

    fn one_for_each_backend(&self, providers: &[String]) -> Vec<Definition> {
        let mut backends = BTreeSet::new();
        let skipped = |fault: &Error| {
            tracing::warn!("a manifest was skipped, so its own backend was not asked: {fault}")
        };
        let mut definitions: Vec<_> =
            self.list().into_iter().filter_map(|it| it.inspect_err(skipped).ok()).collect();
        definitions.retain(|definition| {
            let Definition { name, spec, backend, .. } = definition;
            if !is_of(providers, definition) || definition.role() != Role::RunsElsewhere {
                return false;
            }
            if !self.is_trusted(definition).unwrap_or(false) {
                tracing::warn!("{name} has not been trusted, so its own backend was not asked");
                return false;
            }
            backends.insert(
                json!([spec.provider_key(), backend, spec.configuration().get("namespace")])
                    .to_string(),
            )
        });
        definitions
    }

    async fn site(&self, spec: &Spec, mut options: Options) -> Result<Arc<dyn Site>> {
        let key = spec.provider_key();
        options.state = StateCell::default();
        fill_credential(&mut options, self.catalog.provider(key)?)?;
        let site = self.catalog.environment(spec, options)?.site().await?;
        site.ok_or_else(|| {
            Error::unsupported(format_args!("`{key}` creates nothing that can be listed"))
        })
    }

    /// Removes the states that name these targets.
    fn forget(&self, ids: &HashSet<&str>) {
        for path in paths_in(&self.state.join("environments")) {
            let state = read_text(&path).ok().flatten().and_then(|text| text.parse::<State>().ok());
            let mut values =
                state.iter().filter_map(|it| it.data().as_object()).flat_map(|it| it.values());
            if !values.any(|value| value.as_str().is_some_and(|id| ids.contains(id))) {
                continue;
            }
            let origin = self.state.join("origins").join(path.file_name().unwrap_or_default());
            match states::save(&path, &origin, None) {
                Ok(()) => {
                    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
                    self.release_name(stem.split('+').next().unwrap_or_default());
                }
                Err(cause) => tracing::warn!("cannot remove {path:?}: {cause}"),
            }
        }
    }
}

/// No provider stands for all.
fn is_of(providers: &[String], definition: &Definition) -> bool {
    providers.is_empty()
        || providers.iter().any(|key| key.eq_ignore_ascii_case(definition.spec.provider_key()))
}

impl Inventory {
    async fn add(&mut self, site: Arc<dyn Site>) -> Result<()> {
        let name = site.name();
        if !self.sites.contains(&name) {
            self.found.extend(site.list().await?);
            self.sites.push(name);
        }
        Ok(())
    }
}
