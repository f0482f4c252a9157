//! Much at once, and what it costs.

mod searches;

use std::time::Duration;

use envd_client::ErrorType;
use envd_client::spec::types::*;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    searches::add(suite);
    cases!(suite =>
        a_thousand_sessions_and_500_commands_give_everything_back,
        memory_does_not_follow_the_size_of_the_job,
        an_oversized_or_deep_message_is_not_buffered,
        a_sibling_that_never_releases_starves_nobody,
        a_command_is_set_up_to_lose_against_the_daemon,
    );
}

async fn a_thousand_sessions_and_500_commands_give_everything_back() {
    let scratch = Scratch::new(json!({ "max_sessions": 1001 }));
    let (daemon, first) = scratch.stdio("exec").await;
    let (descriptors, threads, memory) =
        (daemon.descriptors(), daemon.status("Threads"), daemon.status("RssAnon"));
    // Twice, so that a leak would add up.
    for _ in 0..2 {
        let sessions: Vec<_> = stream::iter(0..1000)
            .map(|_| first.device().open_session())
            .buffered(50)
            .try_collect()
            .await
            .unwrap();
        eventually(|| daemon.status("Threads"), |&now| now <= threads + 1).await;
        assert!(daemon.descriptors() <= descriptors + 17);
        assert!(daemon.status("RssAnon") - memory < 1000 * 32, "{} KiB", daemon.status("RssAnon"));

        // Any stretch of time will do: there is nothing to wait for.
        let wakes = daemon.status("voluntary_ctxt_switches");
        tokio::time::sleep(Duration::from_millis(500)).await;
        assert!(daemon.status("voluntary_ctxt_switches") <= wakes + 3);

        let start = async |session: &envd_client::Session| {
            let child = session
                .shell("printf %100000s >&2; echo up; exec cat")
                .pipe_stdin()
                .spawn()
                .await
                .unwrap();
            first_line(&child).await;
            child
        };
        let children: Vec<_> =
            stream::iter(&sessions[..500]).map(start).buffered(20).collect().await;
        assert!(daemon.descendants().len() >= 1000);
        stream::iter(&sessions)
            .for_each_concurrent(50, async |session| session.close().await.unwrap())
            .await;
        drop(children);

        // Up to 16 idle keepers and their parent stay, each with a socket.
        eventually(
            || (daemon.descendants().len(), daemon.descriptors()),
            |&(helpers, now)| helpers <= 17 && now <= descriptors + helpers + 1,
        )
        .await;
        eventually(|| daemon.status("Threads"), |&now| now <= threads + 1).await;
        // The allocator keeps the pages on which anything lives.
        eventually(|| daemon.status("RssAnon"), |&now| now < memory + 8192).await;
        assert_eq!(scratch.names("runtime/envd-spool"), [""; 0]);
    }
}

async fn memory_does_not_follow_the_size_of_the_job() {
    const SIZE: u64 = 100 << 20;
    let scratch = Scratch::new(json!({}));
    let (daemon, session) = scratch.stdio("exec").await;
    let growth = daemon.growth(async {
        sh(&session, &format!("head -c {SIZE} /dev/zero | tr '\\0' x > line; yes 'a line of text' | head -c {SIZE} > lines")).await;
        assert!(session.command("cat").arg("line").status().await.unwrap().success());
        let (mut download, mut upload) = (session.open_file("line").await.unwrap(), session.create_file("copy").await.unwrap());
        assert_eq!(tokio::io::copy(&mut download, &mut upload).await.unwrap(), SIZE);
        upload.commit().await.unwrap();
        assert_eq!(session.call(FileReadText::new(session.resolve("line").unwrap(), 1, 3)).await.unwrap().text, "xxx");
        let search = FileSearch::new(session.resolve("lines").unwrap(), "absent".into(), SearchMode::Literal, 80);
        assert!(session.call(FileSearch { max_file_bytes: SIZE, ..search }).await.unwrap().matches.is_empty());
        session.patch("lines", "@@ -1 +1 @@\n-a line of text\n+changed\n").await.unwrap();
    });
    let growth = growth.await;
    assert!(growth < 12, "{growth} MiB");
}

async fn an_oversized_or_deep_message_is_not_buffered() {
    let scratch = Scratch::new(json!({}));
    let (daemon, address) = scratch.serve("exec").await;
    let session = over_http(&address).await;
    let post = async |len: usize, body: &[u8]| {
        let mut socket = TcpStream::connect(&address).await.unwrap();
        let head = format!(
            "POST /eip/control HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n"
        );
        socket.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        response
    };
    let growth = daemon.growth(async {
        // The answer comes though no byte of the body does.
        assert!(post(1 << 30, b"").await.starts_with("HTTP/1.1 413"));
        assert!(post(2 << 20, &vec![b'['; 2 << 20]).await.contains("parse_error"));
    });
    assert!(growth.await < 8);
    assert_still_in_control(&session).await;
}

async fn a_sibling_that_never_releases_starves_nobody() {
    let scratch = Scratch::new(
        json!({ "max_device_spool_objects": 6, "max_device_operation_records": 3, "max_spool_bytes": 350 }),
    );
    let (_daemon, live) = scratch.stdio("exec").await;
    let child = live.shell("echo live; cat").pipe_stdin().spawn().await.unwrap();
    let mut sessions = Vec::new();
    for _ in 0..4 {
        let session = live.device().open_session().await.unwrap();
        for _ in 0..4 {
            assert_eq!(sh(&session, "printf %150s").await.len(), 150);
        }
        sessions.push(session);
    }
    assert_eq!(first_line(&child).await, "live");
}

async fn a_command_is_set_up_to_lose_against_the_daemon() {
    let scratch = Scratch::new(json!({}));
    let (daemon, session) = scratch.stdio("ulimit -Sn 300; exec").await;
    let script = format!(
        "[ $(cat /proc/$$/oom_score_adj) -gt $(cat /proc/{}/oom_score_adj) ] && ulimit -Sn",
        daemon.pid
    );
    assert_eq!(sh(&session, &script).await, "300\n");
    let spin = session
        .shell("while :; do :; done")
        .cpu_time_limit(Duration::from_millis(1))
        .status()
        .await
        .unwrap();
    let greedy = session
        .shell("dd if=/dev/zero of=/dev/null bs=256M count=1")
        .memory_limit(64 << 20)
        .status()
        .await
        .unwrap();
    assert_eq!((spin.details().signal, greedy.code()), (Some(Signal::Kill), Some(1)));
    assert_eq!(
        session.command("yes").status().await.unwrap_err().error_type(),
        Some(ErrorType::OutputLimitExceeded)
    );
    assert_still_in_control(&session).await;
}
