//! Transfers that go on after a cut.

use eip_spec::frame::{Kind, Reset};

use super::prelude::*;
use crate::wire::Wire;
use crate::wire::http::Response;

cases! {
    "RES-1" only_a_transfer_that_began_so_can_be_resumed,
    "RES-2" a_download_repeats_what_has_no_credit,
    "RES-3" an_upload_passes_over_what_it_has,
    "RES-4" a_transfer_is_ended_by_a_call,
    "HTTP-8" a_piece_can_be_sent_twice,
    "HTTP-11" a_piece_can_be_sent_before_the_last_is_confirmed,
}

fn resuming(lab: &Lab, is_framed: bool) -> Check<Host> {
    let mut host = lab.session()?;
    skip_unless(matches!(host.wire, Wire::Http(_)) != is_framed, "HTTP has no frames")?;
    host.needs("x.transfer.end")?;
    host.put("f", "text")?;
    Ok(host)
}

fn only_a_transfer_that_began_so_can_be_resumed(lab: &Lab) -> Check {
    let mut host = resuming(lab, true)?;
    let writer = host.writer("g", "create")?;
    host.attach(&writer)?;
    (0..2).try_for_each(|_| {
        host.send_frame(&writer, 0, Kind::Resume)?;
        host.expect_frame(0, Kind::Reset(Reset::Protocol))
    })
}

fn a_download_repeats_what_has_no_credit(lab: &Lab) -> Check {
    let mut host = resuming(lab, true)?;
    let reader = host.reader("f", json!({}))?;
    for (has, ready) in [(0, 0), (0, 4), (4, 4)] {
        host.send_frame(&reader, has, Kind::Resume)?;
        host.expect_frame(ready, Kind::Resumed)?;
        if has == 0 {
            host.expect_frame(0, Kind::Chunk("text".into()))?;
        }
        host.expect_frame(4, Kind::End)?;
    }
    let whole = json!({ "completion": { "produced_bytes": 4 } });
    host.gives("file.close_reader", json!({ "reader": reader }), whole).map(drop)
}

fn an_upload_passes_over_what_it_has(lab: &Lab) -> Check {
    let mut host = resuming(lab, true)?;
    let writer = host.writer("g", "create")?;
    for taken in [0, 4] {
        host.send_frame(&writer, 0, Kind::Resume)?;
        host.expect_frame(taken, Kind::Resumed)?;
        host.send_frame(&writer, 0, Kind::Chunk("text".into()))?;
        if taken == 0 {
            host.expect_frame(4, Kind::Credit)?;
        }
        host.send_frame(&writer, 4, Kind::End)?;
        host.expect_frame(4, Kind::EndAck)?;
    }
    host.ok("file.commit_writer", commit(&writer, b"text")).map(drop)
}

fn a_transfer_is_ended_by_a_call(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = host.writer("g", "create")?;
    for handle in [&writer, &writer, &json!("absent")] {
        host.ok("x.transfer.end", json!({ "handle": handle }))?;
    }
    let ended = json!({ "status": "already_aborted" });
    host.gives("file.abort_writer", json!({ "writer": writer }), ended).map(drop)
}

fn piece(
    host: &mut Host,
    (handle, direction): (&Value, &str),
    more: &str,
    body: &str,
) -> Check<Response> {
    let headers = host.transfer_headers(handle, direction) + more;
    host.http("POST /eip/piece", &headers, body.as_bytes(), 200)
}

fn a_piece_can_be_sent_twice(lab: &Lab) -> Check {
    let mut host = resuming(lab, false)?;
    let (reader, writer) = (host.reader("f", json!({}))?, host.writer("g", "create")?);
    let (first, last) =
        ("EIP-Transfer-Offset: 0\r\n", "EIP-Transfer-Offset: 2\r\nEIP-Transfer-End: true\r\n");
    for (headers, body, next, end) in [(first, "te", "2", None), (last, "xt", "4", Some("true"))] {
        for _ in 0..2 {
            let answer = piece(&mut host, (&writer, "write"), headers, body)?;
            host.fit(
                &answer.headers,
                json!({ "eip-transfer-offset": next, "eip-transfer-end": end }),
            )?;
            let answer = piece(&mut host, (&reader, "read"), first, "")?;
            host.same_bytes(&answer.body, b"text")?;
        }
    }
    host.ok("file.commit_writer", commit(&writer, b"text")).map(drop)
}

fn a_piece_can_be_sent_before_the_last_is_confirmed(lab: &Lab) -> Check {
    let mut host = resuming(lab, false)?;
    let (reader, writer) = (host.reader("f", json!({}))?, host.writer("g", "create")?);
    let at = |offset| format!("EIP-Transfer-Confirmed: 0\r\nEIP-Transfer-Offset: {offset}\r\n");
    for (offset, expected) in [(0, "text"), (4, ""), (0, "text")] {
        let answer = piece(&mut host, (&reader, "read"), &at(offset), "")?;
        host.same_bytes(&answer.body, expected.as_bytes())?;
    }
    let last = host.transfer_headers(&writer, "write") + &at(2) + "EIP-Transfer-End: true\r\n";
    let overtaking = host.begin_http("POST /eip/piece", &last, 2, b"xt")?;
    piece(&mut host, (&writer, "write"), &at(0), "te")?;
    let answer = host.response(overtaking, 200)?;
    host.fit(&answer.headers, json!({ "eip-transfer-offset": "4", "eip-transfer-end": "true" }))?;
    host.ok("file.commit_writer", commit(&writer, b"text")).map(drop)
}
