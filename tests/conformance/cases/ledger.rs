//! Replay, receipts, cancellation and retention.

use sha2::{Digest, Sha256};

use super::prelude::*;
use crate::wire::Wire;
use crate::wire::http::{CONTROL, JSON};

cases! {
    "LED-1" a_running_operation_is_not_started_twice,
    "LED-2" the_same_id_and_params_get_the_first_answer,
    "LED-2" a_command_is_replayed_and_not_run_again,
    "LED-2" a_refusal_is_stored_but_a_schema_error_or_a_read_is_not,
    "LED-3" the_request_digest_is_of_the_canonical_params,
    "LED-4" only_a_record_has_a_receipt,
    "LED-5" a_cancel_of_what_does_not_run_says_so,
    "LED-5" a_cancel_says_what_it_found,
    "LED-5" a_cancel_finds_the_request_just_before_it,
    "LED-6" a_timeout_is_lowered_to_the_limit,
    "LED-7" a_mutation_outlives_its_connection,
    "LED-8" a_host_that_releases_nothing_can_go_on,
    "LED-8" records_make_room_but_not_that_of_a_live_command,
    "LED-9" only_the_least_recently_used_record_goes,
    "LED-10" a_collected_id_never_runs_again,
}

fn a_running_operation_is_not_started_twice(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let (params, _) = host.begin("slow", "echo x >> tally")?;
    host.fails("shell.exec", params, "operation_in_progress")?;
    host.fails("shell.exec", named("slow", host.script("echo y >> tally")), "conflict")?;
    host.holds("tally", "x\n")
}

fn the_same_id_and_params_get_the_first_answer(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("tally", "")?;
    let append = named("once", host.write("tally", "append", "x"));
    let first = host.ok("file.write_text", append.clone())?;
    let again =
        host.ok("file.write_text", within(60_000, with(append, json!({ "executable": null }))))?;
    host.same(again, first)?;
    host.fails("file.write_text", named("once", host.write("tally", "append", "y")), "conflict")?;
    host.fails("environment.describe", named("once", json!({})), "conflict")?;
    host.holds("tally", "x")
}

fn a_command_is_replayed_and_not_run_again(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let count = named("once", host.script("echo x >> tally; echo $$"));
    let (first, again) = (host.ok("shell.exec", count.clone())?, host.ok("shell.exec", count)?);
    host.same(again, first)?;
    host.holds("tally", "x\n")
}

fn a_refusal_is_stored_but_a_schema_error_or_a_read_is_not(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let (mkdir, stat) = (
        named("make", host.at("parent/child", json!({}))),
        named("look", host.at("parent", json!({}))),
    );
    host.fails("file.mkdir", with(mkdir.clone(), json!({ "parents": 1 })), "invalid_params")?;
    let refusal = host.fails("file.mkdir", mkdir.clone(), "not_found_or_denied")?;
    host.fails("file.stat", stat.clone(), "not_found_or_denied")?;
    host.put("parent/f", "")?;
    host.refuses("file.mkdir", mkdir, refusal)?;
    host.ok("file.stat", stat).map(drop)
}

fn the_request_digest_is_of_the_canonical_params(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let canonical = format!(
        r#"{{"context":{{}},"mode":"create","path":{},"text":"é\n\u001f\"/"}}"#,
        host.path("f")
    );
    let digest = format!("{:x}", Sha256::digest(format!("0.3\0file.write_text\0{canonical}")));
    let params = within(
        60_000,
        with(host.write("f", "create", "é\n\u{1f}\"/"), json!({ "executable": null })),
    );
    host.gives("file.write_text", params, json!({ "receipt": { "request_digest": digest } }))
        .map(drop)
}

fn only_a_record_has_a_receipt(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let made = host.ok("file.mkdir", named("make", host.at("d", json!({}))))?;
    host.gives(
        "receipt.get",
        json!({ "operation_id": "make" }),
        json!({ "receipt": made["receipt"] }),
    )?;
    host.ok("file.stat", named("look", host.at("d", json!({}))))?;
    ["look", "absent"].iter().try_for_each(|id| {
        host.fails("receipt.get", json!({ "operation_id": id }), "not_found_or_denied").map(drop)
    })
}

fn a_cancel_of_what_does_not_run_says_so(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let cancel = json!({ "target_operation_id": "d" });
    host.gives("operation.cancel", cancel.clone(), json!({ "status": "not_found" }))?;
    make(&mut host, "d")?;
    host.gives("operation.cancel", cancel, json!({ "status": "already_terminal" })).map(drop)
}

fn a_host_that_releases_nothing_can_go_on(lab: &Lab) -> Check {
    let mut host = with_eight_records(lab)?;
    (0..40).try_for_each(|n| make(&mut host, &format!("d{n}")).map(drop))
}

fn a_cancel_says_what_it_found(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let cancel = |host: &mut Host, status: &str| {
        host.gives(
            "operation.cancel",
            json!({ "target_operation_id": "slow" }),
            json!({ "status": status }),
        )
    };
    cancel(&mut host, "not_found")?;
    let (_, running) = host.begin("slow", ":")?;
    cancel(&mut host, "cancellation_requested")?;
    host.reply(&running)?;
    cancel(&mut host, "already_terminal").map(drop)
}

fn a_cancel_finds_the_request_just_before_it(lab: &Lab) -> Check {
    lab.framed()?;
    let mut host = lab.session()?;
    let process = host.start("cat")?;
    for round in 0..20 {
        let id = format!("wait-{round}");
        let waiting = host.send(
            "process.wait",
            named(&id, of(&process, json!({ "condition": "tree_cleaned" }))),
        )?;
        host.gives(
            "operation.cancel",
            json!({ "target_operation_id": id }),
            json!({ "status": "cancellation_requested" }),
        )?;
        host.answers(&waiting, error("cancelled"))?;
    }
    Ok(())
}

fn a_timeout_is_lowered_to_the_limit(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_operation_duration_ms": 1000 }))?;
    let wait = json!({ "target": { "protocol": "tcp", "address": "loopback", "port": 1 }, "desired_status": "listening" });
    [1, u64::MAX]
        .into_iter()
        .try_for_each(|ms| host.fails("port.wait", within(ms, wait.clone()), "timeout").map(drop))
}

fn a_mutation_outlives_its_connection(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.sh("mkfifo gate")?;
    let slow = named("slow", host.script(": > started; cat gate; echo x >> tally; echo done"));
    if let Wire::Http(_) = host.wire {
        let request = host.request("shell.exec", slow.clone()).to_string();
        let _dropped = host.begin_http(
            CONTROL,
            &format!("{AUTHORIZED}{JSON}"),
            request.len() as u64,
            request.as_bytes(),
        )?;
        host.await_file("started")?;
    } else {
        host.send("shell.exec", slow.clone())?;
        host.await_file("started")?;
        host.reconnect()?;
        host.ok("session.attach", json!({}))?;
    }
    host.sh(": > gate")?;
    let replayed = host.until("shell.exec", slow, "its result", |reply| {
        error_type(reply) != "operation_in_progress"
    })?;
    host.fit(
        &replayed,
        json!({ "result": { "output": { "stdout": { "preview": data("done\n") } } } }),
    )?;
    host.holds("tally", "x\n")
}

fn make(host: &mut Host, name: &str) -> Check<Value> {
    host.ok("file.mkdir", named(name, host.at(name, json!({}))))
}

fn with_eight_records(lab: &Lab) -> Check<Host> {
    lab.limited(json!({ "max_operation_records": 8, "max_concurrent_operations": 4 }))
}

fn records_make_room_but_not_that_of_a_live_command(lab: &Lab) -> Check {
    let mut host = with_eight_records(lab)?;
    let start = named("server", host.script("sleep 600"));
    let started = host.ok("process.start", start.clone())?;
    (0..40).try_for_each(|n| make(&mut host, &format!("d{n}")).map(drop))?;
    host.gives("process.start", start, started).map(drop)
}

fn only_the_least_recently_used_record_goes(lab: &Lab) -> Check {
    let mut host = with_eight_records(lab)?;
    for n in [0, 1, 2, 3, 4, 5, 6, 7, 0, 8] {
        make(&mut host, &format!("d{n}"))?;
    }
    host.fails("receipt.get", json!({ "operation_id": "d1" }), "not_found_or_denied")?;
    ["d0", "d2"]
        .iter()
        .try_for_each(|id| host.ok("receipt.get", json!({ "operation_id": id })).map(drop))
}

fn a_collected_id_never_runs_again(lab: &Lab) -> Check {
    let mut host = with_eight_records(lab)?;
    skip_unless(
        number(&host.ok("x.describe", json!({}))?["remembered_operation_ids"]) > 20,
        "it remembers no ids",
    )?;
    host.put("tally", "")?;
    let append = named("early", host.write("tally", "append", "x"));
    host.ok("file.write_text", append.clone())?;
    (0..20).try_for_each(|n| make(&mut host, &format!("d{n}")).map(drop))?;
    host.refuses(
        "file.write_text",
        append,
        json!({ "error_type": "unknown_outcome", "dispatch_stage": "unknown", "receipt": null }),
    )?;
    host.holds("tally", "x")
}
