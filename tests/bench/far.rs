//! `eip`, from start to exit, over a link of 100 Mbit/s with a round trip of 50 ms.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use eip_testing::Line;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use crate::carriers::runtime;
use crate::fixture::{BIG_BYTES, Fixture, output};
use crate::subject::{Daemon, TOKEN, listening};
use crate::{Job, timed};

/// Each script makes `$to` a copy of `$from`.
const COPY_IN: &str = r#""$eip" cp -r "$from" ":$to""#;
const COPY_OUT: &str = r#""$eip" cp -r ":$from" "$to""#;
const STDIN: &str = r#"cat "$from" | "$eip" run -c "cat > '$to'""#;
const STDOUT: &str = r#""$eip" run -- cat "$from" > "$to""#;
const TAR_IN: &str = r#"tar c -C "$from" . | "$EIP_SSH" "$EIP_TARGET" "tar x -C '$to'""#;
const TAR_OUT: &str = r#""$EIP_SSH" "$EIP_TARGET" "tar c -C '$from' ." | tar x -C "$to""#;

/// Its floor is the time that the link takes for the bytes alone.
macro_rules! big {
    ($name:literal, $remote:ident, $script:ident) => {
        Job::new(concat!("far: 96 MiB, ", $name), |fixture, daemon| {
            $remote(fixture, daemon).copy(fixture, daemon, &fixture.big().0, $script)
        })
        .floor(|_| link().time_for(BIG_BYTES).as_secs_f64() * 1e3)
        .at_most(1.25, "the link")
        .ours()
    };
}

macro_rules! small {
    ($name:literal, $script:ident, $floor:ident) => {
        Job::new(concat!("far: small files, ", $name), |fixture, daemon| {
            ssh(fixture, daemon).copy(fixture, daemon, &fixture.forest(1000), $script)
        })
        .floor(|fixture| {
            let script = format!(r#"mkdir "$to" && {}"#, $floor);
            let remote = Remote::by_ssh(fixture, Some(link()));
            remote.copy(fixture, "".as_ref(), &fixture.forest(1000), &script)
        })
        .at_most(1.0, "tar through ssh")
        .ours()
    };
}

pub(crate) const JOBS: &[Job] = &[
    big!("copied in by ssh", ssh, COPY_IN),
    big!("copied out by ssh", ssh, COPY_OUT),
    big!("stdin by ssh", ssh, STDIN),
    big!("stdout by ssh", ssh, STDOUT),
    big!("copied in over HTTP", http, COPY_IN),
    big!("copied out over HTTP", http, COPY_OUT),
    big!("stdin over HTTP", http, STDIN),
    big!("stdout over HTTP", http, STDOUT),
    small!("in by ssh", COPY_IN, TAR_IN),
    small!("out by ssh", COPY_OUT, TAR_OUT),
];

fn link() -> Line {
    Line::new(12_500_000, Duration::from_millis(50))
}

/// After a first entry, which has left the daemon there and its connection open.
fn ssh(fixture: &Fixture, daemon: &Path) -> Remote {
    let remote = Remote::by_ssh(fixture, Some(link()));
    output(remote.eip(fixture, daemon).args(["run", "--", "true"]));
    remote
}

fn http(_: &Fixture, daemon: &Path) -> Remote {
    let (daemon, address) = listening(daemon);
    Remote { _daemon: Some(daemon), ..Remote::new("http", async || over(link(), address).await) }
}

/// A server on loopback, and the way to it.
pub(crate) struct Remote {
    pub(crate) url: String,
    _serving: oneshot::Sender<()>,
    _daemon: Option<Daemon>,
}

impl Remote {
    /// `start` gives the address. What it spawns runs on a thread of its own, for as long as this lasts.
    fn new(scheme: &str, start: impl AsyncFnOnce() -> String) -> Self {
        let (runtime, (serving, dropped)) = (runtime(), oneshot::channel());
        let url = format!("{scheme}://{}", runtime.block_on(start()));
        std::thread::spawn(move || runtime.block_on(dropped));
        Self { url, _serving: serving, _daemon: None }
    }

    pub(crate) fn by_ssh(fixture: &Fixture, line: Option<Line>) -> Self {
        Self::new("ssh", async || {
            let (listener, address) = listen().await;
            tokio::spawn(fixture.sshd().clone().serve(listener));
            match line {
                Some(line) => over(line, address).await,
                None => address,
            }
        })
    }

    pub(crate) fn eip(&self, fixture: &Fixture, daemon: &Path) -> Command {
        let mut eip = fixture.eip(daemon);
        eip.env("EIP_TARGET", &self.url).env("EIP_TOKEN", TOKEN);
        eip.env("EIP_SSH", fixture.sshd().client());
        eip
    }

    fn copy(&self, fixture: &Fixture, daemon: &Path, from: &Path, script: &str) -> f64 {
        // A folder stays until the end: ext4 is slow to make files just after others have been removed.
        let to: PathBuf = tempfile::tempdir_in(fixture.join("")).unwrap().keep().join("copy");
        output(Command::new("sync").arg("-f").arg(from));
        let (eip, mut sh) = (self.eip(fixture, daemon), Command::new("sh"));
        sh.args(["-c", script]).envs(eip.get_envs().filter_map(|(name, it)| Some((name, it?))));
        sh.env("eip", eip.get_program()).env("from", from).env("to", &to);
        let took = timed(|| output(&mut sh));
        output(Command::new("diff").arg("-r").arg(from).arg(&to));
        if to.is_file() {
            std::fs::remove_file(to).unwrap();
        }
        took
    }
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Gives an address that leads to `server` through `line`.
async fn over(line: Line, server: String) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let far = TcpStream::connect(&server).await.unwrap();
            near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
            tokio::spawn(line.clone().join(near, far));
        }
    });
    address
}
