//! Lifetimes and credentials. Time is simulated wherever a timeout matters.

use std::sync::Arc;
use std::time::Duration;

use eip_envd::{Config, Dial, Engine, Gate, Token};
use envd_client::spec::types::{FileOpenReader, SessionOpen};
use envd_client::{Admit, Credential, Device, Endpoint, Error, ErrorType, Host};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::rig::*;

const MINUTE: Duration = Duration::from_secs(60);

async fn in_memory(engine: &Engine) -> Device {
    Device::connect(Endpoint::pipe(engine.connect())).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn keepalive_outlasts_the_idle_timeout_and_detach_ends_it() {
    let engine = Engine::start(Config::default()).unwrap();
    let session = in_memory(&engine).await.open_session().await.unwrap();
    sleep(95 * MINUTE).await;
    session.detach();
    session.stat(".").await.unwrap();
    sleep(29 * MINUTE).await;
    session.stat(".").await.unwrap();
    sleep(31 * MINUTE).await;
    assert_eq!(session.stat(".").await.unwrap_err().error_type(), Some(ErrorType::NotInitialized));
    session.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_session_can_be_attached_within_the_disconnect_grace_only() {
    let engine = Engine::start(Config::default()).unwrap();
    let mut session = in_memory(&engine).await.open_session().await.unwrap();
    for (away, is_kept) in [(29, true), (29, true), (31, false)] {
        session.device().close().await;
        sleep(Duration::from_secs(away)).await;
        let attached = in_memory(&engine).await.attach_session(session.id()).await;
        assert_eq!(attached.is_ok(), is_kept);
        session = attached.unwrap_or(session);
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_goes_unused_expires_and_its_id_stays_spent() {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::start(Config::default().limit("operation_record_ttl_ms", 60_000)).unwrap();
    let session =
        in_memory(&engine).await.open_session_in(folder.path().to_str().unwrap()).await.unwrap();
    let (context, mkdir) = (
        session.context(),
        envd_client::spec::types::FileMkdir::new(session.resolve("once").unwrap()),
    );
    for _ in 0..3 {
        session.call_with(context.clone(), mkdir.clone()).await.unwrap();
        sleep(MINUTE * 2 / 3).await;
    }
    sleep(MINUTE).await;
    assert_eq!(
        session.call_with(context, mkdir).await.unwrap_err().error_type(),
        Some(ErrorType::UnknownOutcome)
    );
}

#[tokio::test(start_paused = true)]
async fn a_session_or_a_transfer_that_nobody_takes_up_is_taken_back() {
    let config =
        Config::default().limit("max_sessions", 2).limit("max_concurrent_file_transfers", 1);
    let engine = Engine::start(config).unwrap();
    let device = in_memory(&engine).await;
    let session = device.open_session().await.unwrap();
    let open = SessionOpen::new(device.id().into(), device.descriptor().generation, "0.3".into());
    let read = FileOpenReader::new(session.resolve("Cargo.toml").unwrap());
    for (pause, is_free) in [(0, true), (1, false), (29, true)] {
        sleep(Duration::from_secs(pause)).await;
        assert_eq!(device.call(open.clone()).await.is_ok(), is_free);
        assert_eq!(session.call(read.clone()).await.is_ok(), is_free);
    }
}

#[tokio::test]
async fn dropping_a_session_closes_it() {
    let (rig, tether) = (Rig::new(Carrier::Http).await, Tether::new().await);
    let child = rig
        .session
        .device()
        .open_session()
        .await
        .unwrap()
        .shell(tether.script())
        .spawn()
        .await
        .unwrap();
    let death = tether.started().await;
    drop(child);
    death.await;
}

#[tokio::test]
async fn the_token_is_asked_for_at_each_request() {
    let (engine, listener) = (
        Engine::start(Config::default()).unwrap(),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let url = format!("http://{}", listener.local_addr().unwrap());
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("token");
    std::fs::write(&file, "the-first-of-the-tokens").unwrap();
    let gate = Gate::from_token_file(&file, Duration::ZERO).unwrap();
    tokio::spawn(engine.serve_http(listener, gate, None));
    let current = Arc::new(Mutex::new("the-first-of-the-tokens"));
    let shared = current.clone();
    let credential =
        Credential::from_fn(move || std::future::ready(Ok(shared.lock().parse().unwrap())));
    let endpoint = Endpoint::http(&url, credential).reconnect_timeout(Duration::ZERO);
    let device = Device::connect(endpoint).await.unwrap();
    // Showing the new token makes the daemon read its file at once.
    let rotate_to = async |token: &str| {
        std::fs::write(&file, token).unwrap();
        Device::connect(Endpoint::http(&url, token.parse::<Token>().unwrap())).await.unwrap();
    };

    // The client goes first, so it shows the earlier token until the daemon follows.
    *current.lock() = "the-second-of-the-tokens";
    device.open_session().await.unwrap();
    rotate_to("the-second-of-the-tokens").await;
    device.open_session().await.unwrap();

    *current.lock() = "revoked";
    rotate_to("the-third-of-the-tokens").await;
    assert!(matches!(device.open_session().await, Err(Error::Unauthorized)));
    *current.lock() = "the-third-of-the-tokens";
    device.open_session().await.unwrap();
}

#[tokio::test]
async fn an_endpoint_refuses_another_device_and_a_password_in_its_url() {
    let engine = Engine::start(Config::default()).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(engine.serve_http(listener, token(), None));

    let other =
        Device::connect(Endpoint::http(&url, token()).expect_device("other")).await.unwrap_err();
    assert_eq!(other.error_type(), Some(ErrorType::ProtocolIncompatible));
    let leaky = Device::connect(Endpoint::http(url.replace("//", "//me:hunter2@"), token()))
        .await
        .unwrap_err();
    assert!(matches!(&leaky, Error::Invalid(why) if !why.contains("hunter2")));
}

#[tokio::test]
async fn a_host_admits_by_token_and_tells_a_restart_from_a_reconnect() {
    let host = Host::with_authenticator(async |headers| {
        match token().authorizes(headers["authorization"].as_bytes()) {
            true => Admit::Device("builder".into()),
            false => Admit::Never,
        }
    });
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("ws://{}/eip", listener.local_addr().unwrap());
    mount(&host, listener);
    let start = |id| Engine::start(Config::default().device_id(id)).unwrap();
    let stranger = start("builder");
    let refusal =
        stranger.dial(Dial::new(&url, "wrong".parse().unwrap()).unwrap()).await.unwrap_err();
    assert!(refusal.to_string().contains("401"));

    let (impostor, first, second) = (start("impostor"), start("builder"), start("builder"));
    tokio::spawn(impostor.dial(Dial::new(&url, token()).unwrap()));
    let dialling = tokio::spawn(first.dial(Dial::new(&url, token()).unwrap()));
    let before = host.wait_for("builder").await;
    first.shutdown().await.unwrap();
    dialling.await.unwrap().unwrap();
    tokio::spawn(second.dial(Dial::new(&url, token()).unwrap()));
    let gone = before.extensions().await.unwrap_err();
    assert!(gone.to_string().contains("restarted"), "{gone}");
    host.wait_for("builder").await.open_session().await.unwrap();
    assert_eq!(host.devices().iter().map(Device::id).collect::<Vec<_>>(), ["builder"]);
}

#[tokio::test]
async fn a_second_daemon_with_an_id_waits_until_the_first_is_gone() {
    let (host, listener) = (Host::new(token()), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let dial = Dial::new(&format!("ws://{}/eip", listener.local_addr().unwrap()), token()).unwrap();
    mount(&host, listener);
    let config =
        Config::from_json(serde_json::json!({ "device_id": "twin", "disconnect_grace_ms": 1 }))
            .unwrap();
    let [earlier, later] = [config.clone(), config].map(|config| Engine::start(config).unwrap());
    let generation = |device: &Device| device.descriptor().generation;
    tokio::spawn(earlier.dial(dial.clone()));
    let first = host.wait_for("twin").await;
    let session = first.open_session().await.unwrap();
    tokio::spawn(later.dial(dial));
    for _ in 0..1000 {
        session.stat(".").await.unwrap();
    }
    assert_eq!(generation(&host.wait_for("twin").await), generation(&first));
    earlier.shutdown().await.unwrap();
    session.stat(".").await.unwrap_err();
    let second = host.wait_for("twin").await;
    assert_ne!(generation(&second), generation(&first));
    second.attach_session(session.id()).await.unwrap_err();
}

#[tokio::test]
async fn close_ends_a_session_that_another_connection_has_attached_and_drop_does_not() {
    let engine = Engine::start(Config::default()).unwrap();
    let (one, other) = (in_memory(&engine).await, in_memory(&engine).await);
    let first = one.open_session().await.unwrap();
    let second = other.attach_session(first.id()).await.unwrap();
    drop(first);
    let third = in_memory(&engine).await.attach_session(second.id()).await.unwrap();
    third.stat(".").await.unwrap();
    second.close().await.unwrap();
    assert!(one.attach_session(third.id()).await.is_err());
}

#[tokio::test]
async fn a_parked_session_outlives_its_connection_and_gives_way_only_when_finished() {
    let keys = serde_json::json!({ "full_control": true, "idle_timeout_ms": 60_000, "disconnect_grace_ms": 1, "limits": { "max_sessions": 1 } });
    let engine = Engine::start(Config::from_json(keys).unwrap()).unwrap();
    let first = in_memory(&engine).await.open_session().await.unwrap();
    first.command("sleep").args(["600", "0.5"]).spawn().await.unwrap();
    assert!(first.device().parked_sessions().await.unwrap().is_empty());
    first.park().await.unwrap();
    first.device().close().await;
    tokio::time::pause();
    sleep(10 * MINUTE).await;
    tokio::time::resume();

    let device = in_memory(&engine).await;
    let next = device.open_session().await.unwrap();
    assert_eq!(next.park().await.unwrap_err().error_type(), Some(ErrorType::Busy));
    let parked = device.parked_sessions().await.unwrap().remove(0);
    let process = parked.processes().await.unwrap().remove(0);
    assert_eq!(process.command_line, "sleep 600 0.5");
    parked.child(process.handle).await.unwrap().kill().await.unwrap();
    next.park().await.unwrap();
    assert_eq!(
        device
            .parked_sessions()
            .await
            .unwrap()
            .iter()
            .map(|parked| parked.id())
            .collect::<Vec<_>>(),
        [next.id()]
    );
}
