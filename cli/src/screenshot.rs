//! `eip screenshot`.

use anyhow::{Context, Result, ensure};
use envd_client::Session;
use envd_client::spec::Method;
use envd_client::spec::types::ComputerObserve;
use tokio::io::AsyncWriteExt;

use crate::args::Screenshot;

pub(crate) async fn screenshot(session: &Session, args: Screenshot) -> Result<u8> {
    let Screenshot { file, screen, size } = args;
    let is_other_format = file.extension().is_some_and(|ending| {
        ["png", "gif", "webp", "bmp"].iter().any(|other| ending.eq_ignore_ascii_case(other))
    });
    ensure!(
        !is_other_format,
        "a screenshot is a JPEG, so name it {:?}",
        file.with_extension("jpg")
    );
    ensure!(
        session
            .descriptor()
            .available_methods
            .iter()
            .any(|it| it == Method::ComputerObserve.name()),
        "the environment has no desktop; a manifest turns it on with `desktop`, and a daemon with `computer_use`"
    );
    let params = ComputerObserve { target_id: screen, max_dimension: size };
    let jpeg = session.screenshot(params).await?.jpeg;
    if file.as_os_str() == "-" {
        let mut stdout = tokio::io::stdout();
        stdout.write_all(&jpeg).await?;
        stdout.flush().await?;
    } else {
        tokio::fs::write(&file, jpeg).await.with_context(|| format!("cannot write {file:?}"))?;
    }
    Ok(0)
}
