//! A virtual screen: an Xvfb of the daemon's own, which only the holders of its cookie can use.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use eip_settings::in_words;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::link::{COOKIE_KIND, Display};
use crate::base::runtime_dir::RuntimeDir;
use crate::sys;

/// A host waits 30 seconds for the daemon's first answer.
const PATIENCE_MS: u16 = 20_000;

pub(super) struct Xvfb {
    child: Child,
    name: String,
    cookie: [u8; 16],
    authority: PathBuf,
}

impl Xvfb {
    pub(super) fn start([width, height]: [u16; 2], runtime: &RuntimeDir) -> Result<Self, String> {
        let (cookie, authority) = (sys::random(), runtime.spool_path("Xauthority"));
        let spawn = || {
            RuntimeDir::create_spool_file(&authority)?.write_all(&entry(&cookie))?;
            let (log, mut command) = (sys::memory_file()?, Command::new("Xvfb"));
            command.env_clear().envs(crate::base::environment::inherited());
            // With `-terminate` it ends with its last client, so it does not outlive a daemon that is killed.
            command.args(["-displayfd", "1", "-nolisten", "tcp", "-terminate", "-screen", "0"]);
            command.arg(format!("{width}x{height}x24")).arg("-auth").arg(&authority);
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.try_clone()?);
            io::Result::Ok((command.process_group(0).spawn()?, log))
        };
        let (child, log) = spawn().map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => {
                "there is no Xvfb on PATH; install it (Debian's xvfb)".into()
            }
            _ => format!("cannot start Xvfb: {}", in_words(cause)),
        })?;
        let mut server = Self { child, name: String::new(), cookie, authority };
        let Some(number) = server.number() else {
            let mut said = [0; 1024];
            let len = log.read_at(&mut said, 0).unwrap_or(0);
            return Err(format!("Xvfb did not start: {:?}", String::from_utf8_lossy(&said[..len])));
        };
        server.name = format!(":{number}");
        Ok(server)
    }

    /// It prints its number when it is ready.
    fn number(&mut self) -> Option<u16> {
        let stdout = self.child.stdout.take()?;
        let ready = poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::POLLIN)], PATIENCE_MS);
        ready.ok().filter(|&count| count > 0)?;
        BufReader::new(stdout.take(16)).lines().next()?.ok()?.parse().ok()
    }

    pub(super) fn display(&self) -> Display {
        Display::Own { name: self.name.clone(), cookie: self.cookie }
    }

    /// What leads a command to it.
    pub(super) fn variables(&self) -> [(&'static str, String); 2] {
        [("DISPLAY", self.name.clone()), ("XAUTHORITY", self.authority.to_string_lossy().into())]
    }
}

/// An entry of an authority file, for any host and display: a family, and four counted strings.
fn entry(cookie: &[u8; 16]) -> Vec<u8> {
    [b"\xff\xff\0\0\0\0\0\x12", COOKIE_KIND, b"\0\x10", cookie].concat()
}

impl Drop for Xvfb {
    fn drop(&mut self) {
        // After SIGKILL it would leave its socket behind. It may have ended, or been stopped.
        for signal in [Signal::SIGTERM, Signal::SIGCONT] {
            _ = kill(Pid::from_raw(self.child.id().cast_signed()), signal);
        }
        _ = self.child.wait();
    }
}

impl std::fmt::Debug for Xvfb {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Xvfb {}", self.name)
    }
}
