//! The shipped configuration on a real nginx, which is reloaded and cut while the token is rotated.
//!
//! `EIP_TEST_COPY_MIB` sets the size of the copy.

use std::cell::Cell;
use std::fs;
use std::sync::Arc;

use axum::serve::ListenerExt;
use envd_client::{Admit, Credential, Device, Endpoint, Host, Session};
use futures_util::{StreamExt, TryStreamExt, stream};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::Suite;
use crate::rig::*;

const NGINX: &str = "/usr/sbin/nginx";

pub(crate) fn add(suite: &mut Suite) {
    let can_run = fs::exists(NGINX).unwrap();
    suite.add("nginx::nothing_is_lost_over_http", can_run, nothing_is_lost_over_http);
    suite.add("nginx::nothing_is_lost_over_websocket", can_run, nothing_is_lost_over_websocket);
}

struct Nginx {
    master: Daemon,
    port: u16,
    scratch: Arc<Scratch>,
    troubles: Cell<usize>,
}

impl Nginx {
    /// `upstream` takes the place of both the daemon's address and the host's.
    async fn before(upstream: &str, scratch: Arc<Scratch>) -> Self {
        scratch.make_certificate().await;
        // Nginx takes over a socket that this variable names, so no other test can take the port first.
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = socket.local_addr().unwrap().port();
        let site = (fs::read_to_string(eip_testing::root().join("envd/deploy/nginx.conf"))
            .unwrap())
        .replace("listen 443", &format!("listen 127.0.0.1:{port}"))
        .replace("/etc/nginx/tls/", "")
        .replace("127.0.0.1:7447", upstream)
        .replace("127.0.0.1:7448", upstream);
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let whole = format!(
            "daemon off; user root; pid nginx.pid; error_log nginx.log; events {{}}
             http {{ access_log off; {folders} {site} }}"
        );
        fs::write(scratch.join("nginx.conf"), whole).unwrap();
        socket.set_nonblocking(true).unwrap();
        let mut nginx = Command::new("sh");
        nginx.args([
            "-c",
            r#"exec "$0" -p "$1" -c nginx.conf -e nginx.log 3<&0 < /dev/null"#,
            NGINX,
        ]);
        nginx.arg(scratch.join("")).env("NGINX", "3;").stdin(std::os::fd::OwnedFd::from(socket));
        let master = Daemon::new(nginx.process_group(0).spawn().unwrap());
        eventually(|| master.descendants(), |workers| !workers.is_empty()).await;
        Self { master, port, scratch, troubles: Cell::new(0) }
    }

    /// Reloads and cuts in turn. Meanwhile the token is rotated twice: the daemon's first, and then the host's.
    fn trouble(&self) {
        let count = self.troubles.replace(self.troubles.get() + 1);
        let steps = [
            ("token", "second"),
            ("hosts-token", "second"),
            ("hosts-token", "third"),
            ("token", "third"),
        ];
        if let Some((file, token)) = steps.get(count / 2).filter(|_| count % 2 == 1) {
            fs::write(self.scratch.join(file), token).unwrap();
        }
        match count % 2 {
            0 => kill(pid(self.master.pid), Signal::SIGHUP).unwrap(),
            // A worker of an earlier configuration may have left by itself.
            _ => self
                .master
                .descendants()
                .into_iter()
                .for_each(|worker| _ = kill(pid(worker), Signal::SIGKILL)),
        }
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        _ = nix::sys::signal::killpg(pid(self.master.pid), Signal::SIGKILL);
    }
}

fn pid(number: u32) -> Pid {
    Pid::from_raw(number.cast_signed())
}

fn scratch() -> (Arc<Scratch>, Credential) {
    let scratch = Scratch::new(json!({}));
    scratch.configure(json!({ "audit_log": scratch.join("audit") }));
    fs::write(scratch.join("hosts-token"), TOKEN).unwrap();
    let credential = Credential::from_file(scratch.join("hosts-token"));
    (scratch.into(), credential)
}

async fn nothing_is_lost_over_http() {
    let (scratch, credential) = scratch();
    let (_daemon, address) = scratch.serve("exec").await;
    let nginx = Nginx::before(&address, scratch.clone()).await;
    let endpoint = |path| {
        let url = format!("https://127.0.0.1:{}/{path}", nginx.port);
        Endpoint::http(url, credential.clone()).trust(fs::read(scratch.join("cert.pem")).unwrap())
    };
    let refusal = Device::connect(endpoint("boxes/two")).await.unwrap_err().to_string();
    assert!(refusal.starts_with("a proxy at") && refusal.contains("404"), "{refusal}");
    work(&Device::connect(endpoint("boxes/one")).await.unwrap(), &nginx).await;
}

async fn nothing_is_lost_over_websocket() {
    let (scratch, credential) = scratch();
    // This host has no overlap, so for a while it refuses the daemon.
    let host = Host::with_authenticator(move |headers| {
        let credential = credential.clone();
        async move {
            let is_valid =
                credential.token().await.unwrap().authorizes(headers["authorization"].as_bytes());
            if is_valid { Admit::AnyDevice } else { Admit::Never }
        }
    });
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let nginx = Nginx::before(&listener.local_addr().unwrap().to_string(), scratch.clone()).await;
    let app = axum::Router::new().route("/dial", host.route());
    tokio::spawn(async {
        axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), app).await
    });
    let url = format!("wss://127.0.0.1:{}/dial", nginx.port);
    let dial = ["dial", &url, "--token-file", "token", "--ca-file", "cert.pem"];
    let mut daemon = scratch.command("exec", &dial).spawn().unwrap();
    let mut log = BufReader::new(daemon.stderr.take().unwrap()).lines();
    // With the host's token rotated first there is no way in, until the daemon's follows.
    let following = async {
        while let Some(line) = log.next_line().await.unwrap() {
            if line.contains("cannot reach") && line.contains("(\\\"nginx") && line.contains("401")
            {
                fs::copy(scratch.join("hosts-token"), scratch.join("token")).unwrap();
            }
        }
    };
    tokio::select! {
        () = async { work(&host.wait_for_any().await, &nginx).await } => {}
        () = following => panic!("the daemon has ended"),
    }
}

async fn work(device: &Device, nginx: &Nginx) {
    let session = device.open_session().await.unwrap();
    let mut terminal = session.command("cat").terminal(80, 24).pipe_stdin().spawn().await.unwrap();
    commands(&session, nginx).await;
    copy(&session, nginx).await;
    let content = Seeded(1).bytes(8 << 20);
    assert!(echoed(&session, &content, || nginx.trouble()).await == content);
    let mut keys = terminal.stdin.take().unwrap();
    keys.write_all(b"still here\n").await.and(keys.flush().await).unwrap();
    assert_eq!(first_line(&terminal).await, "still here");
    session.close().await.unwrap();
}

async fn commands(session: &Session, nginx: &Nginx) {
    let run = async |n: usize| {
        if n % 100 == 50 {
            nginx.trouble();
        }
        assert_eq!(sh(session, &format!("echo {n} | tee -a log")).await, format!("{n}\n"));
    };
    stream::iter(0..1000).for_each_concurrent(8, run).await;
    let read = |name| fs::read_to_string(nginx.scratch.join(name)).unwrap();
    let mut logged: Vec<usize> =
        read("work/log").lines().map(|line| line.parse().unwrap()).collect();
    logged.sort_unstable();
    assert!(logged.iter().copied().eq(0..1000), "{logged:?}");
    let audited = read("audit")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect::<Vec<Value>>();
    for outcome in ["requested", "done"] {
        let is_counted =
            |line: &&Value| line["outcome"] == outcome && line["method"] == "shell.exec";
        assert_eq!(audited.iter().filter(is_counted).count(), 1000, "{outcome}");
    }
}

async fn copy(session: &Session, nginx: &Nginx) {
    let mib = std::env::var("EIP_TEST_COPY_MIB").map_or(64, |it| it.parse().unwrap());
    let (mut block, mut sent, mut came) = (Seeded(2).bytes(1 << 20), Sha256::new(), Sha256::new());
    let mut upload = session.create_file("big").await.unwrap();
    for n in 0..mib {
        if n % (mib / 4) == 8 {
            nginx.trouble();
        }
        block.rotate_left(1);
        sent.update(&block);
        upload.write_all(&block).await.unwrap();
    }
    upload.commit().await.unwrap();
    let (mut download, mut len, mut next) = (session.open_file("big").await.unwrap(), 0, 1 << 20);
    while let Some(chunk) = download.try_next().await.unwrap() {
        came.update(&chunk);
        len += chunk.len();
        if len >= next {
            next += (mib / 4) << 20;
            nginx.trouble();
        }
    }
    assert_eq!((len, came.finalize()), (mib << 20, sent.finalize()));
}
