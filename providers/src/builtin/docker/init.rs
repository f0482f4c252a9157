//! Setting a container up exactly once, however many hosts enter it and whichever of them leave.
//!
//! The script runs in a parked Session, under a fixed operation id. Whoever creates `session` in
//! the container's [`Marks`] chooses that Session. Every host then asks it to start the script, waits, and
//! records the outcome as `done` or `failed`. The ledger sees to it that only the first request starts
//! anything. The guest itself writes the script's exit code to `exit`, since no host may be left to.

use std::time::Duration;

use bollard::models::ContainerStateStatusEnum as Phase;
use eip_spec::shell_quoted;
use eip_spec::types::*;
use envd_client::{ErrorType, Output, Session};

use super::config::{Config, WORKSPACE};
use super::container::Container;
use super::unusable;
use crate::guest::Guest;
use crate::{Options, Progress, Result};

/// Where the first release kept the marks of every container.
const FORMER_FOLDER: &str = "/.eip/init";
/// What the published Python provider leaves in a container that it has set up, and looks for.
const PUBLISHED_MARK: &str = "/tmp/a13n/initialized";

/// The folder that says how far a container's set-up has come.
pub(super) struct Marks {
    folder: String,
    /// False for a container that an earlier release, or the published provider, has made.
    pub(super) are_its_own: bool,
    /// Whether the folder may come only with the first mark.
    is_made_late: bool,
}

impl Marks {
    pub(super) async fn of(container: &Container) -> Result<Self> {
        let own = container.marks_folder();
        let is_made_late = container.mounted_program.is_some();
        let are_its_own =
            container.phase == Phase::CREATED || is_made_late || container.has_file(&own).await?;
        Ok(Self {
            folder: if are_its_own { own } else { FORMER_FOLDER.into() },
            are_its_own,
            is_made_late,
        })
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    /// Fails if the script has.
    async fn is_done(&self, session: &Session) -> Result<bool> {
        let marks = match session.list(FileList::new(session.resolve(&self.folder)?)).all().await {
            Err(error) if error.error_type() == Some(ErrorType::NotFoundOrDenied) => {
                if self.is_made_late {
                    return Ok(false);
                }
                return session
                    .stat(PUBLISHED_MARK)
                    .await
                    .map(|_| true)
                    .map_err(|_| unusable("the container was never set up"));
            }
            marks => marks?,
        };
        let has = |name| marks.iter().any(|mark| mark.relative_path == name);
        if has("failed") {
            let why = session.read(self.path("failed")).await?;
            return Err(unusable(format_args!(
                "the init script failed with {}",
                String::from_utf8_lossy(&why)
            )));
        }
        Ok(has("done"))
    }

    async fn record_success(&self, session: &Session) -> Result<()> {
        // Only the other provider needs it, so an image whose /tmp is closed is no fault.
        if session.create_dir_all("/tmp/a13n").await.is_ok() {
            // Nor is a mark that cannot be written.
            _ = session.write(PUBLISHED_MARK, "").await;
        }
        Ok(session.create_dir_all(self.path("done")).await.map(drop)?)
    }

    /// For a script whose Session has gone, with its output.
    async fn recall(&self, session: &Session) -> Result<()> {
        let written = match session.read(self.path("exit")).await {
            Err(error) if error.error_type() == Some(ErrorType::NotFoundOrDenied) => Vec::new(),
            written => written?,
        };
        match String::from_utf8_lossy(&written).trim().parse::<u8>() {
            Ok(0) => self.record_success(session).await,
            Ok(code) => Err(unusable(format_args!("the init script failed with exit code {code}"))),
            Err(_) => Err(unusable("the container was stopped while its init script ran")),
        }
    }

    /// `script`, and then the recording of its exit code. It needs no program but the shell.
    fn recording(&self, script: &str) -> String {
        if !self.are_its_own {
            // It may have been started already, and a repeated request must be the same.
            return script.into();
        }
        let script = shell_quoted(script);
        format!("(eval {script}); code=$?; echo $code > {}; exit $code", self.path("exit"))
    }
}

pub(super) async fn once(
    container: &Container,
    marks: &Marks,
    session: &Session,
    config: &Config,
    options: &Options,
) -> Result<()> {
    // With no script, the marks serve only the published provider, which never meets a throw-away.
    if options.lease.is_some() && config.init_script.is_none() {
        return give_workspace(container, session, config).await;
    }
    if marks.is_done(session).await? {
        return Ok(());
    }
    give_workspace(container, session, config).await?;
    let Some(script) = &config.init_script else { return marks.record_success(session).await };
    options.report(Progress::Initializing);
    let (runner, output) = match run(marks, session, script).await {
        Ok(ran) => ran,
        // Another host has seen it through, and closed its Session.
        Err(_) if marks.is_done(session).await? => return Ok(()),
        Err(error) if error.error_type() == Some(ErrorType::NotInitialized) => {
            return marks.recall(session).await;
        }
        Err(error) => return Err(error.into()),
    };
    if output.status.success() {
        marks.record_success(session).await?;
    } else {
        let printed = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
        let tail = String::from_utf8_lossy(&printed[printed.len().saturating_sub(1000)..])
            .replace('\0', "");
        session.write(marks.path("failed"), format!("{}: {}", output.status, tail.trim())).await?;
    }
    runner.close().await?;
    marks.is_done(session).await.map(drop)
}

/// The engine makes the workspace as root. One that came filled with the image is left as it is.
async fn give_workspace(container: &Container, session: &Session, config: &Config) -> Result<()> {
    let Some(user) = session.descriptor().boundary.identity.as_ref().filter(|user| user.uid != 0)
    else {
        return Ok(());
    };
    let listing = FileList { include_hidden: true, ..FileList::new(session.resolve(WORKSPACE)?) };
    let is_mount = |path: &str| {
        config.mounts.iter().any(|mount| std::path::Path::new(&mount.target).starts_with(path))
    };
    if session.list(listing).all().await?.iter().all(|entry| is_mount(entry.info.path.as_str())) {
        container.give_workspace_to((user.uid, user.gid)).await?;
    }
    Ok(())
}

async fn run(
    marks: &Marks,
    session: &Session,
    script: &str,
) -> envd_client::Result<(Session, Output)> {
    let mut runner = session.device().open_session().await?;
    runner.park().await?;
    let choose = FileWriteText::new(
        session.resolve(marks.path("session"))?,
        WriteMode::Create,
        runner.id().into(),
    );
    if let Err(error) = session.call(choose).await {
        runner.close().await?;
        let chosen = session.read(marks.path("session")).await.map_err(|_| error)?;
        runner = session.device().attach_session(String::from_utf8_lossy(&chosen)).await?;
        runner.detach();
    }
    let start = ProcessStart::new(CommandRequest::new(CommandSpec::Shell {
        profile_id: "default".into(),
        script: marks.recording(script),
        login: false,
    }));
    let process = loop {
        match runner.call_with(Context::new("init".into()), start.clone()).await {
            Err(error) if error.error_type() == Some(ErrorType::OperationInProgress) => {
                tokio::time::sleep(Duration::from_millis(10)).await
            }
            started => break started?.process,
        }
    };
    let output = runner.child(process.handle).await?.wait_with_output().await?;
    Ok((runner, output))
}
