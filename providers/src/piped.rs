//! A program on the host, spoken to through its pipes.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio_util::io::ReaderStream;

use crate::guest::{Pipes, Printed, keep_tail};
use crate::{Error, Result};

/// A daemon takes up to five seconds to end its commands.
pub(crate) const EXIT_PATIENCE: Duration = Duration::from_secs(6);

/// A daemon that has only the settings that it is given, and is out of reach of the terminal's Ctrl-C.
#[cfg(any(feature = "direct-local", feature = "local-envd"))]
pub(crate) fn daemon(program: &std::path::Path) -> std::process::Command {
    let mut command = std::process::Command::new(program);
    let names = std::env::vars_os().map(|(name, _)| name);
    for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"A13N_ENVD_")) {
        command.env_remove(name);
    }
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command
}

/// Dropping it before the program has exited kills its process group.
pub(crate) struct Process(Child);

pub(crate) fn spawn(
    command: &mut Command,
) -> Result<(Process, ChildStdin, ChildStdout, ChildStderr)> {
    // Its own group also keeps it from the terminal's Ctrl-C.
    command.env_remove("EIP_TOKEN").process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|cause| {
        Error::lacks(format_args!("cannot run {:?}: {cause}", command.as_std().get_program()))
    })?;
    match (child.stdin.take(), child.stdout.take(), child.stderr.take()) {
        (Some(stdin), Some(stdout), Some(stderr)) => Ok((Process(child), stdin, stdout, stderr)),
        _ => unreachable!("all three were piped"),
    }
}

/// Starts a program that a user named. It is let go when its pipes are dropped.
pub(crate) fn start(argv: &[String]) -> Result<Pipes> {
    let program = crate::settings::host_path(&argv[0])?;
    let (process, stdin, stdout, mut stderr) = spawn(Command::new(program).args(&argv[1..]))?;
    let (stdout, keeper) = process.kept_while_read(stdout);
    tokio::spawn(keeper);
    let complaint = Arc::new(Mutex::new(Vec::new()));
    let heard = complaint.clone();
    let listening = tokio::spawn(async move {
        let mut piece = [0; 2048];
        while let Ok(len @ 1..) = stderr.read(&mut piece).await {
            keep_tail(&mut heard.lock(), &piece[..len]);
        }
    });
    let last_words = async move {
        // Something that the program has left running, such as a tunnel, may hold its stderr open.
        _ = tokio::time::timeout(Duration::from_millis(500), listening).await;
        Ok(Printed::Err(complaint.lock().clone().into()))
    };
    Ok(Pipes::new(stdout.chain(stream::once(last_words)), stdin))
}

impl Process {
    /// For a program whose stdin has been closed.
    pub(crate) async fn let_exit(mut self) -> Option<ExitStatus> {
        tokio::time::timeout(EXIT_PATIENCE, self.0.wait()).await.ok()?.ok()
    }

    /// What the program prints, and a task to spawn, which lets it exit once that is dropped.
    pub(crate) fn kept_while_read(
        self,
        stdout: impl AsyncRead,
    ) -> (impl Stream<Item = io::Result<Printed>>, impl Future<Output = ()>) {
        let (in_use, unused) = tokio::sync::oneshot::channel::<()>();
        let output = ReaderStream::with_capacity(stdout, 256 << 10).map_ok(move |bytes| {
            let _held = &in_use;
            Printed::Out(bytes)
        });
        let keeper = async {
            // Its sender is only ever dropped.
            _ = unused.await;
            self.let_exit().await;
        };
        (output, keeper)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            // The group may have ended already.
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}
