//! `eip env`.

use anyhow::{Result, ensure};
use eip_providers::{Access, Arrival, Category, Definition, Store};
use serde_json::{Value, json};

use crate::args::{Connection, Env, Search};
use crate::fleet;
use crate::output::{Printer, complain, confirm, report};

pub(crate) async fn manage(connection: &Connection, action: Env, json: bool) -> Result<u8> {
    let store = Store::for_user()?;
    let access = connection.access()?;
    let (mut printer, mut code) = (Printer::new()?, 0);
    match action {
        Env::List { all: false, search } => {
            ensure!(search == Search::default(), "those flags are for `eip env list --all`");
            code = list(&store, &mut printer, json).await?;
        }
        Env::List { search, .. } | Env::Prune { search, dry_run: true, .. } => {
            code = fleet::list(&store, search, &mut printer, json).await?;
        }
        Env::Prune { search, yes, .. } => {
            code = fleet::prune(&store, search, yes, &mut printer, json).await?
        }
        Env::Create(args) => {
            let name = args.name.clone();
            fleet::create(&store, connection, args).await?;
            say_arrived(&name, Arrival::Created, &mut printer, json).await?;
        }
        Env::Info { name } => {
            code = info(&store, &name, connection, &access, &mut printer, json).await?
        }
        Env::Up { name, device, replace } => {
            let named = store.named(&name, &access)?;
            if replace {
                named.make_way().await?;
            }
            let entered = match &device {
                Some(id) => named.enter_device(id).await?,
                None => named.enter().await?,
            };
            let arrival = entered.arrival();
            entered.close().await?;
            say_arrived(&name, arrival, &mut printer, json).await?;
        }
        Env::Stop { name } => store.named_by_state(&name, &access)?.stop().await?,
        Env::Destroy { name, yes } => {
            let named = store.named_by_state(&name, &access)?;
            let question = format!("Destroy {name}, with all its files except those on mounts?");
            ensure!(yes || confirm(question, "--yes").await?, "{name} was left alone");
            if !named.destroy().await? {
                complain(format_args!(
                    "{name} has no saved state, and no target was found; one that was made on another machine, \
                     or with another state folder, was not looked for"
                ));
            }
            for image in store.other_images(named.definition()) {
                complain(format_args!("{name} also has a target with --image {image}"));
            }
        }
        Env::Docs { name, tools } => {
            let named = store.named(&name, &access)?;
            let entered = named.enter().await?;
            let toolbox = crate::mcp::toolbox(entered.session(), &tools).await;
            entered.close().await?;
            let toolbox = toolbox?;
            toolbox.add_runtimes(named.definition().runtimes());
            for line in (named.definition().docs() + &toolbox.instructions()).lines() {
                printer.line(line).await?;
            }
        }
        Env::Add { source, rev } => {
            let earlier: Vec<_> = store.list().into_iter().flatten().collect();
            let download = store.download(&source, rev.as_deref()).await?;
            access.consent(download.definitions()).await?;
            for added in download.install()? {
                let is_update =
                    earlier.iter().any(|old| old.name == added.name && old.source != added.source);
                let has_mounts = added.spec.configuration().get("mounts").is_some();
                if is_update && has_mounts && store.state(&added)?.is_some() {
                    complain(format_args!(
                        "{0} sees the new files in its mounts only after `eip env stop {0}`",
                        added.name
                    ));
                }
                match json {
                    true => printer.json(&summary(&added)).await?,
                    false => {
                        printer
                            .line(format_args!(
                                "added {} from {}",
                                added.name,
                                added.source.unwrap_or_default()
                            ))
                            .await?
                    }
                }
            }
        }
        Env::Remove { name } => {
            printer.line(format_args!("removed {}", store.uninstall(&name)?.join(", "))).await?;
        }
    }
    printer.finish().await?;
    Ok(code)
}

pub(crate) fn is_openenv(name: &str) -> bool {
    Store::for_user().and_then(|store| store.find(name)).is_ok_and(|it| it.openenv.is_some())
}

async fn say_arrived(
    name: &str,
    arrival: Arrival,
    printer: &mut Printer,
    json: bool,
) -> Result<()> {
    let said = match arrival {
        Arrival::Created => "has been created",
        Arrival::Replaced => "has been replaced",
        Arrival::Resumed => "has been resumed",
        _ => "is ready",
    };
    match json {
        true => printer.json(&json!({ "name": name, "arrival": arrival })).await?,
        false => printer.line(format_args!("{name} {said}")).await?,
    }
    Ok(())
}

fn summary(found: &Definition) -> Value {
    json!({
        "name": found.name,
        "version": found.version,
        "description": found.description,
        "provider": found.spec.provider_key(),
        "path": found.path.to_string_lossy(),
        "source": found.source,
    })
}

async fn list(store: &Store, printer: &mut Printer, json: bool) -> Result<u8> {
    let (mut rows, mut code) = (Vec::new(), 0);
    for found in store.list() {
        match found {
            Ok(found) if json => printer.json(&summary(&found)).await?,
            Ok(found) => rows.push([
                found.name,
                found.spec.provider_key().into(),
                found.version.unwrap_or_default(),
                found.description.unwrap_or_default(),
            ]),
            Err(fault) => {
                complain(fault);
                code = crate::FAILED;
            }
        }
    }
    if !json {
        printer.table(["NAME", "PROVIDER", "VERSION", "DESCRIPTION"], &rows).await?;
    }
    Ok(code)
}

async fn info(
    store: &Store,
    name: &str,
    connection: &Connection,
    access: &Access,
    printer: &mut Printer,
    json: bool,
) -> Result<u8> {
    let named = store.named(name, access)?;
    let found = named.definition();
    let is_trusted = access.trusts_all || store.is_trusted(found)?;
    let mut status = None;
    let mut site = None;
    // What is in the files is worth showing even when the backend cannot be asked.
    if is_trusted {
        match named.reconcile().await {
            Ok(found) => status = Some(found),
            Err(error) if error.category() == Category::Unsupported => {}
            Err(error) => complain(error),
        }
        // Its fault would be the one that was just shown.
        site = named.site().await.ok().flatten();
    }
    let mut schemas = Value::Null;
    if is_trusted && found.openenv.is_some() {
        match crate::openenv::schemas(connection, name).await {
            Ok(Ok(found)) => schemas = found,
            Ok(Err(code)) => return Ok(code),
            Err(error) => report(&error),
        }
    }
    let state = store.state(found)?;
    let images = store.other_images(found);
    if json {
        let mut all = summary(found);
        for (key, value) in [
            ("spec", json!(found.spec)),
            ("backend", json!(site)),
            ("labels", json!(found.labels)),
            ("ttl_seconds", json!(found.ttl.map(|ttl| ttl.as_secs_f64()))),
            ("idle_limit_seconds", json!(found.idle_limit.map(|limit| limit.as_secs_f64()))),
            ("status", json!(status)),
            ("state", json!(state)),
            ("trusted", json!(is_trusted)),
            ("other_images", json!(images)),
        ] {
            all[key] = value;
        }
        if found.openenv.is_some() {
            all["schemas"] = schemas;
        }
        return Ok(printer.json(&all).await.map(|()| 0)?);
    }
    let labels: Vec<_> = found.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let in_words = |limit| humantime::format_duration(limit).to_string();
    let mut rows = vec![
        ("name", Some(found.name.clone())),
        ("version", found.version.clone()),
        ("description", found.description.clone()),
        ("file", Some(found.path.display().to_string())),
        ("source", found.source.clone()),
        ("provider", Some(found.spec.provider_key().into())),
        ("backend", site),
        ("labels", (!labels.is_empty()).then(|| labels.join(" "))),
        ("ttl", found.ttl.map(in_words)),
        ("idle limit", found.idle_limit.map(in_words)),
        ("other images", (!images.is_empty()).then(|| images.join(", "))),
        ("trusted", (!is_trusted).then(|| "no".into())),
        match &found.openenv {
            Some(app) => ("app", Some(app.object.clone())),
            None => ("status", Some(status.map_or("unknown".into(), |status| status.to_string()))),
        },
    ];
    rows.extend(
        ["action", "observation", "state"].map(|key| (key, schemas.get(key).map(Value::to_string))),
    );
    let data = state.iter().filter_map(|state| state.data().as_object()).flatten();
    rows.extend(
        data.filter(|(key, _)| key.ends_with("_id"))
            .map(|(key, id)| (&**key, id.as_str().map(String::from))),
    );
    for (label, value) in rows.into_iter().filter_map(|(label, value)| Some((label, value?))) {
        printer.line(format_args!("{label:15} {value}")).await?;
    }
    Ok(0)
}
