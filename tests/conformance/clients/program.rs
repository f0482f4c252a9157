//! The program under test: a task on each line of its stdin, and an answer on each of its stdout.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{MutexGuard, mpsc};
use std::time::Duration;

use serde_json::Value;

use super::carriers::Server;
use super::stage::{Fault, Stage};
use crate::exchange;
use crate::verdict::{Check, Stop};
use crate::wire::Carrier;

/// A client may try to reach a lost daemon for this long.
const RECONNECT_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Setup {
    pub(super) command_line: Vec<OsString>,
    pub(super) carrier: Carrier,
    pub(super) patience: Duration,
}

pub(super) struct Client {
    child: Child,
    answers: mpsc::Receiver<String>,
    server: Server,
    patience: Duration,
    last_task: Value,
    folder: tempfile::TempDir,
}

impl Setup {
    /// Starts the program, and has it open a Session on a daemon that will have this fault.
    pub(super) fn connect(&self, fault: Fault) -> Check<Client> {
        let folder = tempfile::Builder::new().prefix("eip-conformance-").tempdir()?;
        let server = Server::start(self.carrier, Stage::new(fault), folder.path())?;
        let mut command = Command::new(&self.command_line[0]);
        command.args(&self.command_line[1..]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = command.stderr(File::create(folder.path().join("log"))?).spawn();
        let mut child = child.map_err(|cause| {
            Stop::fail("nothing", "that it starts", eip_settings::in_words(cause))
        })?;
        let (sender, answers) = mpsc::sync_channel(1);
        let stdout = child.stdout.take();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(stdout?.take(1 << 20)).lines();
            lines.try_for_each(|line| sender.send(line.ok()?).ok())
        });
        let task = server.task.clone();
        let mut client = Client {
            child,
            answers,
            server,
            patience: self.patience,
            last_task: Value::Null,
            folder,
        };
        client.does(task)?;
        client.patience += RECONNECT_TIME;
        Ok(client)
    }
}

impl Client {
    pub(super) fn stage(&self) -> MutexGuard<'_, Stage> {
        self.server.stage()
    }

    /// A file of this machine, for a task to read or write.
    pub(super) fn file(&self) -> PathBuf {
        self.folder.path().join("file")
    }

    /// Gives the program's value, or its error.
    pub(super) fn tries(&mut self, task: Value) -> Check<Result<Value, Value>> {
        self.stage().note("task", &task);
        // A program that has ended is found out by reading.
        _ = self.child.stdin.as_mut().map(|stdin| writeln!(stdin, "{task}"));
        self.last_task = task;
        let line = self.answers.recv_timeout(self.patience).map_err(|cause| {
            let came = match cause {
                mpsc::RecvTimeoutError::Timeout => format!("nothing within {:?}", self.patience),
                _ => format!(
                    "the end of its stdout. {}",
                    self.log().lines().last().unwrap_or_default()
                ),
            };
            Stop::fail(&self.last_task, "an answer", came)
        })?;
        self.stage().note("answer", &line);
        let answer: Value = serde_json::from_str(&line).unwrap_or_default();
        match (answer.get("ok"), answer.get("error")) {
            (Some(value), None) => Ok(Ok(value.clone())),
            (None, Some(error)) => Ok(Err(error.clone())),
            _ => Err(Stop::fail(&self.last_task, r#"{"ok": …} or {"error": …}"#, line)),
        }
    }

    pub(super) fn does(&mut self, task: Value) -> Check<Value> {
        self.tries(task)?.map_err(|error| Stop::fail(&self.last_task, "success", error))
    }

    pub(super) fn has_kept(&self, rule: &str) -> Check {
        let breach = self.stage().breaches.iter().find(|(id, _)| *id == rule).cloned();
        breach.map_or(Ok(()), |(_, what)| self.that(false, "that the rule is kept", what))
    }

    pub(super) fn that(&self, holds: bool, expected: impl Display, came: impl Display) -> Check {
        if holds { Ok(()) } else { Err(Stop::fail(&self.last_task, expected, came)) }
    }

    fn log(&self) -> String {
        let log = eip_settings::read_bytes(&self.folder.path().join("log"), 16 << 20);
        String::from_utf8_lossy(&log.unwrap_or_default()).into()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // It may have ended.
        _ = self.child.kill().and(self.child.wait());
        self.stage().record.iter().for_each(|(mark, line)| exchange::note(mark, line));
        exchange::note("stderr", self.log());
    }
}
