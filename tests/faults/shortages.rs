//! A full disk, no descriptors, and peers that take up room.

use envd_client::spec::types::SessionKeepalive;
use envd_client::{Device, Endpoint, ErrorType};
use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    let can_mount = std::process::Command::new("unshare")
        .args(["-rm", "mount", "-t", "tmpfs", "none", "/tmp"])
        .output()
        .is_ok_and(|ran| ran.status.success());
    suite.add(
        "shortages::a_full_disk_fails_the_write_and_keeps_the_old_content",
        can_mount,
        a_full_disk_fails_the_write_and_keeps_the_old_content,
    );
    cases!(suite =>
        without_descriptors_calls_fail_and_service_resumes,
        an_unread_stderr_holds_nothing_up,
        a_stalled_reader_holds_back_its_download_and_loses_nothing,
        idle_and_slow_strangers_delay_nobody,
    );
}

async fn a_full_disk_fails_the_write_and_keeps_the_old_content() {
    let scratch = Scratch::new(json!({}));
    let small = r#"mkdir runtime; exec unshare -rm sh -c 'for d in work runtime; do mount -t tmpfs -o size=256k none $d; done; exec "$@"' sh"#;
    let (_daemon, session) = scratch.stdio(small).await;
    session.write("f", "old\n").await.unwrap();
    sh(&session, "cat /dev/zero > filler 2> /dev/null; true").await;
    let text = session.write("f", "x".repeat(60_000)).await.unwrap_err();
    assert!(
        text.error_type() == Some(ErrorType::QuotaExceeded)
            && text.to_string().contains("No space left"),
        "{text}"
    );
    assert!(
        session
            .write("f", vec![0; 1 << 20])
            .await
            .unwrap_err()
            .to_string()
            .contains("the disk is full")
    );
    assert_eq!(sh(&session, "cat f; ls -A").await, "old\nf\nfiller\n");

    let envd_client::Error::Remote(flood) =
        session.shell("head -c 1000000 /dev/zero").status().await.unwrap_err()
    else {
        panic!("the daemon answers")
    };
    assert!(
        flood.message.contains("No space left")
            && !flood.data.output.as_ref().unwrap().stdout.content_complete,
        "{flood}"
    );
    let next = session.device().open_session().await.unwrap();
    assert_still_in_control(&session).await;
    assert_eq!(sh(&next, "printf %200000s").await.len(), 200_000);
}

async fn without_descriptors_calls_fail_and_service_resumes() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio("ulimit -n 64; exec").await;
    let mut running = Vec::new();
    let refusal = loop {
        match session.command("cat").pipe_stdin().spawn().await {
            Ok(child) => running.push(child),
            Err(error) => break error,
        }
    };
    assert!(
        running.len() >= 5
            && refusal.error_type().is_some()
            && refusal.to_string().contains("open files"),
        "{refusal}"
    );
    session.call(SessionKeepalive {}).await.unwrap();
    for child in running {
        assert!(child.wait_with_output().await.unwrap().status.success());
    }
    assert_eq!(sh(&session, "echo back").await, "back\n");
    assert_still_in_control(&session).await;

    let scratch = Scratch::new(json!({}));
    let (_daemon, address) = scratch.serve("ulimit -n 64; exec").await;
    let strangers = join_all((0..100).map(|_| TcpStream::connect(&address))).await;
    // They would hold every descriptor, and must give way.
    assert_still_in_control(&over_http(&address).await).await;
    drop(strangers);
}

async fn an_unread_stderr_holds_nothing_up() {
    let scratch = Scratch::new(json!({}));
    std::fs::write(
        scratch.join("config.json"),
        json!({ "idle_timeout_ms": 2, "limits": { "max_sessions": 5000 } }).to_string(),
    )
    .unwrap();
    let mut child = scratch.command("exec", &["stdio"]).spawn().unwrap();
    let device = Device::connect(Endpoint::pipe(tokio::io::join(
        child.stdout.take().unwrap(),
        child.stdin.take().unwrap(),
    )))
    .await
    .unwrap();
    // Each expiry is a line in the log: far more than a pipe and a queue hold.
    let open = envd_client::spec::types::SessionOpen::new(
        device.id().into(),
        device.descriptor().generation,
        "0.3".into(),
    );
    for _ in 0..3000 {
        device.call(open.clone()).await.unwrap();
    }
    device.close().await;
    assert!(child.wait().await.unwrap().success());
    let mut log = String::new();
    child.stderr.take().unwrap().read_to_string(&mut log).await.unwrap();
    assert!((100..2500).contains(&log.lines().count()), "{}", log.lines().count());
}

async fn a_stalled_reader_holds_back_its_download_and_loses_nothing() {
    const SIZE: u64 = 100 << 20;
    let scratch = Scratch::new(json!({}));
    std::fs::File::create(scratch.join("work/big")).unwrap().set_len(SIZE).unwrap();
    let (daemon, address) = scratch.serve("exec").await;
    let session = over_http(&address).await;
    let growth = daemon.growth(async {
        let mut stalled = session.open_file("big").await.unwrap();
        for _ in 0..200 {
            sh(&session, "true").await;
        }
        assert_eq!(tokio::io::copy(&mut stalled, &mut tokio::io::sink()).await.unwrap(), SIZE);
    });
    assert!(growth.await < 12);
    let _stalled = session.open_file("big").await.unwrap();
    assert_still_in_control(&session).await;
}

async fn idle_and_slow_strangers_delay_nobody() {
    let scratch = Scratch::new(json!({}));
    let (daemon, address) = scratch.serve("exec").await;
    let (descriptors, mut strangers) = (daemon.descriptors(), Vec::new());
    let half_a_body = format!(
        "POST /eip/control HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{{"
    );
    for start in
        ["", "POST /eip/control HTTP/1.1\r\nX-Slow: ", &half_a_body].iter().cycle().take(600)
    {
        strangers.push(TcpStream::connect(&address).await.unwrap());
        strangers.last_mut().unwrap().write_all(start.as_bytes()).await.unwrap();
    }
    let session = over_http(&address).await;
    session.stat(".").await.unwrap();
    assert_still_in_control(&session).await;
    drop((strangers, session));
    eventually(|| daemon.descriptors(), |&open| open <= descriptors + 2).await;
}
