//! A hub, beside Devices that are slow or faulty.

use std::net::TcpStream;
use std::process::Stdio;

use envd_client::hub::{Client, Labels, Presence};
use envd_client::spec::types::{FileWriteText, WriteMode};
use envd_client::{ErrorType, Session, Token};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tungstenite::{ClientRequestBuilder, Message, WebSocket};

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite => a_stopped_device_delays_no_other_and_holds_little, a_faulty_device_is_cut_off);
}

struct Fleet {
    hub: Child,
    address: String,
    client: Client,
    scratch: Scratch,
}

impl Fleet {
    async fn new() -> Self {
        let scratch = Scratch::new(json!({}));
        let mut hub = Command::new(eip_testing::programs().join("eip"));
        hub.args(["hub", "serve", "--listen", "127.0.0.1:0"])
            .env("XDG_STATE_HOME", scratch.join(""));
        let mut hub =
            hub.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        let line = BufReader::new(hub.stdout.take().unwrap()).lines().next_line().await.unwrap();
        let address = line.unwrap().split(' ').nth(2).unwrap().trim_end_matches('.').into();
        Self { hub, address, client: Client::local(scratch.join("eip/hub")), scratch }
    }

    async fn daemon(&self, name: &str) -> (Child, Session) {
        let token = self.client.issue_token(name, Labels::new()).await.unwrap();
        let url = format!("ws://{}", self.address);
        let mut envd = self.scratch.command("exec", &["dial", &url, "--device-id", name]);
        envd.env("EIP_TOKEN", token.expose()).env("A13N_ENVD_RUNTIME_DIR", self.scratch.join(name));
        let envd = envd.spawn().unwrap();
        (envd, self.client.connect(name).await.unwrap().open_session().await.unwrap())
    }

    /// The most that the hub has had at once.
    fn peak_mib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.hub.id().unwrap()));
        let status = status.unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
    }
}

async fn a_stopped_device_delays_no_other_and_holds_little() {
    let fleet = Fleet::new().await;
    let ((slow, stuck), (_well, well)) = (fleet.daemon("slow").await, fleet.daemon("well").await);
    let (before, pid) = (fleet.peak_mib(), Pid::from_raw(slow.id().unwrap().cast_signed()));
    kill(pid, Signal::SIGSTOP).unwrap();
    let write = |n| {
        let path = stuck.resolve(format!("file-{n}")).unwrap();
        stuck.call(FileWriteText::new(path, WriteMode::Upsert, "x".repeat(1 << 20)))
    };
    let mut writes: FuturesUnordered<_> = (0..200).map(write).collect();
    // The hub holds 64 MiB of them.
    for _ in 0..200 - 64 {
        assert_eq!(writes.next().await.unwrap().unwrap_err().error_type(), Some(ErrorType::Busy));
    }
    assert_eq!(well.shell("echo well").output().await.unwrap().stdout, b"well\n");
    assert!(fleet.peak_mib() - before < 190, "{before} MiB, then {}", fleet.peak_mib());
    kill(pid, Signal::SIGCONT).unwrap();
    assert!(writes.filter(|written| std::future::ready(written.is_ok())).count().await >= 63);
}

/// Dials, and answers `initialize` as the Device `faulty`.
fn introduce(address: &str, token: &Token, mut descriptor: Value) -> WebSocket<TcpStream> {
    let request = ClientRequestBuilder::new(format!("ws://{address}").parse().unwrap())
        .with_header("Authorization", token.authorization())
        .with_sub_protocol("eip.v1");
    let mut socket = tungstenite::client(request, TcpStream::connect(address).unwrap()).unwrap().0;
    let asked: Value = socket.read().unwrap().to_text().unwrap().parse().unwrap();
    descriptor["device_id"] = "faulty".into();
    let server = json!({ "name": "a13n-envd", "version": "v".repeat(100_000) });
    let result = json!({ "protocol_version": "0.3", "server": server, "descriptor": descriptor });
    let reply = json!({ "jsonrpc": "2.0", "id": asked["id"], "result": result });
    socket.send(Message::text(reply.to_string())).unwrap();
    socket
}

async fn a_faulty_device_is_cut_off() {
    let fleet = Fleet::new().await;
    let (_well, well) = fleet.daemon("well").await;
    let token = fleet.client.issue_token("faulty", Labels::new()).await.unwrap();
    let (address, descriptor) = (fleet.address.clone(), json!(well.device().descriptor()));
    let before = fleet.peak_mib();
    let faults = tokio::task::spawn_blocking(move || {
        let stray = json!({ "jsonrpc": "2.0", "id": 0, "result": {} }).to_string();
        for message in [stray, "no JSON".into(), " ".repeat(200 << 20)] {
            let mut socket = introduce(&address, &token, descriptor.clone());
            for _ in 0..50_000 {
                socket.write(Message::Ping(vec![0; 125].into())).unwrap();
            }
            // The hub does not wait for the end of the large one.
            _ = socket.send(Message::text(message));
            while socket.read().is_ok() {}
        }
    });
    while !faults.is_finished() {
        well.stat(".").await.unwrap();
    }
    faults.await.unwrap();
    let listed = loop {
        let listed = fleet.client.list().await.unwrap().devices.remove(0);
        if listed.presence != Presence::Connected {
            break listed;
        }
    };
    assert_eq!(listed.version.unwrap().len(), 64);
    assert!(fleet.peak_mib() - before < 32, "{before} MiB, then {}", fleet.peak_mib());
}
