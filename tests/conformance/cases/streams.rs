//! A command's input and output.

use super::prelude::*;

cases! {
    "IN-1" initial_input_is_delivered_while_output_is_drained,
    "IN-2" writes_arrive_in_order_and_a_closed_end_is_reported,
    "IN-3" a_write_past_the_limit_or_the_end_is_refused_whole,
    "IN-4" input_may_go_unread,
    "IN-4" a_blocked_write_reports_exactly_what_the_pipe_took,
    "OUT-1" output_is_bytes_and_reading_consumes_nothing,
    "OUT-2" a_stream_is_complete_once_it_has_ended,
    "OUT-3" one_byte_over_the_cap_ends_the_command,
    "OUT-4" a_read_waits_for_bytes_and_running_out_of_time_is_an_empty_page,
    "OUT-5" release_goes_from_the_handle_to_each_stream,
    "OUT-6" finished_commands_make_room_and_a_live_one_stays,
    "FAR-1" a_command_can_be_followed_before_its_handle_is_known,
    "FAR-2" output_can_be_downloaded_while_it_is_printed,
    "FAR-3" input_can_be_uploaded,
}

fn input(process: &Value, bytes: impl Into<Vec<u8>>) -> Value {
    of(process, json!({ "data": data(bytes) }))
}

fn ends_with_stdout(host: &mut Host, process: &Value, expected: &str) -> Check {
    let ended = host.finish(process)?;
    host.same(preview(&ended["output"]["stdout"]).trim(), expected)
}

fn initial_input_is_delivered_while_output_is_drained(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let content = noise(400_000);
    let result = host
        .ok("shell.exec", host.script_with("cat", json!({ "initial_stdin": data(&*content) })))?;
    let came = host.read_all(&result["output"]["stdout"])?;
    host.same_bytes(&came, &content)?;
    let process = host.start("true")?;
    let ended = host.finish(&process)?;
    host.fit(&ended, json!({ "stdin_open": false }))
}

fn writes_arrive_in_order_and_a_closed_end_is_reported(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = host.start("head -c 3; exec <&-; : > closed; sleep 600")?;
    for piece in ["1", "23"] {
        host.gives(
            "process.write_stdin",
            input(&process, piece),
            json!({ "accepted_bytes": piece.len(), "stdin_open": true }),
        )?;
    }
    host.await_file("closed")?;
    host.gives(
        "process.write_stdin",
        input(&process, "4"),
        json!({ "accepted_bytes": 0, "stdin_open": false }),
    )?;
    host.ok("process.kill", of(&process, json!({})))?;
    ends_with_stdout(&mut host, &process, "123")
}

fn a_write_past_the_limit_or_the_end_is_refused_whole(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let start = json!({ "initial_stdin": data("1"), "keep_stdin_open": true, "limits": { "stdin_bytes": 3 } });
    let process = host.ok("process.start", host.script_with("cat", start))?["process"].take();
    host.fails("process.write_stdin", input(&process, "234"), "output_limit_exceeded")?;
    host.gives(
        "process.write_stdin",
        with(input(&process, "2"), json!({ "close_after_write": true })),
        json!({ "stdin_open": false }),
    )?;
    host.fails("process.write_stdin", input(&process, "3"), "conflict")?;
    host.ok("process.close_stdin", of(&process, json!({})))?;
    ends_with_stdout(&mut host, &process, "12")
}

fn input_may_go_unread(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prints(
        host.script_with("echo fine", json!({ "initial_stdin": data(noise(400_000)) })),
        "fine\n",
    )
}

fn a_blocked_write_reports_exactly_what_the_pipe_took(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.sh("mkfifo gate")?;
    let process = host.start("cat gate; wc -c")?;
    // On a slow machine, time may be up before the write has begun.
    let written = host.until(
        "process.write_stdin",
        within(500, input(&process, noise(400_000))),
        "a count",
        |reply| reply["error"]["data"]["dispatch_stage"] != "pre_dispatch",
    )?;
    host.fit(&written, json!({ "result": { "stdin_open": true } }))?;
    host.sh(": > gate")?;
    host.ok("process.close_stdin", of(&process, json!({})))?;
    ends_with_stdout(&mut host, &process, &written["result"]["accepted_bytes"].to_string())
}

fn output_is_bytes_and_reading_consumes_nothing(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let content = noise(1_500_001);
    host.put_bytes("f", &content)?;
    let output = host.ok("shell.exec", host.script("cat f; echo aside >&2"))?["output"].take();
    for _ in 0..2 {
        let came = host.read_all(&output["stdout"])?;
        host.same_bytes(&came, &content)?;
    }
    let start = usize::try_from(host.limit("max_output_preview_bytes"))
        .unwrap_or(usize::MAX)
        .min(content.len());
    host.same_bytes(&bytes(&output["stdout"]["preview"]), &content[..start])?;
    host.same(preview(&output["stderr"]), "aside\n")
}

fn a_stream_is_complete_once_it_has_ended(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = host.start("echo some; cat")?;
    host.first_output(&process)?;
    let stdout = |is_complete| json!({ "output": { "producer_complete": is_complete, "content_complete": is_complete, "produced_bytes": 5 } });
    host.gives("output.read", read(&process["output"]["stdout"], json!({})), stdout(false))?;
    host.ok("process.close_stdin", of(&process, json!({})))?;
    host.finish(&process)?;
    host.gives("output.read", read(&process["output"]["stdout"], json!({})), stdout(true)).map(drop)
}

fn one_byte_over_the_cap_ends_the_command(lab: &Lab) -> Check {
    for cap in [1000, 200_000] {
        let mut host = lab.limited(
            json!({ "max_output_bytes_per_stream": cap, "max_output_preview_bytes": 1000 }),
        )?;
        host.gives(
            "shell.exec",
            host.script(&format!("head -c {cap} /dev/zero")),
            json!({ "output": { "stdout": { "content_complete": true } } }),
        )?;
        let kept = json!({ "stdout": { "produced_bytes": cap + 1, "retained_bytes": cap, "content_complete": false } });
        let over = json!({ "error_type": "output_limit_exceeded", "process_status": { "termination_reason": "output_limit" }, "output": kept });
        host.refuses("shell.exec", host.script(&format!("head -c {} /dev/zero", cap + 1)), over)?;
        let flood = host.fails("shell.exec", host.script("yes"), "output_limit_exceeded")?;
        let came = host.read_all(&flood["output"]["stdout"])?;
        host.same_bytes(&came, &b"y\n".repeat(cap / 2))?;
    }
    Ok(())
}

fn a_read_waits_for_bytes_and_running_out_of_time_is_an_empty_page(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = host.start("cat")?;
    let stdout = &process["output"]["stdout"];
    for waits in [json!({ "wait_ms": 1 }), within(200, json!({ "wait_ms": 600_000 }))] {
        host.gives("output.read", read(stdout, waits), json!({ "next_offset": 0 }))?;
    }
    host.fails("output.read", read(stdout, json!({ "start_offset": 1 })), "invalid_params")?;
    let waiting = host.send("output.read", read(stdout, json!({ "wait_ms": 600_000 })))?;
    host.ok("process.write_stdin", input(&process, "now"))?;
    host.answers(
        &waiting,
        json!({ "result": { "data": data("now"), "start_offset": 0, "next_offset": 3 } }),
    )
    .map(drop)
}

fn release_goes_from_the_handle_to_each_stream(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = host.start("cat")?;
    let (handle, stdout) =
        (of(&process, json!({})), json!({ "reference": process["output"]["stdout"]["reference"] }));
    host.fails("process.release", handle.clone(), "conflict")?;
    host.ok("process.kill", handle.clone())?;
    host.fails("output.release", stdout.clone(), "conflict")?;
    host.ok("process.release", handle.clone())?;
    host.fails("process.inspect", handle, "not_found_or_denied")?;
    host.ok("output.release", stdout.clone())?;
    host.fails("output.read", read(&stdout, json!({})), "invalid_handle")?;
    host.ok("output.read", read(&process["output"]["stderr"], json!({}))).map(drop)
}

fn finished_commands_make_room_and_a_live_one_stays(lab: &Lab) -> Check {
    let mut host = lab
        .limited(json!({ "max_processes": 2, "max_process_records": 4, "max_spool_objects": 8 }))?;
    let live = host.start("echo live; cat")?;
    for _ in 0..20 {
        // The slot of the command before may come free a moment after its end.
        let started = host.until("process.start", host.script("echo done"), "room", |reply| {
            error_type(reply) != "busy"
        })?;
        host.finish(&started["result"]["process"])?;
    }
    let printed = host.first_output(&live)?;
    host.same(printed, "live\n")
}

fn a_command_can_be_followed_before_its_handle_is_known(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let follow = |id| json!({ "started_by": id, "condition": "tree_cleaned" });
    host.needs("x.process.follow")?;
    let start = host.send("process.start", named("first", host.script("echo out; exit 3")))?;
    let ended = json!({ "status": { "exit_code": 3 }, "output": { "stdout": { "preview": data("out\n") } } });
    let followed = host.gives("x.process.follow", follow("first"), json!({ "process": ended }))?;
    let handle = &followed["process"]["handle"];
    host.answers(&start, json!({ "result": { "process": { "handle": handle } } }))?;
    host.fails("process.start", named("refused", argv("no-such-program", &[])), "denied")?;
    host.fails("x.process.follow", follow("refused"), "not_found_or_denied")?;
    host.fails("x.process.follow", follow("never"), "not_found_or_denied").map(drop)
}

fn output_can_be_downloaded_while_it_is_printed(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.output.open_reader")?;
    let process = host.start("printf early; read line; printf late")?;
    host.first_output(&process)?;
    let reference = &process["output"]["stdout"]["reference"];
    let from = |offset| json!({ "reference": reference, "start_offset": offset });
    host.fails("x.output.open_reader", from(6), "invalid_params")?;
    let rest = host.ok("x.output.open_reader", from(2))?["reader"].take();
    let part = with(from(1), json!({ "end_offset": 3 }));
    let part = host.ok("x.output.open_reader", part)?["reader"].take();
    let came = host.download(&part)?;
    host.same_bytes(&came, b"ar")?;
    host.ok("process.close_stdin", of(&process, json!({})))?;
    let came = host.download(&rest)?;
    host.same_bytes(&came, b"rlylate")
}

fn input_can_be_uploaded(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.process.open_stdin")?;
    let (process, content) = (host.start("cat")?, noise(200_000));
    let writer = host.ok("x.process.open_stdin", of(&process, json!({})))?["writer"].take();
    host.upload(&writer, &content)?;
    host.ok(
        "process.write_stdin",
        with(input(&process, "!"), json!({ "close_after_write": true })),
    )?;
    host.fails("x.process.open_stdin", of(&process, json!({})), "conflict")?;
    let ended = host.finish(&process)?;
    let came = host.read_all(&ended["output"]["stdout"])?;
    host.same_bytes(&came, &[&content[..], b"!"].concat())
}
