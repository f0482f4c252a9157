//! Data frames.

use eip_spec::frame::{Kind, Reset};
use eip_spec::types::ContentDigest;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::rig::*;

pub(crate) fn digest(bytes: &[u8]) -> Value {
    json!(ContentDigest::sha256(Sha256::digest(bytes)))
}

pub(crate) fn commit(writer: &Value, bytes: &[u8]) -> Value {
    json!({ "writer": writer, "transferred_bytes": bytes.len(), "transfer_digest": digest(bytes) })
}

pub(crate) fn open<W: Wire>(host: &mut Host<W>, noun: &str, params: Value) -> Value {
    let handle = host.ok(&format!("file.open_{noun}"), params)[noun].take();
    host.send_frame(&handle, 0, Kind::Attach);
    assert_eq!(host.frame(), (0, Kind::Attached));
    handle
}

fn writer(host: &mut Host, name: &str, mode: &str) -> Value {
    open(host, "writer", json!({ "path": host.path(name), "mode": mode }))
}

fn upload(host: &mut Host, writer: &Value, bytes: &'static [u8]) {
    let len = bytes.len() as u64;
    host.send_frame(writer, 0, Kind::Chunk(bytes.into()));
    assert_eq!(host.frame(), (len, Kind::Credit));
    host.send_frame(writer, len, Kind::End);
    assert_eq!(host.frame(), (len, Kind::EndAck));
}

/// Frames and replies share one queue, so a round trip shows every frame sent before it.
fn assert_no_frame(host: &mut Host) {
    host.ok("file.stat", json!({ "path": host.path("") }));
    assert_eq!(host.frames.pop_front(), None);
}

#[test]
fn a_download_keeps_to_its_window_and_its_range() {
    let mut host = session_with(json!({ "max_transfer_frame_bytes": 200 }));
    let content: Vec<u8> = (0..=255).cycle().take(3000).collect();
    host.put("f", &content);
    let params =
        json!({ "path": host.path("f"), "byte_range": { "offset": 100, "length": u64::MAX } });
    let reader = open(&mut host, "reader", params);
    std::fs::remove_file(host.local("f")).unwrap();

    let (mut received, mut chunks) = (Vec::new(), 0);
    while let (offset, Kind::Chunk(chunk)) = host.frame() {
        assert_eq!(offset, received.len() as u64);
        received.extend(chunk);
        chunks += 1;
        if chunks == 8 {
            assert_no_frame(&mut host);
            host.fails("file.close_reader", json!({ "reader": reader }), "invalid_handle");
        }
        if chunks >= 8 {
            host.send_frame(&reader, received.len() as u64, Kind::Credit);
        }
    }
    assert_eq!(received, content[100..]);
    let completion = host.ok("file.close_reader", json!({ "reader": reader }))["completion"].take();
    assert_eq!(completion, json!({ "produced_bytes": 2900, "digest": digest(&received) }));
}

#[test]
fn only_the_commit_touches_the_destination() {
    let mut host = session();
    host.put("f", "old ");
    let handle = writer(&mut host, "f", "append");
    host.fails("file.commit_writer", commit(&handle, b""), "invalid_handle");
    upload(&mut host, &handle, b"new");
    assert_eq!(host.get("f"), "old ");
    host.ok("file.commit_writer", commit(&handle, b"new"));
    assert_eq!((host.get("f"), host.names().len()), ("old new".into(), 1));
    assert_eq!(
        host.ok("file.abort_writer", json!({ "writer": handle }))["status"],
        "already_committed"
    );
}

#[test]
fn a_failed_commit_leaves_nothing_and_its_reset_is_answered_once() {
    let mut host = session_with(json!({ "max_concurrent_file_transfers": 1 }));
    let handle = writer(&mut host, "f", "create");
    host.fails("file.open_writer", json!({ "path": host.path("g"), "mode": "create" }), "busy");
    upload(&mut host, &handle, b"sent");
    host.fails("file.commit_writer", commit(&handle, b"lost"), "integrity_mismatch");
    for _ in 0..2 {
        host.send_frame(&handle, 0, Kind::Reset(Reset::Cancelled));
    }
    assert_eq!(host.frame().1, Kind::Reset(Reset::Cancelled));
    assert_no_frame(&mut host);
    assert_eq!(
        host.ok("file.abort_writer", json!({ "writer": handle }))["status"],
        "already_aborted"
    );
    assert!(host.names().is_empty());

    let handle = writer(&mut host, "f", "create");
    upload(&mut host, &handle, b"late");
    host.put("f", "first");
    assert_eq!(
        host.fails("file.commit_writer", commit(&handle, b"late"), "conflict")["retry_hint"],
        "after_refresh"
    );
    assert_eq!(host.get("f"), "first");
}

#[test]
fn a_frame_out_of_turn_ends_its_transfer_and_nothing_else() {
    let mut host = session_with(json!({ "max_file_bytes": 4 }));
    for (offset, kind, reset) in [
        (1, Kind::Chunk("gap".into()), Reset::Protocol),
        (1, Kind::End, Reset::Protocol),
        (0, Kind::Attach, Reset::Protocol),
        (0, Kind::Credit, Reset::Protocol),
        (0, Kind::Chunk("too long".into()), Reset::Limit),
    ] {
        let handle = writer(&mut host, "f", "upsert");
        host.send_frame(&handle, offset, kind);
        assert_eq!(host.frame().1, Kind::Reset(reset));
        host.send_frame(&handle, 0, Kind::Chunk("late".into()));
        assert_no_frame(&mut host);
    }
    let handle = writer(&mut host, "f", "upsert");
    let owner = host.open_session();
    host.send_frame(&handle, 0, Kind::End);
    assert_eq!(host.frame().1, Kind::Reset(Reset::Denied));
    host.session = owner;
    upload(&mut host, &handle, b"fine");
}

#[test]
fn a_transfer_that_expires_says_so() {
    let mut host = session();
    let params = json!({ "path": host.path("f"), "mode": "create", "transfer_timeout_ms": 50 });
    let handle = host.ok("file.open_writer", params)["writer"].take();
    host.send_frame(&handle, 0, Kind::Attach);
    // On a slow machine it may have expired before the attach.
    let last = std::iter::repeat_with(|| host.frame().1).find(|kind| *kind != Kind::Attached);
    assert_eq!(last, Some(Kind::Reset(Reset::Expired)));
}
