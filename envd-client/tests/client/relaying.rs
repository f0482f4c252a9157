//! A [`Relay`] between hosts and a Device whose connection can be cut.

use std::time::Duration;

use eip_envd::Config;
use envd_client::spec::envelope::{self, Id, Reply};
use envd_client::spec::frame::Message;
use envd_client::spec::types::*;
use envd_client::{Device, Endpoint, Error, ErrorType, Relay};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::rig::*;

async fn through(relay: &Relay) -> (Device, JoinHandle<Result<(), Error>>) {
    let (relay, (near, far)) = (relay.clone(), tokio::io::duplex(64 << 10));
    let (input, output) = tokio::io::split(far);
    let serving = tokio::spawn(async move { relay.serve_pipe(input, output).await });
    (Device::connect(Endpoint::pipe(near)).await.unwrap(), serving)
}

/// A host that can come again, and sends what it is told to.
struct Plain {
    requests: mpsc::UnboundedSender<Message>,
    replies: mpsc::UnboundedReceiver<Message>,
}

impl Plain {
    async fn to(relay: &Relay) -> Self {
        let (relay, (requests, mut incoming)) = (relay.clone(), mpsc::unbounded_channel());
        let (outgoing, replies) = mpsc::unbounded_channel();
        let incoming = futures_util::stream::poll_fn(move |cx| incoming.poll_recv(cx)).map(Ok);
        let sink = futures_util::sink::unfold(outgoing, async |outgoing, message| {
            outgoing.send(message).map(|()| outgoing)
        });
        tokio::spawn(async move { relay.serve(incoming, sink).await });
        let mut this = Self { requests, replies };
        let client = json!({ "name": "test", "version": "1" });
        let hello = json!({ "supported_protocol_versions": ["0.3"], "client": client });
        this.call("initialize", None, hello).await.unwrap();
        this
    }

    fn send(&self, id: i64, method: &str, session: Option<&str>, params: Value) {
        let text =
            envelope::request(&Id::Number(id), method, session, &envelope::params(None, &params));
        self.requests.send(Message::Control(text)).unwrap();
    }

    async fn reply(&mut self) -> (Id, Result<Value, ErrorType>) {
        let Some(Message::Control(text)) = self.replies.recv().await else { panic!("no reply") };
        let Reply { id, outcome, .. } = Reply::parse(&text).unwrap();
        let outcome = outcome.map(|result| serde_json::from_str(result.get()).unwrap());
        (id.unwrap(), outcome.map_err(|error| error.kind()))
    }

    async fn call(
        &mut self,
        method: &str,
        session: Option<&str>,
        params: Value,
    ) -> Result<Value, ErrorType> {
        self.send(1, method, session, params);
        self.reply().await.1
    }

    async fn open(&mut self, device: &Device) -> String {
        let open =
            SessionOpen::new(device.id().into(), device.descriptor().generation, "0.3".into());
        let opened = self.call("session.open", None, json!(open)).await.unwrap();
        let id = opened["descriptor"]["session_id"].as_str().unwrap().to_owned();
        self.call("environment.readiness", Some(&id), operation("ready", json!({}))).await.unwrap();
        id
    }
}

fn operation(id: &str, mut params: Value) -> Value {
    params["context"] = json!({ "operation_id": id });
    params
}

fn script(id: &str, script: &str) -> Value {
    let command = json!({ "kind": "shell", "profile_id": "default", "script": script });
    operation(id, json!({ "request": { "command": command } }))
}

#[tokio::test]
async fn an_attach_during_an_outage_cannot_take_the_session_later() {
    let rig = Rig::new(Carrier::WebSocket).await;
    let device = rig.session.device();
    let relay = Relay::new(device.clone());
    let id = Plain::to(&relay).await.open(device).await;
    rig.relay.go_down();
    rig.relay.cut_at("session.attach");
    let mut abandoned = Plain::to(&relay).await;
    abandoned.send(2, "session.attach", Some(&id), json!({}));
    assert!(abandoned.replies.recv().await.is_none());

    rig.relay.come_up();
    rig.session.stat(".").await.unwrap();
    let mut host = Plain::to(&relay).await;
    host.call("session.attach", Some(&id), json!({})).await.unwrap();
    host.call("shell.exec", Some(&id), script("run", "true")).await.unwrap();
}

#[tokio::test]
async fn commands_and_transfers_go_on_through_cuts_of_the_upstream() {
    for carrier in CARRIERS {
        let rig = Rig::new(carrier).await;
        let (device, _) = through(&Relay::new(rig.session.device().clone())).await;
        let session = device.open_session().await.unwrap();
        for method in ["shell.exec", "process.start", "file.open_writer", "file.commit_writer"] {
            rig.relay.lose_reply_to(method);
            match method {
                "file.open_writer" | "file.commit_writer" => {
                    let mut writer = session.create_file(method).await.unwrap();
                    writer.write_all(b"x").await.unwrap();
                    writer.commit().await.unwrap();
                }
                _ => {
                    let Value::Object(params) = script(method, "echo >> ran") else { panic!() };
                    session.call_json(method, params).await.unwrap();
                }
            }
            assert!(rig.relay.has_cut(), "{carrier:?}: {method}");
        }
        session.shell("until [ $(wc -l < ran) -ge 2 ]; do :; done").status().await.unwrap();
        assert_eq!(rig.get("ran"), "\n\n");

        let content = noise(24 << 20);
        let mut writer = session.create_file("blob").await.unwrap();
        for part in content.chunks(6 << 20) {
            writer.write_all(part).await.unwrap();
            rig.relay.cut();
        }
        writer.commit().await.unwrap();
        let (mut reader, mut came) =
            (session.open_file("blob").await.unwrap(), vec![0; content.len()]);
        for part in came.chunks_mut(6 << 20) {
            reader.read_exact(part).await.unwrap();
            rig.relay.cut();
        }
        assert!(came == content, "{carrier:?}");
    }
}

#[tokio::test]
async fn a_call_that_may_have_run_is_in_doubt_and_one_that_has_not_is_not() {
    let rig = Rig::with(Carrier::Pipe, Config::full_control(), Duration::from_millis(200)).await;
    let mut host = Plain::to(&Relay::new(rig.session.device().clone())).await;
    let session = host.open(rig.session.device()).await;
    rig.relay.go_down();
    rig.relay.lose_reply_to("shell.exec");
    let lost = host.call("shell.exec", Some(&session), script("a", "true")).await;
    assert_eq!(lost, Err(ErrorType::UnknownOutcome));
    let unsent = host.call("shell.exec", Some(&session), script("b", "touch b")).await;
    assert_eq!(unsent, Err(ErrorType::ProviderUnavailable));
    rig.relay.come_up();
    host.call("shell.exec", Some(&session), script("c", "touch c")).await.unwrap();
    assert!(rig.local("c").exists() && !rig.local("b").exists());
}

#[tokio::test]
async fn the_connection_ends_when_the_daemon_has_restarted() {
    let mut rig = Rig::new(Carrier::Pipe).await;
    let (_device, serving) = through(&Relay::new(rig.session.device().clone())).await;
    rig.restart().await;
    assert!(serving.await.unwrap().unwrap_err().to_string().contains("has restarted"));
}

#[tokio::test]
async fn a_session_belongs_to_one_connection_and_waits_out_its_grace() {
    let config = Config::from_json(json!({ "full_control": true, "disconnect_grace_ms": 1000 }));
    let rig = Rig::with(Carrier::WebSocket, config.unwrap(), Duration::from_secs(60)).await;
    let (device, tether) = (rig.session.device(), Tether::new().await);
    let relay = Relay::new(device.clone());
    let (mut first, mut second) = (Plain::to(&relay).await, Plain::to(&relay).await);
    let (kept, left) = (first.open(device).await, first.open(device).await);
    first.call("process.start", Some(&left), script("a", &tether.script())).await.unwrap();
    let death = tether.started().await;

    let alive = async |host: &mut Plain, id: &str| {
        host.call("session.keepalive", Some(id), json!({})).await.map(drop)
    };
    for id in [&kept, rig.session.id()] {
        assert_eq!(alive(&mut second, id).await, Err(ErrorType::NotInitialized));
    }
    second.call("session.attach", Some(&kept), json!({})).await.unwrap();
    assert_eq!(alive(&mut first, &kept).await, Err(ErrorType::NotInitialized));
    drop(first);
    death.await;
    assert_eq!(alive(&mut second, &kept).await, Ok(()));
}

#[tokio::test]
async fn the_end_of_a_pipe_closes_its_sessions_but_not_parked_ones() {
    let (rig, tether) = (Rig::new(Carrier::Http).await, Tether::new().await);
    let relay = Relay::new(rig.session.device().clone());
    let parked = rig.session.device().open_session().await.unwrap();
    let _job = parked.shell("sleep 600").spawn().await.unwrap();
    parked.park().await.unwrap();

    let (device, serving) = through(&relay).await;
    let (other, _) = through(&relay).await;
    let seen = device.parked_sessions().await.unwrap();
    assert_eq!(other.parked_sessions().await.unwrap().len(), 1);
    assert_eq!(seen[0].processes().await.unwrap().len(), 1);
    device.parked_sessions().await.unwrap();
    let session = device.open_session().await.unwrap();
    let _child = session.shell(tether.script()).spawn().await.unwrap();
    let death = tether.started().await;
    device.close().await;
    serving.await.unwrap().unwrap();
    death.await;
    assert_eq!(parked.processes().await.unwrap()[0].status.phase, Phase::Running);
}

#[tokio::test]
async fn a_cancel_finds_the_request_before_it_and_hosts_may_use_the_same_ids() {
    for carrier in CARRIERS {
        let rig = Rig::new(carrier).await;
        let relay = Relay::new(rig.session.device().clone());
        let cancelling = async || {
            let mut host = Plain::to(&relay).await;
            let session = host.open(rig.session.device()).await;
            for round in 0..10 {
                let id = format!("sleep-{round}");
                host.send(1, "shell.exec", Some(&session), script(&id, "sleep 600"));
                let cancel = operation("cancel", json!({ "target_operation_id": id }));
                host.send(2, "operation.cancel", Some(&session), cancel);
                for (id, outcome) in [host.reply().await, host.reply().await] {
                    if id == Id::Number(2) {
                        assert_eq!(outcome.unwrap()["status"], "cancellation_requested");
                    }
                }
            }
        };
        tokio::join!(cancelling(), cancelling());
    }
}

#[tokio::test]
async fn what_waits_for_a_silent_device_is_bounded() {
    let rig = Rig::new(Carrier::Pipe).await;
    let mut host = Plain::to(&Relay::new(rig.session.device().clone())).await;
    let session = host.open(rig.session.device()).await;
    rig.relay.fall_silent();
    for id in 0..8 {
        let write = json!({ "text": "x".repeat(8 << 20) });
        host.send(id, "file.write_text", Some(&session), operation(&id.to_string(), write));
    }
    assert_eq!(host.reply().await, (Id::Number(7), Err(ErrorType::Busy)));
}

#[tokio::test]
async fn sessions_are_like_the_model_unless_their_host_says_otherwise() {
    let rig = Rig::new(Carrier::Pipe).await;
    rig.session.create_dir_all("inner").await.unwrap();
    let model = rig.session.device().open_session_in("inner").await.unwrap();
    model.set_env("A", "model");
    model.set_env("B", "model");
    model.set_default_timeout(Duration::from_millis(50));
    let (device, _) = through(&Relay::like(&model).unwrap()).await;
    let inner = &model.descriptor().working_directory;
    assert_eq!(&device.descriptor().default_working_directory, inner);

    let session = device.open_session().await.unwrap();
    session.set_env("B", "host");
    let said = session.shell("echo $A $B $PWD").timeout(Duration::from_secs(60)).output().await;
    assert_eq!(said.unwrap().stdout, format!("model host {inner}\n").as_bytes());
    let Value::Object(sleep) = script("sleep", "sleep 600") else { panic!() };
    let slept = session.call_json("shell.exec", sleep).await.unwrap();
    assert_eq!(slept["status"]["termination_reason"], "timeout");
    let root = device.open_session_in("/").await.unwrap();
    assert_eq!(root.descriptor().working_directory.as_str(), "/");
}
