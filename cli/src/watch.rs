//! `eip watch`.

use anyhow::Result;
use envd_client::Session;
use envd_client::spec::types::XWatchOpen;
use serde_json::json;

use crate::args::Watch;
use crate::output::{Printer, complain};

pub(crate) async fn watch(
    session: &Session,
    Watch { path, glob, exclude }: Watch,
    json: bool,
) -> Result<u8> {
    let mut open = XWatchOpen::new(session.locate(&path).await?);
    (open.include, open.exclude) = (glob, exclude);
    let mut watch = session.watch(open).await?;
    complain(format_args!("watching {path}"));
    loop {
        let (page, mut printer) = (watch.next().await?, Printer::new()?);
        match (page.overflowed, json) {
            (true, true) => printer.json(&json!({ "kind": "overflow" })).await?,
            (true, false) => printer.line("overflow (some changes were lost)").await?,
            (false, _) => {}
        }
        for change in page.changes {
            let name = if change.relative_path.is_empty() { &path } else { &change.relative_path };
            match json {
                true => printer.json(&change).await?,
                false => printer.line(format_args!("{:8} {name}", change.kind.to_string())).await?,
            }
        }
        printer.finish().await?;
    }
}
