//! Data frames.

use eip_spec::frame::{Address, Kind, Reset};

use super::prelude::*;
use crate::wire::Wire;

cases! {
    "FRM-1" no_frame_is_over_the_limit,
    "FRM-1" a_malformed_frame_ends_the_connection,
    "FRM-2" offsets_count_the_transfer_and_not_the_file,
    "FRM-3" a_download_waits_for_credit_and_delays_nothing_else,
    "FRM-3" end_waits_for_all_credit,
    "FRM-3" an_upload_is_given_credit,
    "FRM-4" a_frame_out_of_turn_ends_its_transfer_and_nothing_else,
    "FRM-5" an_unknown_handle_or_session_is_reset,
    "FRM-6" a_reset_is_answered_once,
    "FRM-6" no_frame_follows_a_reset_by_the_daemon,
    "FRM-7" a_transfer_that_expires_says_so,
    "FRM-7" a_reset_is_answered_after_a_failed_commit,
}

const SMALL_FRAME: usize = 1024;

fn with_small_frames(lab: &Lab) -> Check<Host> {
    let mut host = lab.limited(json!({ "max_transfer_frame_bytes": SMALL_FRAME }))?;
    host.put("f", &"0123456789\n".repeat(3000)).map(|()| host)
}

fn attached_writer(host: &mut Host) -> Check<Value> {
    let writer = host.writer("upload", "upsert")?;
    host.attach(&writer).map(|()| writer)
}

fn no_frame_is_over_the_limit(lab: &Lab) -> Check {
    let mut host = with_small_frames(lab)?;
    let reader = host.reader("f", json!({}))?;
    host.largest_message = 0;
    host.download(&reader)?;
    host.that(
        host.largest_message <= SMALL_FRAME,
        "frames of at most 1024 bytes",
        host.largest_message,
    )
}

fn a_malformed_frame_ends_the_connection(lab: &Lab) -> Check {
    // The byte to change, and what to make it: the version, the kind, and a status on ATTACH.
    for (at, byte) in [(4, 2), (5, 9), (7, 1)] {
        let mut host = lab.connect()?;
        host.initialize()?;
        let mut frame = Address::new("s", "h")
            .map(|address| address.frame(0, Kind::Attach).encode().to_vec())
            .unwrap_or_default();
        frame[at] = byte;
        host.last_sent = frame.escape_ascii().to_string();
        match &mut host.wire {
            Wire::WebSocket(socket) => socket.send(tungstenite::Message::binary(frame)),
            Wire::Stdio(pipes) => pipes.write([&b"Content-Length: 26\r\nContent-Type: application/vnd.a13n.eip-data\r\n\r\n"[..], &frame].concat()),
            Wire::Http(_) => {}
        }
        host.expect_end_of_connection()?;
    }
    Ok(())
}

fn offsets_count_the_transfer_and_not_the_file(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let content = noise(100_000);
    host.put_bytes("f", &content)?;
    let reader = host.reader("f", json!({ "byte_range": { "offset": 1000 } }))?;
    let came = host.download(&reader)?;
    host.same_bytes(&came, &content[1000..])
}

fn a_download_waits_for_credit_and_delays_nothing_else(lab: &Lab) -> Check {
    let mut host = with_small_frames(lab)?;
    let (reader, mut all) = (host.reader("f", json!({}))?, Vec::new());
    host.attach(&reader)?;
    host.wait_for("a chunk", |host| host.frames.front().map(drop))?;
    (0..50).try_for_each(|_| host.ok("file.stat", host.at("f", json!({}))).map(drop))?;
    host.that(host.frames.len() <= 8, "at most eight chunks without credit", host.frames.len())?;
    all.extend(host.frames.drain(..).flat_map(|frame| frame.payload().to_vec()));
    host.send_frame(&reader, all.len() as u64, Kind::Credit)?;
    let all = host.rest_of_download(&reader, all)?;
    host.same_bytes(&all, "0123456789\n".repeat(3000).as_bytes())
}

fn end_waits_for_all_credit(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "x")?;
    let reader = host.reader("f", json!({}))?;
    host.attach(&reader)?;
    host.expect_frame(0, Kind::Chunk("x".into()))?;
    host.expect_no_frame()?;
    host.send_frame(&reader, 1, Kind::Credit)?;
    host.expect_frame(1, Kind::End)
}

fn an_upload_is_given_credit(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = attached_writer(&mut host)?;
    (0..8).try_for_each(|offset| host.send_frame(&writer, offset, Kind::Chunk("x".into())))?;
    loop {
        match host.frame()? {
            (8, Kind::Credit) => return Ok(()),
            (1..8, Kind::Credit) => {}
            came => return Err(host.fault("credit up to 8", format_args!("{came:?}"))),
        }
    }
}

fn a_frame_out_of_turn_ends_its_transfer_and_nothing_else(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let bystander = host.writer("other", "create")?;
    for (offset, kind) in [
        (1, Kind::Chunk("gap".into())),
        (1, Kind::End),
        (0, Kind::Attach),
        (0, Kind::Credit),
        (0, Kind::EndAck),
    ] {
        let writer = attached_writer(&mut host)?;
        host.send_frame(&writer, offset, kind)?;
        host.expect_frame(0, Kind::Reset(Reset::Protocol))?;
    }
    host.upload(&bystander, b"fine")
}

fn an_unknown_handle_or_session_is_reset(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.send_frame(&json!("absent"), 0, Kind::Attach)?;
    host.expect_frame(0, Kind::Reset(Reset::Denied))?;
    host.session = "absent".into();
    host.send_frame(&json!("absent"), 0, Kind::Attach)?;
    host.expect_frame(0, Kind::Reset(Reset::Protocol))
}

fn a_reset_is_answered_once(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = attached_writer(&mut host)?;
    host.send_frame(&writer, 0, Kind::Reset(Reset::Cancelled))?;
    host.expect_frame(0, Kind::Reset(Reset::Cancelled))?;
    host.send_frame(&writer, 0, Kind::Reset(Reset::Cancelled))?;
    host.expect_no_frame()
}

fn no_frame_follows_a_reset_by_the_daemon(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = attached_writer(&mut host)?;
    host.send_frame(&writer, 1, Kind::Chunk("gap".into()))?;
    host.expect_frame(0, Kind::Reset(Reset::Protocol))?;
    host.send_frame(&writer, 4, Kind::Chunk("late".into()))?;
    host.expect_no_frame()
}

fn a_transfer_that_expires_says_so(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = host.ok(
        "file.open_writer",
        host.at("f", json!({ "mode": "create", "transfer_timeout_ms": 200 })),
    )?["writer"]
        .take();
    host.send_frame(&writer, 0, Kind::Attach)?;
    // On a slow machine it may have expired before the attach.
    host.wait_for("a frame", |host| host.frames.front().map(drop))?;
    host.frames.retain(|frame| frame.kind != Kind::Attached);
    host.expect_frame(0, Kind::Reset(Reset::Expired))
}

fn a_reset_is_answered_after_a_failed_commit(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = host.writer("f", "create")?;
    host.upload(&writer, b"sent")?;
    host.fails("file.commit_writer", commit(&writer, b"lost"), "integrity_mismatch")?;
    host.send_frame(&writer, 0, Kind::Reset(Reset::Cancelled))?;
    host.expect_frame(0, Kind::Reset(Reset::Cancelled))
}
