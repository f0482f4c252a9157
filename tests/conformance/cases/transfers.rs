//! Transfers and ports.

use std::net::TcpListener;

use super::prelude::*;

cases! {
    "XFER-1" a_reader_holds_the_file_that_it_opened,
    "XFER-2" closing_a_reader_gives_the_count_and_the_digest,
    "XFER-3" only_the_commit_touches_the_destination,
    "XFER-4" a_failed_commit_leaves_nothing,
    "XFER-5" an_abort_says_how_far_the_upload_was,
    "XFER-6" transfers_are_bounded,
    "XFER-7" a_reader_can_be_closed_again_after_a_lost_reply,
    "PORT-1" inspect_says_whether_a_port_listens,
    "PORT-2" a_wait_ends_when_the_port_changes,
    "PORT-3" looking_makes_no_connection,
    "PORT-3" a_listener_on_ipv6_counts,
}

fn a_reader_holds_the_file_that_it_opened(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "0123456789")?;
    let ranges = [
        (json!({}), "0123456789"),
        (json!({ "offset": 2, "length": 3 }), "234"),
        (json!({ "offset": 8, "length": 99 }), "89"),
        (json!({ "offset": 99 }), ""),
    ];
    let readers = ranges
        .iter()
        .map(|(range, _)| host.reader("f", json!({ "byte_range": range })))
        .collect::<Check<Vec<_>>>()?;
    host.put("f", "replaced")?;
    for (reader, (_, expected)) in readers.iter().zip(ranges) {
        let came = host.download(reader)?;
        host.same_bytes(&came, expected.as_bytes())?;
    }
    Ok(())
}

fn closing_a_reader_gives_the_count_and_the_digest(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let content = noise(700_001);
    host.put_bytes("f", &content)?;
    let reader = host.reader("f", json!({}))?;
    host.fails("file.close_reader", json!({ "reader": reader }), "invalid_handle")?;
    let came = host.download(&reader)?;
    host.same_bytes(&came, &content)?;
    host.gives(
        "file.close_reader",
        json!({ "reader": reader }),
        json!({ "completion": { "produced_bytes": content.len(), "digest": digest(&content) } }),
    )
    .map(drop)
}

fn a_reader_can_be_closed_again_after_a_lost_reply(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.describe")?;
    host.put("f", "text")?;
    let reader = host.reader("f", json!({}))?;
    host.download(&reader)?;
    let close = json!({ "reader": reader });
    let first = host.ok("file.close_reader", named("close", close.clone()))?;
    host.gives("file.close_reader", named("close", close.clone()), first)?;
    host.fails("file.close_reader", close, "invalid_handle").map(drop)
}

fn only_the_commit_touches_the_destination(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "old ")?;
    host.fails("file.open_writer", host.at("f", json!({ "mode": "create" })), "conflict")?;
    let writer = host.writer("f", "append")?;
    host.fails("file.commit_writer", commit(&writer, b""), "invalid_handle")?;
    host.upload(&writer, b"new")?;
    host.holds("f", "old ")?;
    host.ok("file.commit_writer", commit(&writer, b"new"))?;
    host.holds("f", "old new")?;
    host.has_entries("f")
}

fn a_failed_commit_leaves_nothing(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for claimed in [&b"lost"[..], b"longer"] {
        let writer = host.writer("f", "create")?;
        host.upload(&writer, b"sent")?;
        host.fails("file.commit_writer", commit(&writer, claimed), "integrity_mismatch")?;
        host.fails("file.commit_writer", commit(&writer, b"sent"), "invalid_handle")?;
    }
    let writer = host.writer("f", "create")?;
    host.upload(&writer, b"late")?;
    host.put("f", "first")?;
    host.refuses(
        "file.commit_writer",
        commit(&writer, b"late"),
        json!({ "error_type": "conflict", "retry_hint": "after_refresh" }),
    )?;
    host.holds("f", "first")?;
    host.has_entries("f")
}

fn an_abort_says_how_far_the_upload_was(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let (aborted, committed) = (host.writer("f", "create")?, host.writer("g", "create")?);
    host.upload(&committed, b"")?;
    host.ok("file.commit_writer", commit(&committed, b""))?;
    for (writer, status) in
        [(&aborted, "aborted"), (&aborted, "already_aborted"), (&committed, "already_committed")]
    {
        host.gives("file.abort_writer", json!({ "writer": writer }), json!({ "status": status }))?;
    }
    host.has_entries("g")
}

fn transfers_are_bounded(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    skip_unless(
        host.limit("max_concurrent_file_transfers") <= 256,
        "the limit is too high to reach",
    )?;
    host.put("f", "")?;
    let writer = host.writer("g", "create")?;
    (1..host.limit("max_concurrent_file_transfers"))
        .try_for_each(|_| host.reader("f", json!({})).map(drop))?;
    host.fails("file.open_reader", host.at("f", json!({})), "busy")?;
    host.ok("file.abort_writer", json!({ "writer": writer }))?;
    host.reader("f", json!({})).map(drop)
}

/// Only a launched daemon is known to share this machine's ports.
fn listening(lab: &Lab, address: &str) -> Check<(Host, TcpListener, Value)> {
    let host = lab.session_with(json!({}))?;
    let listener = TcpListener::bind((address, 0))
        .map_err(|_| crate::verdict::Stop::Skip(format!("this machine has no {address}")))?;
    let target = json!({ "target": { "protocol": "tcp", "address": "loopback", "port": listener.local_addr()?.port() } });
    Ok((host, listener, target))
}

fn status(status: &str) -> Value {
    json!({ "observation": { "status": status } })
}

fn inspect_says_whether_a_port_listens(lab: &Lab) -> Check {
    let (mut host, _listener, target) = listening(lab, "127.0.0.1")?;
    host.gives("port.inspect", target.clone(), status("listening"))?;
    host.gives(
        "port.inspect",
        with(target, json!({ "target": { "port": 1 } })),
        status("not_listening"),
    )
    .map(drop)
}

fn a_wait_ends_when_the_port_changes(lab: &Lab) -> Check {
    let (mut host, listener, target) = listening(lab, "127.0.0.1")?;
    let wait = with(target, json!({ "desired_status": "not_listening" }));
    host.fails("port.wait", wait.clone(), "invalid_params")?;
    host.fails("port.wait", within(50, wait.clone()), "timeout")?;
    let waiting = host.send("port.wait", within(600_000, wait))?;
    drop(listener);
    host.answers(&waiting, json!({ "result": status("not_listening") })).map(drop)
}

fn looking_makes_no_connection(lab: &Lab) -> Check {
    let (mut host, listener, target) = listening(lab, "127.0.0.1")?;
    host.ok("port.inspect", target)?;
    listener.set_nonblocking(true)?;
    host.that(listener.accept().is_err(), "no connection", "a connection")
}

fn a_listener_on_ipv6_counts(lab: &Lab) -> Check {
    let (mut host, _listener, target) = listening(lab, "::1")?;
    host.gives("port.inspect", target, status("listening")).map(drop)
}
