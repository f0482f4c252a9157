//! `eip env create`, `list --all` and `prune`: many environments, and their end.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use eip_providers::{Found, Inventory, Recipe, Selection, Spec, Store};
use serde_json::{Value, json};

use crate::args::{Connection, Create, Search};
use crate::output::{Printer, complain, confirm};

pub(crate) async fn create(store: &Store, connection: &Connection, args: Create) -> Result<()> {
    let image = connection.image.as_deref().context("`eip env create` needs --image IMAGE")?;
    ensure!(
        connection.variables.is_empty(),
        "--var is not stored, because it may be a secret; give it to each use, or put it in a manifest"
    );
    let container = connection.setup().image(image);
    let mut recipe = match &*args.provider.to_lowercase() {
        "docker" => Recipe::new(container.spec()?),
        key => {
            ensure!(
                container.mounts.is_empty()
                    && !container.uses_entrypoint
                    && container.egress.is_none(),
                "--mount, --entrypoint, --allow-host, --secret, --resolve and --egress-… are for Docker"
            );
            let field = eip_providers::Catalog::builtin().image_key(key)?;
            Recipe::new(Spec::new(key, json!({ field: image }))?)
        }
    };
    check_labels(&args.labels)?;
    recipe.labels =
        args.labels.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect();
    recipe.ttl = args.ttl;
    recipe.idle_limit = args.idle_limit;
    let mut access = connection.access()?;
    access.overrides.image = None;
    Ok(store.create(&args.name, &recipe, &access).await?.close().await?)
}

pub(crate) async fn list(
    store: &Store,
    search: Search,
    printer: &mut Printer,
    json: bool,
) -> Result<u8> {
    let inventory = inventory(store, search).await?;
    show(inventory.found.iter(), printer, json).await?;
    for name in &inventory.unused_names {
        complain(format_args!("{name} is a name with no target; `eip env prune` frees it"));
    }
    Ok(exit_code(inventory.faults.is_empty()))
}

pub(crate) async fn prune(
    store: &Store,
    search: Search,
    is_sure: bool,
    printer: &mut Printer,
    json: bool,
) -> Result<u8> {
    let Inventory { found, faults, unused_names, .. } = inventory(store, search).await?;
    if !is_sure && !found.is_empty() {
        found.iter().for_each(|found| crate::output::show(&format!("{found:?}")));
        let question =
            format!("Remove these {}, with all their files except those on mounts?", found.len());
        ensure!(confirm(question, "--yes").await?, "nothing was removed");
    }
    let outcomes = store.prune(&found).await;
    for name in store.free_names(&unused_names) {
        complain(format_args!("{name} had no target, and its name is free again"));
    }
    let mut removed = Vec::new();
    for (found, outcome) in found.iter().zip(&outcomes) {
        match outcome {
            Ok(()) => removed.push(found),
            Err(error) => complain(format_args!("{found:?} is still there: {error}")),
        }
    }
    for found in &removed {
        match json {
            true => printer.json(&summary(found)).await?,
            false => printer.line(format_args!("removed {}", found.environment_id)).await?,
        }
    }
    Ok(exit_code(faults.is_empty() && removed.len() == found.len()))
}

pub(crate) fn check_labels(labels: &[(String, Option<String>)]) -> Result<()> {
    let mut keys = HashSet::new();
    for (key, _) in labels {
        ensure!(
            keys.insert(key),
            "--label {key} is given twice, and a key has one value; give it once"
        );
    }
    Ok(())
}

async fn inventory(store: &Store, search: Search) -> Result<Inventory> {
    check_labels(&search.labels)?;
    let mut selection = Selection::default();
    selection.labels = search.labels;
    selection.older_than = search.older_than.unwrap_or_default();
    selection.any_owner = search.any_owner;
    let inventory = store.inventory(&search.providers, &selection).await;
    inventory.faults.iter().for_each(complain);
    if inventory.found.is_empty()
        && inventory.unused_names.is_empty()
        && !inventory.sites.is_empty()
    {
        complain(format_args!(
            "nothing matches in {}; --provider asks another backend",
            inventory.sites.join(", or in ")
        ));
    }
    Ok(inventory)
}

async fn show(all: impl Iterator<Item = &Found>, printer: &mut Printer, json: bool) -> Result<()> {
    let mut rows = Vec::new();
    for found in all {
        if json {
            printer.json(&summary(found)).await?;
            continue;
        }
        let labels: Vec<_> =
            found.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        rows.push([
            found.environment_id.clone(),
            found.status.to_string(),
            humantime::format_duration(Duration::from_secs(found.age().as_secs())).to_string(),
            if found.is_own() { "you".into() } else { found.owner.clone() },
            found.site.name(),
            labels.join(" "),
        ]);
    }
    if !json {
        printer
            .table(["ENVIRONMENT", "STATUS", "AGE", "OWNER", "BACKEND", "LABELS"], &rows)
            .await?;
    }
    Ok(())
}

fn summary(found: &Found) -> Value {
    json!({
        "environment_id": found.environment_id,
        "id": found.id,
        "status": found.status,
        "age_seconds": found.age().as_secs(),
        "owner": found.owner,
        "is_own": found.is_own(),
        "backend": found.site.name(),
        "labels": found.labels,
    })
}

fn exit_code(is_whole: bool) -> u8 {
    if is_whole { 0 } else { crate::FAILED }
}
