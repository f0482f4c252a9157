//! A daemon that is far away, or behind a slow link.

use std::time::Duration;

use eip_envd::{Config, Engine};
use eip_testing::Line;
use envd_client::spec::types::{FileWriteText, Overflow, WriteMode};
use envd_client::tools::{Tool, Toolbox};
use envd_client::{Device, Endpoint, Session};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use crate::rig::*;

/// The relay counts the round trips of a host that connects.
const COUNTED: [Carrier; 2] = [Carrier::Pipe, Carrier::Http];

#[tokio::test]
async fn an_entry_takes_three_round_trips_and_a_short_command_one() {
    for carrier in COUNTED {
        let rig = Rig::new(carrier).await;
        let entering = async {
            let device = Device::connect(endpoint(carrier, rig.relay.address)).await.unwrap();
            let session = device.open_session().await.unwrap();
            device.extensions().await.unwrap();
            session
        };
        let session = rig.relay.within(3, entering).await.expect("an entry");
        let plain = session.shell("cat; echo err >&2; exit 3").input("out").clone();
        for command in [&plain, plain.clone().keep_descendants()] {
            let output = rig.relay.within(1, command.output()).await.expect("a command").unwrap();
            assert_eq!(
                (output.status.code(), &*output.stdout, &*output.stderr),
                (Some(3), &b"out"[..], &b"err\n"[..])
            );
        }
        let streaming = async {
            let child = plain.clone().overflow(Overflow::Pace).awaited().spawn().await?;
            child.wait_with_output().await
        };
        assert_eq!(rig.relay.within(1, streaming).await.expect("a child").unwrap().stdout, b"out");
    }
}

#[tokio::test]
async fn each_tool_takes_one_round_trip_and_an_edit_two() {
    let diff = "<<<<<<< SEARCH\ntwo\n=======\nthree\n>>>>>>> REPLACE";
    let calls = [
        (1, "write", json!({ "path": "new/f.txt", "content": "zero\n" }), "Wrote 5 bytes"),
        (1, "write", json!({ "path": "new/f.txt", "content": "one\n" }), "Wrote 4 bytes"),
        (2, "edit", json!({ "path": "new/f.txt", "old": "one", "new": "two" }), "Applied 1"),
        (2, "patch", json!({ "path": "new/f.txt", "edits": diff }), "Applied 1"),
        (1, "read", json!({ "path": "new/f.txt" }), "three"),
        (1, "find", json!({ "pattern": "**/*.txt" }), "new/f.txt"),
        (1, "grep", json!({ "pattern": "thr", "glob": "*.txt" }), "new/f.txt:1:three"),
        (1, "grep", json!({ "pattern": "thr", "path": "new/f.txt" }), "new/f.txt:1:three"),
        (1, "shell", json!({ "command": "cat new/*" }), "three"),
        (1, "job_start", json!({ "command": "cat" }), "job 1"),
        (1, "job_output", json!({ "id": 1 }), "Still running"),
        (1, "job_input", json!({ "id": 1, "text": "typed", "close": true }), "Sent 5"),
        (1, "job_output", json!({ "id": 1, "wait": 60 }), "typed"),
        (1, "job_start", json!({ "command": "cat", "terminal": true }), "job 2"),
        (1, "job_screen", json!({ "id": 2 }), "Cursor at row 1"),
        (1, "job_kill", json!({ "id": 2 }), "is over"),
        // It is last, because it releases its command afterwards.
        (1, "bash", json!({ "command": "cat new/*" }), "three"),
    ];
    for carrier in COUNTED {
        let rig = Rig::new(carrier).await;
        let toolbox = Toolbox::open(rig.session.clone(), ".", Tool::ALL).await.unwrap();
        for (most, tool, arguments, expected) in &calls {
            let reply = rig.relay.within(*most, toolbox.call(tool, arguments.clone())).await;
            let text = reply.unwrap_or_else(|| panic!("{carrier:?}: {tool} {arguments}")).text;
            assert!(text.contains(expected), "{tool}: {text}");
        }
    }
}

#[tokio::test]
async fn the_relay_sees_a_round_trip_too_many() {
    let rig = Rig::new(Carrier::Pipe).await;
    let twice = async {
        rig.session.stat(".").await.unwrap();
        tokio::time::pause();
        rig.session.stat(".").await.unwrap();
    };
    assert_eq!(rig.relay.within(1, twice).await, None);
}

async fn over(line: &Line) -> (Session, impl Sized + use<>) {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::start(Config::full_control().working_directory(folder.path())).unwrap();
    let (near, far) = tokio::io::duplex(64 << 10);
    tokio::spawn(line.clone().join(far, engine.connect()));
    let device = Device::connect(Endpoint::pipe(near)).await.unwrap();
    (device.open_session().await.unwrap(), (engine, folder))
}

#[tokio::test(start_paused = true)]
async fn a_copy_fills_a_long_link() {
    let line = Line::new(12_500_000, Duration::from_millis(50));
    let ((session, _daemon), content) = (over(&line).await, noise(16 << 20));
    let began = Instant::now();
    session.write("f", &content).await.unwrap();
    let sent = Instant::now();
    assert!(session.read("f").await.unwrap() == content);
    for took in [sent - began, sent.elapsed()] {
        assert!(took.mul_f64(0.8) < line.time_for(content.len()), "{took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn on_a_slow_link_a_call_goes_ahead_of_a_copy() {
    let line = Line::new(20_000, Duration::from_millis(50));
    let ((session, _daemon), content) = (over(&line).await, noise(2 << 20));
    let copying = async {
        session.write("f", &content).await.unwrap();
        assert!(session.read("f").await.unwrap() == content);
    };
    let mut waits = Vec::new();
    let calling = async {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let began = Instant::now();
            session.stat(".").await.unwrap();
            waits.push(began.elapsed());
        }
    };
    tokio::select! { () = copying => {}, () = calling => {} }
    waits.sort();
    // The longest is behind the first chunks, which are sent before the link's rate is known.
    let (usual, longest) = (waits[waits.len() / 2], waits[waits.len() - 1]);
    assert!(usual < Duration::from_secs(2) && longest < Duration::from_secs(8), "{waits:?}");
}

#[tokio::test(start_paused = true)]
async fn a_long_message_on_a_slow_link_is_not_taken_for_silence() {
    let line = Line::new(20_000, Duration::from_millis(50));
    let (session, _daemon) = over(&line).await;
    let path = session.resolve("f").unwrap();
    let write = FileWriteText::new(path, WriteMode::Create, "x".repeat(4 << 20));
    assert_eq!(session.call(write).await.unwrap().bytes_written, 4 << 20);
}

/// By calls, each 64 KiB of input and each 750 KB of output would take a round trip.
#[tokio::test]
async fn much_input_and_output_go_as_transfers() {
    for carrier in COUNTED {
        let (rig, input) = (Rig::new(carrier).await, noise(4 << 20));
        let mut child = rig.session.shell("cat > f").pipe_stdin().spawn().await.unwrap();
        rig.relay.cut_at("process.write_stdin");
        child.stdin.as_mut().unwrap().write_all(&input).await.unwrap();
        assert!(child.wait_with_output().await.unwrap().status.success() && !rig.relay.has_cut());

        let child = rig.session.shell("cat f").spawn().await.unwrap();
        child.wait().await.unwrap();
        let (mut stdout, mut output) =
            (rig.session.child(child.handle()).await.unwrap().stdout(), Vec::new());
        rig.relay.cut_at("output.read\"");
        stdout.read_to_end(&mut output).await.unwrap();
        assert!(output == input && !rig.relay.has_cut(), "{carrier:?}");
    }
}
