//! Setting a container up exactly once, however many hosts enter it.
//!
//! The marks are folders in [`FOLDER`]. Making `started` is the claim; `done` or `failed` follows.

use std::time::Duration;

use eip_spec::types::{FileList, FileMkdir};
use envd_client::{ErrorType, Session};
use tokio::time::Instant;

use super::config::{Config, WORKSPACE};
use super::container::Container;
use super::unusable;
use crate::{Error, Options, Progress, Result};

pub(super) const FOLDER: &str = "/.eip/init";
/// What the published Python provider leaves in a container that it has set up, and looks for.
const PUBLISHED_MARK: &str = "/tmp/a13n/initialized";

pub(super) async fn once(
    container: &Container,
    session: &Session,
    config: &Config,
    options: &Options,
) -> Result<()> {
    let mark = async |name| {
        session.call(FileMkdir::new(session.resolve(format!("{FOLDER}/{name}"))?)).await
    };
    let deadline = Instant::now() + Duration::from_secs(config.request_timeout_seconds.into());
    loop {
        let marks = match session.list(FileList::new(session.resolve(FOLDER)?)).all().await {
            Err(error) if error.error_type() == Some(ErrorType::NotFoundOrDenied) => {
                return session
                    .stat(PUBLISHED_MARK)
                    .await
                    .map(drop)
                    .map_err(|_| unusable("the container was never set up"));
            }
            marks => marks?,
        };
        let has = |name| marks.iter().any(|mark| mark.relative_path == name);
        if has("done") {
            return Ok(());
        }
        if has("failed") {
            return Err(unusable("the init script failed in this container"));
        }
        if !has("started") {
            match mark("started").await {
                Ok(_) => break,
                Err(error) if error.error_type() == Some(ErrorType::Conflict) => {}
                Err(error) => return Err(error.into()),
            }
        }
        if Instant::now() >= deadline {
            return Err(Error::timeout(
                "the init script is running for another host, or was cut off; try again, or destroy the environment",
            ));
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let result = set_up(container, session, config, options).await;
    let marked = mark(if result.is_ok() { "done" } else { "failed" }).await;
    result.and(marked.map(drop).map_err(Into::into))
}

async fn set_up(
    container: &Container,
    session: &Session,
    config: &Config,
    options: &Options,
) -> Result<()> {
    // The engine makes the workspace as root. One that came filled with the image is left as it is.
    if let Some(user) = session.descriptor().boundary.identity.as_ref().filter(|user| user.uid != 0)
    {
        let listing =
            FileList { include_hidden: true, ..FileList::new(session.resolve(WORKSPACE)?) };
        let is_mount = |path: &str| {
            config.mounts.iter().any(|mount| std::path::Path::new(&mount.target).starts_with(path))
        };
        if session.list(listing).all().await?.iter().all(|entry| is_mount(entry.info.path.as_str()))
        {
            container.give_workspace_to((user.uid, user.gid)).await?;
        }
    }
    if let Some(script) = &config.init_script {
        options.report(Progress::Initializing);
        let output = session.shell(script).output().await?;
        if !output.status.success() {
            let tail =
                String::from_utf8_lossy(&output.stderr[output.stderr.len().saturating_sub(1000)..]);
            return Err(unusable(format_args!(
                "the init script failed ({}): {}",
                output.status,
                tail.trim()
            )));
        }
    }
    // Only the other provider needs it, so an image whose /tmp is closed is no fault.
    if session.create_dir_all("/tmp/a13n").await.is_ok() {
        _ = session.write(PUBLISHED_MARK, "").await;
    }
    Ok(())
}
