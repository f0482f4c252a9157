//! Stdio, HTTP and reverse WebSocket.

use std::io::Read;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::prelude::*;
use crate::verdict::Stop;
use crate::wire::Wire;
use crate::wire::http::{CONTROL, JSON};
use crate::wire::websocket::{SELECTED, WebSocket};

cases! {
    "CAR-1" the_first_request_must_be_a_successful_initialize,
    "CAR-1" a_silent_host_is_dropped,
    "STD-1" a_head_may_vary_and_come_in_pieces,
    "STD-2" a_framing_fault_is_fatal,
    "STD-3" the_end_of_stdin_or_a_signal_is_a_clean_exit,
    "HTTP-1" every_request_needs_the_token,
    "HTTP-2" initialize_is_optional_and_may_be_repeated,
    "HTTP-3" responses_are_plain_and_never_stored,
    "HTTP-4" a_refusal_has_a_status_and_no_body,
    "HTTP-4" a_request_over_the_limit_is_413,
    "HTTP-5" a_transfer_that_cannot_attach_is_409,
    "HTTP-6" an_upload_that_is_cut_short_cannot_be_committed,
    "HTTP-7" a_session_closes_when_its_presence_is_cut,
    "HTTP-9" the_health_check_needs_no_token,
    "HTTP-10" what_a_proxy_adds_is_ignored,
    "WS-6" a_refusal_after_a_good_connection_is_outlasted,
    "WS-1" the_daemon_asks_for_the_subprotocol,
    "WS-1" the_token_is_read_anew_for_each_attempt,
    "WS-2" the_daemon_dials_again_after_a_passing_refusal,
    "WS-2" the_daemon_dials_again_after_a_lost_connection,
    "WS-3" a_lasting_refusal_ends_the_daemon,
    "WS-4" a_ping_is_answered,
    "WS-4" a_host_that_answers_no_ping_is_dropped,
    "WS-5" a_bad_frame_ends_only_the_connection,
}

fn the_first_request_must_be_a_successful_initialize(lab: &Lab) -> Check {
    let foreign = with(hello(), json!({ "supported_protocol_versions": ["99.0"] }));
    for (method, params, kind) in [
        ("device.describe", json!({}), "not_initialized"),
        ("initialize", foreign, "protocol_incompatible"),
    ] {
        let mut host = lab.connect()?;
        let sent = host.send_anyway(method, params);
        host.answers(&sent, error(kind))?;
        host.expect_end_of_connection()?;
    }
    lab.session()?.fails("initialize", hello(), "already_initialized").map(drop)
}

fn a_silent_host_is_dropped(lab: &Lab) -> Check {
    lab.slow()?;
    let mut host = lab.connect()?;
    host.patience += Duration::from_secs(30);
    host.expect_end_of_connection()
}

fn write(host: &mut Host, bytes: &[u8]) {
    host.last_sent = crate::verdict::shortened(bytes.escape_ascii());
    if let Wire::Stdio(pipes) = &host.wire {
        pipes.write(bytes);
    }
}

fn close_stdin(host: &mut Host) {
    if let Wire::Stdio(pipes) = &mut host.wire {
        pipes.close();
    }
}

const DESCRIBE: &str = r#"{"jsonrpc":"2.0","id":"raw","method":"device.describe","params":{}}"#;

fn a_head_may_vary_and_come_in_pieces(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for more in ["", "content-TYPE: Application/JSON; charset=UTF-8\r\n", "X-Other: ignored\r\n"] {
        let message = format!("content-length: {}\r\n{more}\r\n{DESCRIBE}", DESCRIBE.len());
        message.as_bytes().chunks(3).for_each(|piece| write(&mut host, piece));
        host.last_sent = message;
        let reply = host.any_reply()?;
        host.fit(&reply, json!({ "id": "raw", "error": null }))?;
    }
    Ok(())
}

fn a_framing_fault_is_fatal(lab: &Lab) -> Check {
    let with_header =
        |header: &str| format!("Content-Length: 2\r\n{header}\r\n\r\n{{}}").into_bytes();
    for bytes in [
        b"X-Other: 1\r\n\r\n".into(),
        b"Content-Length: +2\r\n\r\n{}".into(),
        b"Content-Length: 02\r\n\r\n{}".into(),
        b"Content-Length: 99999999999\r\n\r\n".into(),
        b"Content-Length: 1\r\n\r\n\xff".into(),
        with_header("Content-Length: 2"),
        with_header("Content-Type: text/plain"),
        with_header("Content-Type: application/vnd.a13n.eip-data"),
        with_header("Authorization: x"),
        with_header("EIP-Session: x"),
        with_header(&format!("X-Long: {}", "x".repeat(5000))),
    ] {
        let mut host = lab.session()?;
        write(&mut host, &bytes);
        host.expect_exit(1)?;
    }
    let mut host = lab.session()?;
    write(&mut host, b"Content-Length: 9\r\n\r\n{");
    close_stdin(&mut host);
    host.expect_exit(1)
}

fn the_end_of_stdin_or_a_signal_is_a_clean_exit(lab: &Lab) -> Check {
    for signal in [None, Some(Signal::SIGTERM), Some(Signal::SIGINT)] {
        let mut host = lab.session()?;
        let process = host
            .offers("process.start")?
            .then(|| host.start("echo $$; exec sleep 600"))
            .transpose()?;
        let pid = process.map(|process| host.first_output(&process)).transpose()?;
        host.last_sent = signal.map_or("the end of stdin", Signal::as_str).into();
        match signal.zip(host.daemon.as_mut()) {
            Some((signal, daemon)) => daemon.signal(signal),
            None => close_stdin(&mut host),
        }
        host.expect_exit(0)?;
        pid.map_or(Ok(()), |pid| lab.session()?.is_alive(&pid, false))?;
    }
    Ok(())
}

fn every_request_needs_the_token(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (line, credential) in [
        (CONTROL, ""),
        (CONTROL, "Authorization: Bearer wrong\r\n"),
        ("POST /eip/transfer", ""),
        ("POST /elsewhere", ""),
    ] {
        host.http(line, &format!("{credential}{JSON}"), b"", 401)?;
    }
    Ok(())
}

fn initialize_is_optional_and_may_be_repeated(lab: &Lab) -> Check {
    let mut host = lab.connect()?;
    let sent = host.send_anyway("device.describe", json!({}));
    host.answers(&sent, json!({ "error": null }))?;
    host.initialize().and_then(|()| host.initialize())
}

fn responses_are_plain_and_never_stored(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let plain = |more| with(json!({ "cache-control": "no-store", "content-encoding": null }), more);
    for (credential, status) in [(AUTHORIZED, 200), ("", 401)] {
        let body = if status == 200 { DESCRIBE } else { "" };
        let response = host.http(
            CONTROL,
            &format!("{credential}{JSON}Accept-Encoding: gzip\r\n"),
            body.as_bytes(),
            status,
        )?;
        host.fit(&response.headers, plain(json!({})))?;
    }
    if !host.offers("file.open_reader")? {
        return Ok(());
    }
    host.put("f", "text")?;
    let (reader, writer) = (host.reader("f", json!({}))?, host.writer("g", "create")?);
    for (handle, direction, body, status) in
        [(&reader, "read", "", 200), (&writer, "write", "text", 204)]
    {
        let response = host.transfer("POST", handle, direction, body.as_bytes(), status)?;
        host.fit(&response.headers, plain(json!({ "content-type": "application/octet-stream" })))?;
    }
    Ok(())
}

fn a_refusal_has_a_status_and_no_body(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let json = format!("{AUTHORIZED}{JSON}");
    let mut refusals = vec![
        ("GET /eip/control", json.clone(), &b""[..], 405),
        ("POST /eip/control?a", json.clone(), b"", 400),
        (CONTROL, format!("{json}Content-Encoding: gzip\r\n"), b"", 400),
        (CONTROL, format!("{json}EIP-Session: s\r\n"), b"", 400),
        (CONTROL, json.clone(), b"\xff", 400),
        ("POST /elsewhere", json.clone(), b"", 404),
        (CONTROL, format!("{AUTHORIZED}Content-Type: text/plain\r\n"), b"", 415),
    ];
    if host.offers("file.open_reader")? {
        host.put("f", "")?;
        let reader = host.reader("f", json!({}))?;
        refusals.push(("POST /eip/transfer", host.transfer_headers(&reader, "sideways"), b"", 400));
        refusals.push(("POST /eip/transfer", host.transfer_headers(&reader, "read"), b"x", 400));
    }
    for (line, headers, body, status) in refusals {
        let response = host.http(line, &headers, body, status)?;
        host.same_bytes(&response.body, b"")?;
    }
    Ok(())
}

fn a_request_over_the_limit_is_413(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_request_bytes": 4096 }))?;
    host.http(CONTROL, &format!("{AUTHORIZED}{JSON}"), &[b' '; 4097], 413).map(drop)
}

fn a_transfer_that_cannot_attach_is_409(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "text")?;
    let reader = host.reader("f", json!({}))?;
    host.transfer("POST", &json!("absent"), "read", b"", 409)?;
    let other = host.reader("f", json!({}))?;
    host.transfer("POST", &other, "write", b"", 409)?;
    host.download(&reader)?;
    host.transfer("POST", &reader, "read", b"", 409)?;
    host.session = "absent".into();
    host.transfer("POST", &reader, "read", b"", 409).map(drop)
}

fn an_upload_that_is_cut_short_cannot_be_committed(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = host.writer("f", "create")?;
    host.begin_http("POST /eip/transfer", &host.transfer_headers(&writer, "write"), 100, b"half")?;
    (0..20).try_for_each(|_| {
        host.fails("file.commit_writer", commit(&writer, b"half"), "invalid_handle").map(drop)
    })?;
    host.fails("file.stat", host.at("f", json!({})), "not_found_or_denied").map(drop)
}

fn a_session_closes_when_its_presence_is_cut(lab: &Lab) -> Check {
    let mut host = lab.session_with(json!({ "disconnect_grace_ms": 1 }))?;
    host.needs("x.describe")?;
    let headers = format!("{AUTHORIZED}EIP-Session: {}\r\n", host.session);
    host.http("POST /eip/presence", &format!("{AUTHORIZED}EIP-Session: absent\r\n"), b"", 409)?;
    let end = std::time::Instant::now() + host.patience;
    // Only a request that has arrived can be cut, and no reply says that it has.
    while std::time::Instant::now() < end {
        let presence = host.begin_http("POST /eip/presence", &headers, 0, b"")?;
        if error_type(&host.call("environment.describe", json!({}))?) == "not_initialized" {
            return Ok(());
        }
        drop(presence);
        std::thread::sleep(Duration::from_millis(20));
    }
    Err(host.fault("the Session to close", "it is still open"))
}

fn the_health_check_needs_no_token(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.describe")?;
    let answer = host.http("GET /healthz", "", b"", 200)?;
    host.same_bytes(&answer.body, b"")
}

fn what_a_proxy_adds_is_ignored(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    [(CONTROL, "Cookie: route=a\r\n"), ("POST /boxes/one/eip/control", "")].iter().try_for_each(
        |(line, more)| {
            host.http(line, &format!("{AUTHORIZED}{JSON}{more}"), DESCRIBE.as_bytes(), 200)
                .map(drop)
        },
    )
}

fn a_refusal_after_a_good_connection_is_outlasted(lab: &Lab) -> Check {
    let (door, mut daemon) = lab.dialling(&json!({}))?;
    drop(door.clone().admit(Some(&mut daemon), lab.patience)?);
    for status in [401, 404, 503] {
        let knock = door.knock(Some(&mut daemon), lab.patience);
        knock
            .map_err(|_| Stop::fail("a refusal", "another attempt", "none"))?
            .answer(status, "")?;
    }
    Ok(())
}

fn socket(host: &mut Host) -> Check<&mut WebSocket> {
    match &mut host.wire {
        Wire::WebSocket(socket) => Ok(socket),
        _ => Err(Stop::Skip("it needs a WebSocket".into())),
    }
}

fn the_daemon_asks_for_the_subprotocol(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let protocol = socket(&mut host)?.headers["sec-websocket-protocol"].clone();
    host.same(protocol, "eip.v1")
}

fn the_token_is_read_anew_for_each_attempt(lab: &Lab) -> Check {
    let (door, mut daemon) = lab.dialling(&json!({}))?;
    let first = door.knock(Some(&mut daemon), lab.patience)?;
    std::fs::write(daemon.path("token"), "rotated-0123456789abcdef0123456789\n")?;
    first.answer(503, "")?;
    match &door.knock(Some(&mut daemon), lab.patience)?.headers["authorization"] {
        header if header == "Bearer rotated-0123456789abcdef0123456789" => Ok(()),
        header => {
            Err(Stop::fail("a new token in its file, and then status 503", "the new token", header))
        }
    }
}

fn the_daemon_dials_again_after_a_passing_refusal(lab: &Lab) -> Check {
    for status in [408, 425, 429, 502] {
        let (door, mut daemon) = lab.dialling(&json!({}))?;
        door.knock(Some(&mut daemon), lab.patience)?.answer(status, "")?;
        door.knock(Some(&mut daemon), lab.patience)
            .map_err(|_| Stop::fail(format_args!("status {status}"), "another attempt", "none"))?;
    }
    Ok(())
}

fn the_daemon_dials_again_after_a_lost_connection(lab: &Lab) -> Check {
    lab.connect().and_then(|mut host| host.initialize().and_then(|()| host.reconnect()))
}

fn a_lasting_refusal_ends_the_daemon(lab: &Lab) -> Check {
    for (status, headers) in [
        (401, ""),
        (404, ""),
        (302, "Location: /there\r\n"),
        (101, ""),
        (101, &SELECTED.replace("v1", "v9")),
    ] {
        let (door, mut daemon) = lab.dialling(&json!({}))?;
        let _open = door.knock(Some(&mut daemon), lab.patience)?.answer(status, headers)?;
        let exit = daemon.wait(lab.patience);
        if exit.and_then(|exit| exit.code()) != Some(1) {
            return Err(Stop::fail(
                format_args!("status {status} {headers}"),
                "exit status 1",
                format_args!("{exit:?}"),
            ));
        }
    }
    Ok(())
}

fn a_ping_is_answered(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    socket(&mut host)?.send(tungstenite::Message::Ping("there?".into()));
    (0..5).try_for_each(|_| host.ok("session.keepalive", json!({})).map(drop))?;
    let pongs = socket(&mut host)?.pongs.clone();
    host.that(pongs == ["there?"], "a pong for the ping", format_args!("{pongs:?}"))
}

fn a_host_that_answers_no_ping_is_dropped(lab: &Lab) -> Check {
    lab.slow()?;
    let mut host = lab.session()?;
    let (mut raw, mut came) = (socket(&mut host)?.socket.get_ref(), Vec::new());
    raw.set_read_timeout(Some(lab.patience + Duration::from_secs(20)))?;
    let ended = raw
        .read_to_end(&mut came)
        .err()
        .is_none_or(|cause| cause.kind() != std::io::ErrorKind::WouldBlock);
    host.that(
        ended && came.first() == Some(&0x89),
        "a ping, and then the end of the connection",
        came.escape_ascii(),
    )?;
    host.reconnect()
}

fn a_bad_frame_ends_only_the_connection(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    socket(&mut host)?.send(tungstenite::Message::binary(&b"not a frame"[..]));
    host.last_sent = "a binary message that is no frame".into();
    host.expect_end_of_connection()?;
    host.reconnect()?;
    host.ok("session.attach", json!({})).map(drop)
}
