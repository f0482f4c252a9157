//! A shell that lasts from call to call.

use std::time::Duration;

use eip_spec::types::{OutputSlice, XShellClose, XShellRun};

use super::OutputStream;
use crate::{Error, Result, Session, millis};

/// A shell whose directory, variables and functions carry over. It needs the extension `x.shell.run`.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let engine = eip_envd::Engine::start(eip_envd::Config::full_control())?;
/// # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
/// let (shell, minute) = (session.lasting_shell("main"), std::time::Duration::from_secs(60));
/// shell.run("cd /usr; export COLOUR=teal", minute).await?;
/// assert_eq!(shell.run("echo $COLOUR $PWD", minute).await?.stdout, b"teal /usr\n");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Shell {
    session: Session,
    name: String,
    directory: Option<String>,
}

/// What one call of a [`Shell`] left.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ShellOutput {
    /// Absent if the script was interrupted, or the shell was killed.
    pub exit_code: Option<i32>,
    /// Whether the script was ended for running out of time.
    pub timed_out: bool,
    /// The shell ended during this call or since the one before, and its state is gone.
    pub state_lost: bool,
    /// The shell's directory, unless it has ended.
    pub working_directory: Option<String>,
    /// This call's standard output.
    pub stdout: Vec<u8>,
    /// This call's standard error.
    pub stderr: Vec<u8>,
    /// How many of the oldest bytes the daemon had no room for.
    pub dropped_bytes: u64,
}

impl Session {
    /// The lasting shell with this name. It starts with its first call, and ends with the Session.
    pub fn lasting_shell(&self, name: impl Into<String>) -> Shell {
        Shell { session: self.clone(), name: name.into(), directory: None }
    }
}

impl Shell {
    /// Has it start in this folder, whenever a call has to start it.
    #[must_use]
    pub fn starting_in(self, directory: impl Into<String>) -> Self {
        Self { directory: Some(directory.into()), ..self }
    }

    /// Runs a script. Running out of time, like dropping this future, ends the script and what it has
    /// started. Only a shell that cannot be interrupted is killed with it.
    pub async fn run(&self, script: impl Into<String>, timeout: Duration) -> Result<ShellOutput> {
        let mut context = self.session.context();
        context.timeout_ms = Some(millis(timeout));
        let mut run = XShellRun::new(self.name.clone(), script.into());
        run.environment = self.session.defaults().environment.clone();
        let cwd = self.directory.as_ref().map(|it| self.session.resolve(it)).transpose()?;
        // An older daemon takes no folder.
        run.cwd = cwd.filter(|cwd| cwd.path != self.session.descriptor().working_directory);
        let ran = self.session.call_with(context, run).await?;
        let len = |slice: &OutputSlice| {
            slice.dropped_bytes.saturating_add(slice.end_offset.saturating_sub(slice.start_offset))
        };
        let printed = len(&ran.stdout).saturating_add(len(&ran.stderr));
        let read = |slice: OutputSlice| {
            OutputStream::of_range(
                self.session.clone(),
                slice.reference,
                slice.start_offset..slice.end_offset,
                slice.preview.0,
            )
            .all()
        };
        let (stdout, stderr) =
            tokio::try_join!(read(ran.stdout), read(ran.stderr)).map_err(Error::after_running)?;
        Ok(ShellOutput {
            exit_code: ran.exit_code,
            timed_out: ran.timed_out,
            state_lost: ran.state_lost,
            working_directory: ran.working_directory,
            dropped_bytes: printed.saturating_sub((stdout.len() + stderr.len()) as u64),
            stdout,
            stderr,
        })
    }

    /// Ends the shell, and all that it started.
    pub async fn close(&self) -> Result<()> {
        self.session.call(XShellClose::new(self.name.clone())).await.map(drop)
    }
}
