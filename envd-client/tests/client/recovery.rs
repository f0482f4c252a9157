//! What happens to a call when its connection breaks.

use std::time::Duration;

use eip_envd::Config;
use envd_client::{Error, ErrorType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::*;

const COUNT: &str = "echo x >> tally; echo counted";
/// In the request to run a command.
const REQUEST: &str = "\"script\"";
/// In the reply to that.
const REPLY: &str = "\"exit_code\"";

#[tokio::test]
async fn a_mutation_runs_once_whether_its_request_or_its_reply_is_lost() {
    // A daemon masks what it sends over WebSocket, so the relay can only read requests there.
    for (carrier, lost) in
        CARRIERS.into_iter().flat_map(|carrier| [(carrier, REQUEST), (carrier, REPLY)])
    {
        if (carrier, lost) != (Carrier::WebSocket, REPLY) {
            let rig = Rig::new(carrier).await;
            rig.relay.cut_at(lost);
            assert_eq!(rig.session.shell(COUNT).output().await.unwrap().stdout, b"counted\n");
            assert!(rig.relay.has_cut() && rig.get("tally") == "x\n", "{carrier:?} {lost}");
        }
    }
}

#[tokio::test]
async fn a_call_that_is_running_when_the_connection_breaks_gets_its_result() {
    for carrier in CARRIERS {
        let rig = Rig::new(carrier).await;
        rig.session.shell("mkfifo started gate").status().await.unwrap();
        let slow = rig.session.shell(format!("echo > started; cat gate; {COUNT}"));
        let (output, _) = tokio::join!(slow.output(), async {
            rig.session.shell("cat started").status().await.unwrap();
            rig.relay.cut();
            rig.session.shell("true > gate").status().await.unwrap()
        });
        assert_eq!(
            (&output.unwrap().stdout[..], &*rig.get("tally")),
            (&b"counted\n"[..], "x\n"),
            "{carrier:?}"
        );
    }
}

#[tokio::test]
async fn streams_neither_skip_nor_repeat_a_byte_across_breaks() {
    for carrier in CARRIERS {
        let (rig, input) = (Rig::new(carrier).await, noise(1 << 20));
        let mut child = rig.session.command("cat").pipe_stdin().spawn().await.unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let (output, ()) = tokio::join!(child.wait_with_output(), async {
            for piece in input.chunks(200_000) {
                stdin.write_all(piece).await.unwrap();
                rig.relay.cut();
            }
            stdin.shutdown().await.unwrap();
        });
        assert!(output.unwrap().stdout == input, "{carrier:?}");
    }
}

#[tokio::test]
async fn much_output_outlasts_a_break_where_a_transfer_would_not() {
    let (rig, input) = (Rig::lacking(["x.transfer.end", "x.transfer.not"]).await, noise(24 << 20));
    std::fs::write(rig.local("f"), &input).unwrap();
    let child = rig.session.shell("cat f").spawn().await.unwrap();
    child.wait().await.unwrap();
    let mut stdout = rig.session.child(child.handle()).await.unwrap().stdout();
    let mut output = vec![0; 1 << 20];
    stdout.read_exact(&mut output).await.unwrap();
    rig.relay.cut();
    stdout.read_to_end(&mut output).await.unwrap();
    assert!(output == input);
}

#[tokio::test]
async fn a_wait_that_failed_in_an_outage_works_after_it() {
    let rig = Rig::with(Carrier::Pipe, Config::full_control(), Duration::ZERO).await;
    rig.session.shell("mkfifo gate").status().await.unwrap();
    let child = rig.session.shell("cat gate; exit 3").awaited().spawn().await.unwrap();
    rig.relay.go_down();
    rig.relay.cut();
    assert!(matches!(child.wait().await, Err(Error::Connection(_))));
    rig.relay.come_up();
    rig.session.shell("true > gate").status().await.unwrap();
    assert_eq!(child.wait().await.unwrap().code(), Some(3));
}

#[tokio::test]
async fn a_daemon_that_may_have_forgotten_is_asked_only_for_what_it_still_has() {
    for (lost, tally) in [(REPLY, "x\n"), (REQUEST, "")] {
        let rig = Rig::standard(Carrier::Pipe).await;
        rig.relay.cut_at(lost);
        let outcome = rig.session.shell(COUNT).output().await;
        assert_eq!(
            matches!(outcome, Err(Error::UnknownOutcome { .. })),
            lost == REQUEST,
            "{outcome:?}"
        );
        assert_eq!(rig.get("tally"), tally);
    }
}

#[tokio::test]
async fn nothing_is_resent_to_a_daemon_whose_records_do_not_last() {
    let config = Config::full_control().limit("operation_record_ttl_ms", 500);
    let rig = Rig::standard_with(Carrier::Pipe, config, Duration::from_secs(60)).await;
    rig.relay.cut_at(REPLY);
    let outcome = rig.session.shell(COUNT).output().await;
    assert!(matches!(outcome, Err(Error::UnknownOutcome { .. })), "{outcome:?}");
    assert_eq!(rig.get("tally"), "x\n");
}

#[tokio::test]
async fn without_a_way_back_a_mutation_is_in_doubt_and_a_read_just_fails() {
    let rig = Rig::with(Carrier::Pipe, Config::full_control(), Duration::ZERO).await;
    rig.relay.go_down();
    rig.relay.cut_at(REPLY);
    let doubt = rig.session.shell(COUNT).output().await.unwrap_err();
    assert!(
        doubt.error_type() == Some(ErrorType::UnknownOutcome)
            && doubt.to_string().contains("shell.exec")
    );
    assert!(matches!(rig.session.stat(".").await, Err(Error::Connection(_))));
    assert!(matches!(rig.session.shell(COUNT).output().await, Err(Error::Connection(_))));
    assert_eq!(rig.get("tally"), "x\n");
}

#[tokio::test]
async fn without_resuming_a_broken_upload_fails_and_a_lost_commit_reply_is_recovered() {
    for carrier in [Carrier::Pipe, Carrier::Http] {
        let rig = Rig::standard(carrier).await;
        rig.relay.cut_at("payload");
        let mut writer = rig.session.create_file("f").await.unwrap();
        writer.write_all(b"payload").await.unwrap();
        assert!(writer.commit().await.is_err() && !rig.local("f").exists());
        rig.relay.cut_at("\"receipt\"");
        rig.session.write("f", "payload\0").await.unwrap();
        assert!(rig.relay.has_cut() && rig.get("f") == "payload\0");
    }
}

#[tokio::test]
async fn a_download_whose_verdict_is_lost_still_arrives() {
    let rig = Rig::new(Carrier::Http).await;
    std::fs::write(rig.local("f"), "payload").unwrap();
    rig.relay.cut_at("\"completion\"");
    assert_eq!(rig.session.read("f").await.unwrap(), b"payload");
    assert!(rig.relay.has_cut());
}

#[tokio::test]
async fn a_download_that_has_all_arrived_is_kept_though_its_verdict_is_lost() {
    for carrier in [Carrier::Pipe, Carrier::Http] {
        for lost in ["file.close_reader", "\"completion\""] {
            let rig = Rig::new(carrier).await;
            std::fs::write(rig.local("f"), "payload").unwrap();
            rig.relay.cut_at(lost);
            let mut content = String::new();
            let mut file = rig.session.open_file("f").await.unwrap();
            file.read_to_string(&mut content).await.unwrap();
            assert!(rig.relay.has_cut() && content == "payload", "{carrier:?} {lost}");
        }
    }
}

#[tokio::test]
async fn a_daemon_behind_a_proxy_that_falls_silent_is_given_up() {
    let rig = Rig::with(Carrier::Http, Config::full_control(), Duration::from_secs(30)).await;
    let child = rig.session.shell("sleep 600").spawn().await.unwrap();
    rig.relay.fall_silent();
    tokio::time::pause();
    let calls = async { tokio::join!(child.wait(), rig.session.device().open_session()) };
    let (waited, opened) = tokio::time::timeout(Duration::from_secs(300), calls).await.unwrap();
    assert!(matches!((waited, opened), (Err(Error::Connection(_)), Err(Error::Connection(_)))));
}

#[tokio::test]
async fn over_http_a_session_can_end_with_its_host() {
    let keys = serde_json::json!({ "full_control": true, "disconnect_grace_ms": 1 });
    let rig = Rig::with(Carrier::Http, Config::from_json(keys).unwrap(), Duration::ZERO).await;
    let tether = Tether::new().await;
    rig.session.shell(tether.script()).spawn().await.unwrap();
    let died = tether.started().await;
    rig.session.end_with_host();
    // Each cut is as a killed host would leave it, but only a hold that has arrived can be cut.
    let cuts = async {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            rig.relay.cut();
        }
    };
    tokio::select! { () = died => {}, () = cuts => {} }
}

#[tokio::test]
async fn stdin_waits_for_capacity_and_stays_failed_after_an_error() {
    let config = Config::full_control().limit("max_concurrent_operations", 1);
    let rig = Rig::with(Carrier::Pipe, config, Duration::ZERO).await;
    let mut child = rig.session.shell("head -c 2 > got").pipe_stdin().spawn().await.unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let tether = Tether::new().await;
    let hog = rig.session.shell(tether.script());
    let mut hog = Box::pin(hog.status());
    tokio::select! {
        _ = tether.started() => {}
        status = &mut hog => panic!("{status:?}"),
    }
    let writing = async {
        stdin.write_all(b"ok").await?;
        stdin.flush().await
    };
    // This call is sent after the write, so the write has been refused when this is.
    let making_room = async {
        tokio::task::yield_now().await;
        let refusal = rig.session.stat(".").await.unwrap_err();
        assert_eq!(refusal.error_type(), Some(envd_client::ErrorType::Busy));
        drop(hog);
    };
    tokio::join!(writing, making_room).0.unwrap();
    child.wait().await.unwrap();
    stdin.write_all(b"late").await.unwrap();
    assert!(stdin.flush().await.is_err() && stdin.shutdown().await.is_err());
    assert_eq!(rig.get("got"), "ok");
}

#[tokio::test]
async fn a_paced_terminal_and_a_watch_lose_nothing_across_breaks() {
    use envd_client::spec::types::{Overflow, XWatchOpen};
    use futures_util::TryStreamExt;
    for carrier in CARRIERS {
        let rig = Rig::new(carrier).await;
        let mut watch =
            rig.session.watch(XWatchOpen::new(rig.session.resolve(".").unwrap())).await.unwrap();
        let child = rig
            .session
            .shell("head -c 6000000 /dev/zero; mkdir made")
            .terminal(9, 9)
            .overflow(Overflow::Pace)
            .spawn()
            .await
            .unwrap();
        let (mut output, mut len, mut next_cut) = (child.stdout(), 0, 0);
        while let Some(chunk) = output.try_next().await.unwrap() {
            len += chunk.len();
            if len > next_cut {
                next_cut += 2_000_000;
                rig.relay.cut();
            }
        }
        assert_eq!(
            (len, &*watch.next().await.unwrap().changes[0].relative_path),
            (6_000_000, "made")
        );
    }
}

#[tokio::test]
async fn a_proxys_limit_on_bodies_is_not_blamed_on_the_daemon() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let proxy = axum::Router::new().fallback(async || axum::http::StatusCode::PAYLOAD_TOO_LARGE);
    tokio::spawn(async { axum::serve(listener, proxy).await });
    let endpoint = envd_client::Endpoint::http(url, crate::rig::token());
    let refusal = envd_client::Device::connect(endpoint).await.unwrap_err().to_string();
    assert!(
        refusal.contains("a proxy at") && refusal.contains("client_max_body_size"),
        "{refusal}"
    );
}
