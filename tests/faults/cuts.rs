//! A relay cuts the connection at seeded random points, in the midst of mutations, transfers and tunnels.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::serve::ListenerExt;
use envd_client::spec::types::{FileWriteText, WriteMode};
use envd_client::{Device, Endpoint, Host, Session};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite => over_http_each_mutation_is_applied_once, over_websocket_each_mutation_is_applied_once, through_attach_each_mutation_is_applied_once);
    for is_dialled in [false, true] {
        for has_worker in [false, true] {
            let name = format!("cuts::streams_go_on::dialled_{is_dialled}::worker_{has_worker}");
            let can_run = !has_worker || crate::boundary::can_confine();
            suite.add(name, can_run, async move || streams_go_on(is_dialled, has_worker).await);
        }
    }
}

#[derive(Clone)]
struct Knife {
    seed: Arc<Mutex<Seeded>>,
    cuts: Arc<AtomicUsize>,
    /// How many bytes a connection may last, after those that it needs to get going.
    most: usize,
}

impl Knife {
    fn new(seed: u64, most: usize) -> Self {
        Self { seed: Arc::new(Seeded(seed).into()), cuts: Arc::default(), most }
    }

    /// Passes bytes both ways, up to any point of any message.
    async fn join(self, near: impl AsyncRead + AsyncWrite, far: impl AsyncRead + AsyncWrite) {
        let left = AtomicUsize::new(4000 + self.seed.lock().below(self.most));
        let ((near_in, near_out), (far_in, far_out)) =
            (tokio::io::split(near), tokio::io::split(far));
        tokio::select! {
            () = self.pass(near_in, far_out, &left) => {}
            () = self.pass(far_in, near_out, &left) => {}
        }
    }

    async fn pass(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        left: &AtomicUsize,
    ) {
        let mut piece = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut piece).await {
            let allowed = len.min(left.load(Relaxed));
            left.fetch_sub(allowed, Relaxed);
            if to.write_all(&piece[..allowed]).await.is_err() || allowed < len {
                self.cuts.fetch_add(1, Relaxed);
                return;
            }
        }
    }

    /// Gives the address of a relay to `upstream`.
    async fn before(&self, upstream: String) -> String {
        let (listener, knife) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.clone());
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            while let (Ok((near, _)), Ok(far)) =
                (listener.accept().await, TcpStream::connect(&upstream).await)
            {
                _ = near.set_nodelay(true).and(far.set_nodelay(true));
                tokio::spawn(knife.clone().join(near, far));
            }
        });
        address
    }
}

async fn each_mutation_is_applied_once(session: Session, scratch: &Scratch, knife: &Knife) {
    session.write("log", "").await.unwrap();
    let mutate = async |n: usize| {
        if n.is_multiple_of(4) {
            assert_eq!(sh(&session, &format!("echo {n} >> log; echo {n}")).await, format!("{n}\n"));
        } else {
            let append = FileWriteText::new(
                session.resolve("log").unwrap(),
                WriteMode::Append,
                format!("{n}\n"),
            );
            assert_eq!(
                session.call(append).await.unwrap().bytes_written,
                n.to_string().len() as u64 + 1
            );
        }
    };
    stream::iter(0..1000).for_each_concurrent(8, mutate).await;
    let mut logged: Vec<usize> = std::fs::read_to_string(scratch.join("work/log"))
        .unwrap()
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    logged.sort_unstable();
    assert!(logged.iter().copied().eq(0..1000), "{logged:?}");
    assert!(knife.cuts.load(Relaxed) >= 20);
    session.close().await.unwrap();
}

async fn over_http_each_mutation_is_applied_once() {
    let (scratch, knife) = (Scratch::new(json!({})), Knife::new(1, 20_000));
    let (_daemon, address) = scratch.serve("exec").await;
    each_mutation_is_applied_once(over_http(&knife.before(address).await).await, &scratch, &knife)
        .await;
}

async fn dialled(scratch: &Scratch, knife: &Knife) -> (Daemon, Session) {
    let (host, listener) = (Host::new(token()), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let url = format!("ws://{}", knife.before(listener.local_addr().unwrap().to_string()).await);
    let app = axum::Router::new().fallback(host.route());
    tokio::spawn(async {
        axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), app).await
    });
    let dial = ["dial", &url, "--token-file", "token", "--log-level", "off"];
    let daemon = Daemon::new(scratch.command("exec", &dial).spawn().unwrap());
    (daemon, host.wait_for_any().await.open_session().await.unwrap())
}

async fn over_websocket_each_mutation_is_applied_once() {
    let (scratch, knife) = (Scratch::new(json!({})), Knife::new(2, 60_000));
    let (_daemon, session) = dialled(&scratch, &knife).await;
    each_mutation_is_applied_once(session, &scratch, &knife).await;
}

/// No connection lasts for a whole stream, and none of the streams can be read twice.
async fn streams_go_on(is_dialled: bool, has_worker: bool) {
    let (scratch, knife) = (Scratch::new(json!({})), Knife::new(4, 3 << 20));
    if has_worker {
        scratch.configure(json!({ "sandbox": { "mode": "restricted", "grants": [{ "path": scratch.join("work"), "access": "read_write" }] } }));
    }
    let (_daemon, session) = if is_dialled {
        dialled(&scratch, &knife).await
    } else {
        let (daemon, address) = scratch.serve("exec").await;
        (daemon, over_http(&knife.before(address).await).await)
    };
    let content = Seeded(5).bytes(12 << 20);
    let mut upload = session.create_file("big").await.unwrap();
    upload.write_all(&content).await.unwrap();
    upload.commit().await.unwrap();
    assert!(session.read("big").await.unwrap() == content);
    assert!(echoed(&session, &content, || ()).await == content);
    assert!(knife.cuts.load(Relaxed) >= 16);
    session.close().await.unwrap();
}

async fn through_attach_each_mutation_is_applied_once() {
    let (scratch, knife) = (Arc::new(Scratch::new(json!({}))), Knife::new(3, 40_000));
    let shared = (scratch.clone(), knife.clone());
    let endpoint = Endpoint::reconnecting(move || {
        let ((scratch, knife), (near, far)) = (shared.clone(), tokio::io::duplex(1 << 16));
        let mut attach = scratch.command("exec", &["attach", "--dir", "."]).spawn().unwrap();
        let pipes = tokio::io::join(attach.stdout.take().unwrap(), attach.stdin.take().unwrap());
        tokio::spawn(async move {
            knife.join(far, pipes).await;
            attach.kill().await
        });
        std::future::ready(Ok(near))
    });
    let device = Device::connect(endpoint).await.unwrap();
    each_mutation_is_applied_once(device.open_session().await.unwrap(), &scratch, &knife).await;
    // The resident daemon is the parent of the keepers' parent.
    let leave = "kill $(cut -d' ' -f4 /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/stat)";
    _ = tokio::time::timeout(
        std::time::Duration::from_secs(5),
        device.open_session().await.unwrap().shell(leave).status(),
    )
    .await;
}
