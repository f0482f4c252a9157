//! A relay that stands in for a daemon, and plants one fault. The conformance tool must catch each.

use std::io::{Read, Write};
use std::process::{Command, ExitCode, Stdio};

use bytes::BytesMut;
use eip_spec::frame::{Frame, Kind, Message, Reset};
use eip_spec::stdio;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::Suite;
use crate::conformance::{tool, with_outcome};
use crate::rig::envd;

pub(crate) const VARIABLE: &str = "PLANTED_FAULT";

enum Fault {
    /// Changes requests. Its second argument is its memory.
    Request(fn(&mut Value, &mut Value)),
    /// Puts a value in every reply that has something at this pointer.
    Reply(&'static str, fn(&Value) -> Value),
    /// Gives the frames to pass on for one of the daemon's.
    Frames(fn(Frame) -> Vec<Frame>),
}

/// Each with the rule that it breaks.
const FAULTS: &[(&str, &str, Fault)] = &[
    (
        "a_wrong_content_digest",
        "XFER-2",
        Fault::Reply("/result/completion/digest/value", |_| "0".repeat(64).into()),
    ),
    (
        "a_wrong_request_digest",
        "LED-3",
        Fault::Reply("/result/receipt/request_digest", |_| "0".repeat(64).into()),
    ),
    (
        "a_replay_that_runs_again",
        "LED-2",
        Fault::Request(|request, _| {
            if request["params"]["context"]["operation_id"] == "once" {
                request["params"]["context"]["operation_id"] =
                    format!("again-{}", request["id"]).into();
            }
        }),
    ),
    (
        "a_handle_that_leaks_to_a_sibling",
        "SES-4",
        Fault::Request(|request, owner| match request["method"].as_str() {
            Some("process.start") => *owner = request["eip_session"].clone(),
            Some("process.inspect") => request["eip_session"] = owner.clone(),
            _ => {}
        }),
    ),
    (
        "a_false_cleanup_complete",
        "END-2",
        Fault::Reply("/result/process/status/cleanup", |_| "complete".into()),
    ),
    ("a_lost_exit_code", "END-1", Fault::Reply("/result/status/exit_code", |_| 0.into())),
    (
        "a_close_that_closes_nothing",
        "SES-2",
        Fault::Request(|request, _| {
            if request["method"] == "session.close" {
                request["method"] = "session.keepalive".into();
            }
        }),
    ),
    (
        "a_create_that_overwrites",
        "WRT-1",
        Fault::Request(|request, _| {
            if request["params"]["mode"] == "create" {
                request["params"]["mode"] = "upsert".into();
            }
        }),
    ),
    (
        "a_remove_without_a_budget",
        "TREE-3",
        Fault::Request(|request, _| {
            if request["method"] == "file.remove" {
                request["params"]["max_entries"] = 1000.into();
            }
        }),
    ),
    (
        "a_repaired_path",
        "VAL-2",
        Fault::Request(|request, _| {
            if let Some(Value::String(path)) = request.pointer_mut("/params/path/path") {
                *path = path.replace("//", "/");
            }
        }),
    ),
    (
        "an_ignored_unknown_key",
        "MSG-6",
        Fault::Request(|request, _| {
            request["params"].as_object_mut().and_then(|params| params.remove("other"));
        }),
    ),
    (
        "an_extra_field",
        "MSG-8",
        Fault::Reply("/result/info", |info| {
            let mut info = info.clone();
            info["inode"] = 7.into();
            info
        }),
    ),
    ("a_wrong_error_code", "ERR-1", Fault::Reply("/error/code", |_| json!(-32603))),
    (
        "a_failure_without_its_receipt",
        "ERR-3",
        Fault::Reply("/error/data/receipt", |_| Value::Null),
    ),
    (
        "a_listing_out_of_order",
        "LIST-1",
        Fault::Reply("/result/entries", |entries| {
            entries.as_array().into_iter().flatten().rev().cloned().collect()
        }),
    ),
    ("a_page_that_hides_the_rest", "READ-1", Fault::Reply("/result/has_more", |_| false.into())),
    (
        "dropped_credit",
        "FRM-3",
        Fault::Frames(|frame| if frame.kind == Kind::Credit { vec![] } else { vec![frame] }),
    ),
    (
        "a_repeated_reset",
        "FRM-6",
        Fault::Frames(|frame| {
            if frame.kind == Kind::Reset(Reset::Cancelled) { vec![frame; 2] } else { vec![frame] }
        }),
    ),
    (
        "a_flipped_bit",
        "FRM-2",
        Fault::Frames(|mut frame| {
            if let Kind::Chunk(bytes) = &mut frame.kind {
                *bytes = [&[bytes[0] ^ 1], &bytes[1..]].concat().into();
            }
            vec![frame]
        }),
    ),
];

pub(crate) fn add(suite: &mut Suite) {
    for &(name, rule, _) in FAULTS {
        suite.add(format_args!("planted::{name}_is_caught"), true, async move || {
            is_caught(name, rule).await
        });
    }
}

async fn is_caught(name: &str, rule: &str) {
    // The relay itself must not be what fails. Only a missing frame is found by waiting.
    for (fault, code, timeout) in
        [("none", 0, "60"), (name, 1, if name == "dropped_credit" { "10" } else { "60" })]
    {
        let mut tool = tool();
        tool.arg("--daemon").arg(std::env::current_exe().unwrap()).args([
            "--carrier",
            "stdio",
            "--timeout",
            timeout,
            rule,
        ]);
        let output = tool.env(VARIABLE, fault).output().await.unwrap();
        assert_eq!(
            output.status.code(),
            Some(code),
            "{fault}: {:#?}",
            with_outcome(&output, "failed")
        );
        assert!(
            with_outcome(&output, "failed")
                .iter()
                .all(|case| case["failure"]["expected"] != case["failure"]["came"])
        );
    }
}

pub(crate) fn act_as_daemon(name: &str) -> ExitCode {
    let fault = FAULTS.iter().find(|(known, ..)| *known == name).map(|(.., fault)| fault);
    let mut daemon = Command::new(envd())
        .args(std::env::args_os().skip(1))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (stdin, stdout, memory) =
        (daemon.stdin.take().unwrap(), daemon.stdout.take().unwrap(), Mutex::new(Value::Null));
    std::thread::spawn(move || {
        pass(std::io::stdin(), stdin, |message| match fault {
            Some(Fault::Request(change)) => {
                vec![edited(message, |request| change(request, &mut memory.lock()))]
            }
            _ => vec![message],
        });
    });
    pass(stdout, std::io::stdout(), |message| match (fault, message) {
        (Some(Fault::Frames(change)), Message::Data(frame)) => {
            change(frame).into_iter().map(Message::Data).collect()
        }
        (Some(Fault::Reply(pointer, change)), message) => vec![edited(message, |reply| {
            _ = reply.pointer_mut(pointer).map(|found| *found = change(found))
        })],
        (_, message) => vec![message],
    });
    ExitCode::from(u8::from(!daemon.wait().unwrap().success()))
}

fn edited(message: Message, edit: impl FnOnce(&mut Value)) -> Message {
    let Message::Control(text) = &message else { return message };
    let mut value = serde_json::from_str(text).unwrap();
    edit(&mut value);
    Message::Control(value.to_string())
}

fn pass(mut from: impl Read, mut to: impl Write, change: impl Fn(Message) -> Vec<Message>) {
    let (mut decoder, mut input, mut piece) =
        (stdio::Decoder::new(64 << 20, 64 << 20), BytesMut::new(), vec![0; 1 << 16]);
    while let Ok(len @ 1..) = from.read(&mut piece) {
        input.extend_from_slice(&piece[..len]);
        for message in std::iter::from_fn(|| decoder.decode(&mut input).unwrap()).flat_map(&change)
        {
            let mut head = Vec::new();
            let rest = stdio::encode(&message, &mut head);
            _ = to.write_all(&head).and(to.write_all(rest)).and(to.flush());
        }
    }
}
