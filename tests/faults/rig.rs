//! The real daemon in a scratch folder, and what the kernel knows of it.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use envd_client::{Device, Endpoint, Session, Token};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

/// Only a hang reaches this.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const TOKEN: &str = "fault-test-secret";

pub(crate) fn envd() -> PathBuf {
    eip_testing::programs().join("envd")
}

pub(crate) fn token() -> Token {
    TOKEN.parse().unwrap()
}

/// Holds `work`, `runtime`, `state`, `config.json` and `token`.
pub(crate) struct Scratch(tempfile::TempDir);

impl Scratch {
    pub(crate) fn new(limits: Value) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        fs::create_dir(scratch.join("work")).unwrap();
        let config = json!({ "default_working_directory": scratch.join("work"), "limits": limits });
        fs::write(scratch.join("config.json"), config.to_string()).unwrap();
        fs::write(scratch.join("token"), TOKEN).unwrap();
        scratch
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    pub(crate) fn names(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(self.join(folder))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// Written by another process: a child of ours that held it open would make it busy.
    pub(crate) async fn program(&self, name: &str, text: &str) -> PathBuf {
        let mut make = Command::new("sh");
        make.args(["-c", r#"printf %s "$1" > "$0"; chmod +x "$0""#]).arg(self.join(name)).arg(text);
        assert!(make.status().await.unwrap().success());
        self.join(name)
    }

    /// Writes `cert.pem` and `key.pem`, for 127.0.0.1.
    pub(crate) async fn make_certificate(&self) {
        let identity = "req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key.pem -out cert.pem \
                        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
        let mut openssl = Command::new("openssl");
        let made = openssl.args(identity.split(' ')).current_dir(self.join("")).output().await;
        assert!(made.unwrap().status.success());
    }

    /// Adds to the config file.
    pub(crate) fn configure(&self, keys: Value) {
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.join("config.json")).unwrap()).unwrap();
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        fs::write(self.join("config.json"), config.to_string()).unwrap();
    }

    /// `launcher` is a shell line that ends by running its arguments.
    pub(crate) fn command(&self, launcher: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("{launcher} \"$@\""), "sh"])
            .arg(envd())
            .args(arguments)
            .args(["--config", "config.json"]);
        command.current_dir(self.0.path()).env("A13N_ENVD_RUNTIME_DIR", self.join("runtime"));
        command.env("A13N_ENVD_STATE_DIR", self.join("state")).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) async fn stdio(&self, launcher: &str) -> (Daemon, Session) {
        let mut child = self.command(launcher, &["stdio"]).spawn().unwrap();
        let pipes = tokio::io::join(child.stdout.take().unwrap(), child.stdin.take().unwrap());
        (
            Daemon::new(child),
            Device::connect(Endpoint::pipe(pipes)).await.unwrap().open_session().await.unwrap(),
        )
    }

    /// Also gives the address.
    pub(crate) async fn serve(&self, launcher: &str) -> (Daemon, String) {
        let mut child = self
            .command(launcher, &["serve", "--listen", "127.0.0.1:0", "--token-file", "token"])
            .spawn()
            .unwrap();
        let line = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next_line()
            .await
            .unwrap()
            .unwrap();
        (Daemon::new(child), line.split(' ').nth(2).unwrap().trim_end_matches('.').into())
    }
}

pub(crate) async fn over_http(address: &str) -> Session {
    Device::connect(Endpoint::http(format!("http://{address}"), token()))
        .await
        .unwrap()
        .open_session()
        .await
        .unwrap()
}

pub(crate) struct Daemon {
    pub(crate) child: Child,
    pub(crate) pid: u32,
}

impl Daemon {
    pub(crate) fn new(child: Child) -> Self {
        Self { pid: child.id().unwrap(), child }
    }

    /// A figure of `/proc/PID/status`. Sizes are in KiB.
    pub(crate) fn status(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        status
            .lines()
            .find_map(|line| {
                line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok()
            })
            .unwrap()
    }

    pub(crate) fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap().count()
    }

    /// Every process below it.
    pub(crate) fn descendants(&self) -> Vec<u32> {
        let parent_of = |pid: u32| {
            fs::read_to_string(format!("/proc/{pid}/stat"))
                .ok()?
                .rsplit(") ")
                .next()?
                .split(' ')
                .nth(1)?
                .parse()
                .ok()
        };
        let pids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| {
            std::iter::successors(parent_of(pid), |&pid| parent_of(pid))
                .any(|above| above == self.pid)
        })
        .collect()
    }

    /// How far the peak of its memory rises during `work`, in MiB.
    pub(crate) async fn growth(&self, work: impl Future<Output = ()>) -> u64 {
        fs::write(format!("/proc/{}/clear_refs", self.pid), "5").unwrap();
        let (before, code) = (self.status("VmHWM"), self.status("RssFile"));
        work.await;
        (self.status("VmHWM") + code).saturating_sub(before + self.status("RssFile")) / 1024
    }
}

pub(crate) fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ"))
}

/// For what the kernel announces to nobody.
pub(crate) async fn eventually<T: std::fmt::Debug>(
    mut look: impl FnMut() -> T,
    is_wanted: impl Fn(&T) -> bool,
) {
    let deadline = Instant::now() + PATIENCE;
    while let Some(seen) = Some(look()).filter(|seen| !is_wanted(seen)) {
        assert!(Instant::now() < deadline, "it stays at {seen:?}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub(crate) async fn sh(session: &Session, script: &str) -> String {
    let output = session.shell(script).output().await.unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) async fn first_line(child: &envd_client::Child) -> String {
    BufReader::new(child.stdout()).lines().next_line().await.unwrap().unwrap()
}

/// Cancel, keepalive and close must answer whatever else is wrong.
pub(crate) async fn assert_still_in_control(session: &Session) {
    use envd_client::spec::types::{OperationCancel, SessionKeepalive};
    session.call(OperationCancel::new("absent".into())).await.unwrap();
    session.call(SessionKeepalive {}).await.unwrap();
    session.close().await.unwrap();
}

/// A small generator, so that a failure can be had again.
pub(crate) struct Seeded(pub(crate) u64);

impl Seeded {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        usize::try_from(self.0 >> 33).unwrap() % bound
    }

    /// Bytes whose period is no power of two, so that a lost or repeated chunk shows.
    pub(crate) fn bytes(&mut self, len: usize) -> Vec<u8> {
        let period: Vec<_> = (0..99_991).map(|_| self.below(256).to_le_bytes()[0]).collect();
        let mut bytes = period.repeat(len / period.len() + 1);
        bytes.truncate(len);
        bytes
    }
}

/// Sends `content` through a tunnel to a server that sends it back. It calls `meanwhile` after each 2 MiB.
pub(crate) async fn echoed(session: &Session, content: &[u8], meanwhile: impl Fn()) -> Vec<u8> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let tunnel = session.connect(server.local_addr().unwrap().port()).await.unwrap();
    let ((mut input, mut output), mut echo) = (tokio::io::split(tunnel), Vec::new());
    let echoing = async {
        let (mut from, mut to) = server.accept().await?.0.into_split();
        tokio::io::copy(&mut from, &mut to).await
    };
    let sending = async {
        for part in content.chunks(2 << 20) {
            output.write_all(part).await?;
            meanwhile();
        }
        output.shutdown().await
    };
    tokio::try_join!(echoing, sending, input.read_to_end(&mut echo)).unwrap();
    echo
}
