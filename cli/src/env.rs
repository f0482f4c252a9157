//! `eip env`.

use anyhow::{Result, ensure};
use eip_providers::{Arrival, Category, Definition, Store};
use serde_json::{Value, json};

use crate::args::{Env, Target};
use crate::named::{Named, consent, trusts_all};
use crate::output::{Printer, complain, confirm};

pub(crate) async fn manage(target: &Target, action: Env, json: bool) -> Result<u8> {
    let (mut printer, mut code) = (Printer::new()?, 0);
    match action {
        Env::List => code = list(&mut printer, json).await?,
        Env::Info { name } => {
            info(&Named::find(&name, target)?, target, &mut printer, json).await?
        }
        Env::Up { name, device, replace } => {
            let named = Named::find(&name, target)?;
            if replace {
                named.make_way().await?;
            }
            let entered = named.enter(device.as_deref()).await?;
            let arrival = entered.arrival();
            entered.close().await?;
            let said = match arrival {
                Arrival::Created | Arrival::Replaced => "has been created",
                Arrival::Resumed => "has been resumed",
                _ => "is ready",
            };
            match json {
                true => printer.json(&json!({ "name": name, "arrival": arrival })).await?,
                false => printer.line(format_args!("{name} {said}")).await?,
            }
        }
        Env::Stop { name } => {
            Named::find_to_end(&name, target)?.act(async |found| found.stop().await).await?
        }
        Env::Destroy { name, yes } => {
            let named = Named::find_to_end(&name, target)?;
            let question = format!("Destroy {name}, with all its files except those on mounts?");
            ensure!(yes || confirm(question, "--yes").await?, "{name} was left alone");
            if !named.destroy().await? {
                complain(format_args!(
                    "{name} has no saved state, and no target was found; one that was made on another machine, \
                     or with another state folder, was not looked for"
                ));
            }
            for image in named.store.other_images(&named.definition) {
                complain(format_args!("{name} also has a target with --image {image}"));
            }
        }
        Env::Docs { name, tools } => {
            let named = Named::find(&name, target)?;
            let entered = named.enter(None).await?;
            let toolbox = crate::mcp::toolbox(entered.session(), &tools).await;
            entered.close().await?;
            for line in (named.definition.docs() + &toolbox?.instructions()).lines() {
                printer.line(line).await?;
            }
        }
        Env::Add { source, rev } => {
            let store = Store::for_user()?;
            let earlier: Vec<_> = store.list().into_iter().flatten().collect();
            let download = store.download(&source, rev.as_deref()).await?;
            consent(target, download.definitions()).await?;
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
            printer
                .line(format_args!("removed {}", Store::for_user()?.uninstall(&name)?.join(", ")))
                .await?;
        }
    }
    printer.finish().await?;
    Ok(code)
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

async fn list(printer: &mut Printer, json: bool) -> Result<u8> {
    let (mut rows, mut code) = (Vec::new(), 0);
    for found in Store::for_user()?.list() {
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

async fn info(named: &Named<'_>, target: &Target, printer: &mut Printer, json: bool) -> Result<()> {
    let found = &named.definition;
    let is_trusted = trusts_all(target) || named.store.is_trusted(found)?;
    let reconcile = named.act(async |found| match found.reconcile().await {
        Err(error) if error.category() == Category::Unsupported => Ok(None),
        status => status.map(Some),
    });
    // What is in the files is worth showing even when the backend cannot be asked.
    let status = if is_trusted { reconcile.await } else { Ok(None) };
    let status = status.inspect_err(|error| complain(format_args!("{error:#}"))).ok().flatten();
    let (state, images) = (named.store.state(found)?, named.store.other_images(found));
    if json {
        let mut all = summary(found);
        for (key, value) in [
            ("spec", json!(found.spec)),
            ("status", json!(status)),
            ("state", json!(state)),
            ("trusted", json!(is_trusted)),
            ("other_images", json!(images)),
        ] {
            all[key] = value;
        }
        return Ok(printer.json(&all).await?);
    }
    let mut rows = vec![
        ("name", Some(found.name.clone())),
        ("version", found.version.clone()),
        ("description", found.description.clone()),
        ("file", Some(found.path.display().to_string())),
        ("source", found.source.clone()),
        ("provider", Some(found.spec.provider_key().into())),
        ("other images", (!images.is_empty()).then(|| images.join(", "))),
        ("trusted", (!is_trusted).then(|| "no".into())),
        ("status", Some(status.map_or("unknown".into(), |status| status.to_string()))),
    ];
    let data = state.iter().filter_map(|state| state.data().as_object()).flatten();
    rows.extend(
        data.filter(|(key, _)| key.ends_with("_id"))
            .map(|(key, id)| (&**key, id.as_str().map(String::from))),
    );
    for (label, value) in rows.into_iter().filter_map(|(label, value)| Some((label, value?))) {
        printer.line(format_args!("{label:15} {value}")).await?;
    }
    Ok(())
}
