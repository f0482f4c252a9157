//! `eip env`.

use anyhow::{Result, ensure};
use eip_providers::{Arrival, Catalog, Category, Store};
use serde_json::json;

use crate::args::{Env, Target};
use crate::named::Named;
use crate::output::{Printer, complain, confirm};

pub(crate) async fn manage(target: &Target, action: Env, json: bool) -> Result<u8> {
    let (mut printer, mut code) = (Printer::new()?, 0);
    match action {
        Env::List => code = list(&mut printer, json).await?,
        Env::Info { name } => info(&Named::find(&name)?, target, &mut printer, json).await?,
        Env::Up { name, device } => {
            let entered = Named::find(&name)?.enter(target, device.as_deref()).await?;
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
            Named::find_to_end(&name)?.act(target, async |found| found.stop().await).await?
        }
        Env::Destroy { name, yes } => {
            let named = Named::find_to_end(&name)?;
            let question = format!("Destroy {name}, with all its files except those on mounts?");
            ensure!(yes || confirm(question, "--yes").await?, "{name} was left alone");
            named.act(target, async |found| found.destroy().await).await?;
        }
    }
    printer.finish().await?;
    Ok(code)
}

async fn list(printer: &mut Printer, json: bool) -> Result<u8> {
    let (catalog, mut rows, mut code) = (Catalog::builtin(), Vec::new(), 0);
    for found in Store::for_user()?.list() {
        let checked = found.map_err(|error| error.to_string()).and_then(|found| {
            match catalog.validate(&found.spec) {
                Ok(()) => Ok(found),
                Err(error) => Err(format!("{}: {error}", found.path.display())),
            }
        });
        match checked {
            Ok(found) if json => {
                printer.json(&json!({ "name": found.name, "provider": found.spec.provider_key(), "path": found.path.to_string_lossy() })).await?;
            }
            Ok(found) => rows.push([
                found.name,
                found.spec.provider_key().into(),
                found.path.display().to_string(),
            ]),
            Err(fault) => {
                complain(fault);
                code = crate::FAILED;
            }
        }
    }
    if !json {
        printer.table(["NAME", "PROVIDER", "FILE"], &rows).await?;
    }
    Ok(code)
}

async fn info(named: &Named, target: &Target, printer: &mut Printer, json: bool) -> Result<()> {
    let status = named.act(target, async |found| match found.reconcile().await {
        Err(error) if error.category() == Category::Unsupported => Ok(None),
        status => status.map(Some),
    });
    // What is in the files is worth showing even when the backend cannot be asked.
    let status = status.await;
    let (found, known) = (&named.definition, status.as_ref().ok().copied().flatten());
    let state = named.store.options(found)?.state.get();
    if json {
        let path = found.path.to_string_lossy();
        printer.json(&json!({ "name": found.name, "path": path, "spec": found.spec, "status": known, "state": state })).await?;
    } else {
        let mut rows = vec![
            ("name", found.name.clone()),
            ("file", found.path.display().to_string()),
            ("provider", found.spec.provider_key().into()),
            ("status", known.map_or("unknown".into(), |status| status.to_string())),
        ];
        let data = state.iter().filter_map(|state| state.data().as_object()).flatten();
        rows.extend(
            data.filter(|(key, _)| key.ends_with("_id"))
                .map(|(key, id)| (&**key, id.as_str().unwrap_or_default().into())),
        );
        for (label, value) in rows {
            printer.line(format_args!("{label:15} {value}")).await?;
        }
    }
    status.map(drop).or_else(|error| {
        complain(format_args!("{error:#}"));
        Ok(())
    })
}
