//! Sessions: opening, capacity, expiry, closing and parking.

use super::prelude::*;

cases! {
    "SES-14" any_session_can_be_seen_and_ended,
    "DEV-6" a_limit_of_the_control_group_is_positive_or_null,
    "SES-1" a_session_opens_only_on_the_terms_asked_for,
    "SES-1" a_full_device_is_busy_until_a_session_closes,
    "SES-2" an_unknown_or_closed_session_is_not_initialized,
    "SES-12" ids_are_not_a_sequence,
    "SES-3" work_waits_for_readiness,
    "SES-4" a_sibling_knows_no_operation_id,
    "SES-4" a_sibling_knows_no_writer,
    "SES-4" a_sibling_knows_no_handle_or_reference,
    "SES-5" a_saturated_session_is_busy_and_still_takes_a_kill,
    "SES-6" a_silent_session_closes,
    "SES-6" requests_keep_a_session_alive,
    "SES-6" a_running_call_does_not_keep_a_session_alive,
    "SES-7" closing_ends_all_that_a_session_holds_and_nothing_else,
    "SES-8" a_lost_connection_keeps_commands_and_evidence_but_not_transfers,
    "SES-9" a_parked_session_outlasts_the_idle_timeout,
    "SES-10" only_parked_sessions_are_listed,
    "SES-11" processes_are_listed_oldest_first,
    "SES-13" what_nobody_takes_up_expires,
}

fn what_nobody_takes_up_expires(lab: &Lab) -> Check {
    lab.slow()?;
    let mut host = lab.limited(json!({ "max_sessions": 2, "max_concurrent_file_transfers": 1 }))?;
    host.needs("x.describe")?;
    host.ok("session.open", host.opening())?;
    host.writer("f", "create")?;
    host.fails("session.open", host.opening(), "busy")?;
    // A host that read nothing for so long would answer no ping, and be dropped.
    for _ in 0..6 {
        std::thread::sleep(std::time::Duration::from_secs(5));
        host.ok("session.keepalive", json!({}))?;
    }
    host.ok("session.open", host.opening())?;
    host.writer("f", "create").map(drop)
}

fn a_session_opens_only_on_the_terms_asked_for(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let mut refusals = vec![
        (json!({ "expected_device_id": "another" }), "protocol_incompatible"),
        (
            json!({ "expected_generation": number(&host.device["generation"]) / 2 + 1 }),
            "protocol_incompatible",
        ),
        (json!({ "protocol_version": "9.9" }), "protocol_incompatible"),
        (json!({ "required_methods": ["no.such_method"] }), "unsupported"),
        (json!({ "working_directory": host.spelled("absent") }), "not_found_or_denied"),
    ];
    if host.device["boundary"]["egress"] != "controlled" {
        refusals.push((
            json!({ "egress": { "destinations": { "mode": "public" } } }),
            "invalid_params",
        ));
    }
    refusals.into_iter().try_for_each(|(terms, kind)| {
        host.fails("session.open", with(host.opening(), terms), kind).map(drop)
    })
}

fn a_full_device_is_busy_until_a_session_closes(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_sessions": 1 }))?;
    host.fails("session.open", host.opening(), "busy")?;
    host.ok("session.close", json!({}))?;
    host.open_session().map(drop)
}

fn an_unknown_or_closed_session_is_not_initialized(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.ok("session.close", json!({}))?;
    host.fails("session.keepalive", json!({}), "not_initialized")?;
    host.session = "absent".into();
    host.fails("session.attach", json!({}), "not_initialized").map(drop)
}

fn work_waits_for_readiness(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.session = text(&host.ok("session.open", host.opening())?["descriptor"]["session_id"]);
    host.ok("session.keepalive", json!({}))?;
    host.fails("file.mkdir", host.at("d", json!({})), "not_initialized")?;
    host.ok("environment.readiness", json!({}))?;
    host.has_entries("")
}

fn a_sibling_knows_no_operation_id(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.ok("file.mkdir", named("mine", host.at("c", json!({}))))?;
    host.open_session()?;
    host.fails("receipt.get", json!({ "operation_id": "mine" }), "not_found_or_denied")?;
    host.ok("file.mkdir", named("mine", host.at("d", json!({})))).map(drop)
}

fn a_sibling_knows_no_writer(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let writer = host.writer("f", "create")?;
    host.open_session()?;
    host.fails("file.abort_writer", json!({ "writer": writer }), "invalid_handle").map(drop)
}

fn a_sibling_knows_no_handle_or_reference(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = host.ok("process.start", host.script("sleep 600"))?["process"].take();
    host.open_session()?;
    host.fails("process.inspect", of(&process, json!({})), "not_found_or_denied")?;
    host.fails("output.read", read(&process["output"]["stdout"], json!({})), "invalid_handle")
        .map(drop)
}

fn requests_keep_a_session_alive(lab: &Lab) -> Check {
    let mut host =
        lab.session_with(json!({ "idle_timeout_ms": 5000, "disconnect_grace_ms": 1000 }))?;
    (0..24).try_for_each(|_| {
        std::thread::sleep(std::time::Duration::from_millis(250));
        host.ok("environment.describe", json!({})).map(drop)
    })
}

fn a_silent_session_closes(lab: &Lab) -> Check {
    let mut host =
        lab.session_with(json!({ "idle_timeout_ms": 2000, "disconnect_grace_ms": 1000 }))?;
    // Any look would renew it, so this can only wait.
    std::thread::sleep(
        std::time::Duration::from_secs(2) + host.patience.min(std::time::Duration::from_secs(3)),
    );
    host.fails("session.keepalive", json!({}), "not_initialized").map(drop)
}

fn a_saturated_session_is_busy_and_still_takes_a_kill(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    skip_unless(host.limit("max_concurrent_operations") <= 512, "the limit is too high to reach")?;
    let process = host.start("cat")?;
    for _ in 0..=host.limit("max_concurrent_operations") {
        host.send("process.wait", of(&process, json!({ "condition": "tree_cleaned" })))?;
    }
    let refusal = host.any_reply()?;
    host.fit(&refusal, error("busy"))?;
    host.ok("session.keepalive", json!({}))?;
    host.ok("operation.cancel", json!({ "target_operation_id": "absent" }))?;
    host.ok("process.kill", of(&process, json!({}))).map(drop)
}

fn a_running_call_does_not_keep_a_session_alive(lab: &Lab) -> Check {
    let mut host =
        lab.session_with(json!({ "idle_timeout_ms": 2000, "disconnect_grace_ms": 1000 }))?;
    let running = host.send("shell.exec", host.script("sleep 600"))?;
    host.reply(&running)?;
    host.fails("session.keepalive", json!({}), "not_initialized").map(drop)
}

fn closing_ends_all_that_a_session_holds_and_nothing_else(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let spared = host.start("echo $$; cat")?;
    let spared = host.first_output(&spared)?;
    let sibling = host.open_session()?;
    let doomed = host.start("echo $$; exec sleep 600")?;
    let doomed = host.first_output(&doomed)?;
    if host.offers("file.open_writer")? {
        let writer = host.writer("upload", "create")?;
        host.upload(&writer, b"never committed")?;
    }
    let (_, running) = host.begin("call", ":")?;
    host.gives("session.close", json!({}), json!({ "closed": true }))?;
    host.reply(&running)?;
    host.session = sibling;
    host.is_alive(&doomed, false)?;
    host.is_alive(&spared, true)?;
    host.has_entries("call.started")
}

fn a_lost_connection_keeps_commands_and_evidence_but_not_transfers(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let start = named("server", host.script("sleep 600"));
    let started = host.ok("process.start", start.clone())?;
    let writer = host.writer("f", "create")?;
    host.reconnect()?;
    host.fails("session.keepalive", json!({}), "not_initialized")?;
    for _ in 0..2 {
        host.ok("session.attach", json!({}))?;
    }
    host.gives("process.start", start, started.clone())?;
    host.gives(
        "process.inspect",
        of(&started["process"], json!({})),
        json!({ "process": { "status": { "phase": "running" } } }),
    )?;
    host.fails("file.commit_writer", commit(&writer, b""), "invalid_handle").map(drop)
}

fn a_parked_session_outlasts_the_idle_timeout(lab: &Lab) -> Check {
    let mut host =
        lab.session_with(json!({ "idle_timeout_ms": 2000, "disconnect_grace_ms": 1000 }))?;
    let process = host.start("cat")?;
    host.ok("x.session.park", json!({}))?;
    let parked = host.open_session()?;
    // A younger Session expires first.
    host.call("shell.exec", host.script("sleep 600"))?;
    host.session = parked;
    host.gives(
        "process.inspect",
        of(&process, json!({})),
        json!({ "process": { "status": { "phase": "running" } } }),
    )
    .map(drop)
}

fn only_parked_sessions_are_listed(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let unparked = host.open_session()?;
    host.ok("x.session.park", json!({}))?;
    let listed = host.ok("x.session.list", json!({}))?["session_ids"].take();
    host.that(
        items(&listed).contains(&json!(host.session)) && !items(&listed).contains(&json!(unparked)),
        "the parked Session alone",
        &listed,
    )
}

fn processes_are_listed_oldest_first(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.sh("true")?;
    let (first, second) = (host.start("exit 3")?, host.start("cat")?);
    host.finish(&first)?;
    let rows = [
        json!({ "handle": first["handle"], "status": { "exit_code": 3 } }),
        json!({ "handle": second["handle"], "status": { "phase": "running" } }),
    ];
    let all =
        host.gives("x.process.list", json!({}), json!({ "processes": rows, "has_more": false }))?;
    host.that(
        text(&all["processes"][0]["command_line"]).contains("exit 3"),
        "a command line",
        &all,
    )?;
    host.gives(
        "x.process.list",
        json!({ "after": first["handle"] }),
        json!({ "processes": [rows[1]] }),
    )
    .map(drop)
}

fn ids_are_not_a_sequence(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let first = host.open_session()?;
    let differing =
        first.bytes().zip(host.session.bytes()).filter(|(one, other)| one != other).count();
    host.that(
        differing >= 8,
        "ids that cannot be guessed",
        format_args!("{first} and {}", host.session),
    )
}

fn any_session_can_be_seen_and_ended(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.session.survey")?;
    let own = host.open_session()?;
    let other = host.session.clone();
    let process = host.start("echo $$; exec sleep 600")?;
    let pid = host.first_output(&process)?;
    host.session = own;
    let survey = host.ok("x.session.survey", json!({}))?;
    let listed = items(&survey["sessions"]).iter().find(|it| it["session_id"] == other);
    host.fit(listed.unwrap_or(&survey), json!({ "commands": [{ "handle": process["handle"] }] }))?;
    for was_open in [true, false] {
        host.gives(
            "x.session.end",
            json!({ "session_id": other }),
            json!({ "was_open": was_open }),
        )?;
    }
    host.is_alive(&pid, false)
}

fn a_limit_of_the_control_group_is_positive_or_null(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let group = host.ok("x.device.cgroup", json!({}))?;
    let holds = |name| group.get(name).is_some_and(|it| it.is_null() || it.as_f64() > Some(0.0));
    let all_hold = ["memory_limit_bytes", "cpu_limit", "pids_limit"].into_iter().all(holds);
    host.that(all_hold, "three limits, each positive or null", &group)
}
