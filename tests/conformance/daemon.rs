//! A daemon that was launched for one case, as hosts launch one.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

pub(crate) const TOKEN: &str = "conformance-4f1d9a6c0b7e42d8a35f";

pub(crate) struct Daemon {
    pub(crate) child: Child,
    command: Command,
    /// Holds `work`, `runtime`, `config.json`, `token` and `log`.
    folder: tempfile::TempDir,
}

impl Daemon {
    /// `variables` are given the daemon's folder, and have no prefix.
    pub(crate) fn launch(
        command_line: &[OsString],
        settings: &Value,
        variables: impl FnOnce(&Path) -> Vec<(&'static str, PathBuf)>,
    ) -> io::Result<Self> {
        let folder = tempfile::Builder::new().prefix("eip-conformance-").tempdir()?;
        let path = folder.path().canonicalize()?;
        fs::create_dir(path.join("work"))?;
        fs::write(path.join("config.json"), settings.to_string())?;
        fs::write(path.join("token"), TOKEN)?;
        fs::set_permissions(path.join("token"), PermissionsExt::from_mode(0o600))?;
        let mut command = Command::new(&command_line[0]);
        command.args(&command_line[1..]);
        crate::exchange::note("launch", settings);
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| name.as_encoded_bytes().starts_with(b"A13N_ENVD_"))
        {
            command.env_remove(name);
        }
        for (name, value) in variables(&path)
            .into_iter()
            .chain([("RUNTIME_DIR", path.join("runtime")), ("STATE_DIR", path.join("state"))])
        {
            command.env(format!("A13N_ENVD_{name}"), value);
        }
        // Its checkpoints go with the rest.
        command.env("XDG_STATE_HOME", path.join("user-state"));
        command.envs([
            ("CONFORMANCE_KEPT", "1"),
            ("CONFORMANCE_UNSET", "1"),
            ("EIP_CONFORMANCE", "1"),
            ("PWD", "/stale"),
        ]);
        command.arg("--config").arg(path.join("config.json")).current_dir(path.join("work"));
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(path.join("log"))?);
        Ok(Self { child: command.spawn()?, command, folder })
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap_or_default().join(name)
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        if let (Ok(None), Ok(pid)) = (self.child.try_wait(), self.child.id().try_into()) {
            _ = kill(Pid::from_raw(pid), signal);
        }
    }

    pub(crate) fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + patience;
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2))
                }
                status => return status.ok().flatten(),
            }
        }
    }

    /// How it ended and its last words, if it has ended.
    pub(crate) fn obituary(&mut self) -> Option<String> {
        let status = self.wait(Duration::from_millis(100))?;
        let log = fs::read_to_string(self.path("log")).unwrap_or_default();
        Some(format!("the daemon ended ({status}) {}", log.lines().last().unwrap_or_default()))
    }

    pub(crate) fn restart(&mut self) -> io::Result<()> {
        self.end();
        self.command.spawn().map(|child| self.child = child)
    }

    fn end(&mut self) {
        self.signal(Signal::SIGTERM);
        if self.wait(Duration::from_secs(2)).is_none() {
            _ = self.child.kill();
            _ = self.child.wait();
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.end();
        if let Ok(log @ [_, ..]) = eip_settings::read_bytes(&self.path("log"), 16 << 20).as_deref()
        {
            crate::exchange::note("stderr", String::from_utf8_lossy(log));
        }
    }
}
