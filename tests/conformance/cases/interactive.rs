//! Other ways to start a command, terminals and lasting shells.

use super::prelude::*;

cases! {
    "OPT-1" both_streams_can_be_one,
    "OPT-2" descendants_can_be_kept_until_the_session_closes,
    "OPT-3" a_flood_can_keep_its_newest_bytes,
    "OPT-4" a_paced_command_waits_for_its_reader_and_loses_nothing,
    "TTY-1" a_terminal_takes_typing_and_control_characters,
    "TTY-1" terminals_are_bounded_and_own_their_descendants,
    "TTY-2" a_resize_is_signalled,
    "TTY-3" the_screen_is_what_the_escapes_drew,
    "SHL-1" state_carries_over_and_each_call_has_its_own_result,
    "SHL-2" no_script_wedges_the_shell_or_forges_its_end,
    "SHL-3" the_caller_is_told_when_state_is_lost,
    "SHL-3" shells_are_bounded,
}

fn start(host: &mut Host, source: &str, manner: Value) -> Check<Value> {
    let params = with(host.script_with(source, json!({ "keep_stdin_open": true })), manner);
    Ok(host.ok("x.process.start", params)?["process"].take())
}

fn both_streams_can_be_one(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = start(&mut host, "echo 1; echo 2 >&2; echo 3", json!({ "merge_stderr": true }))?;
    let ended = host.finish(&process)?;
    host.fit(
        &ended["output"],
        json!({ "stdout": { "preview": data("1\n2\n3\n") }, "stderr": { "produced_bytes": 0 } }),
    )
}

fn descendants_can_be_kept_until_the_session_closes(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let sibling = host.open_session()?;
    let process = start(&mut host, "sleep 600 & echo $!", json!({ "keep_descendants": true }))?;
    let exited = json!({ "process": { "status": { "exit_code": 0, "cleanup": "pending" } } });
    let pid = preview(
        &host.gives(
            "process.wait",
            of(&process, json!({ "condition": "initial_terminal" })),
            exited,
        )?["process"]["output"]["stdout"],
    );
    host.fails(
        "process.wait",
        within(1200, of(&process, json!({ "condition": "tree_cleaned" }))),
        "timeout",
    )?;
    host.is_alive(&pid, true)?;
    host.ok("session.close", json!({}))?;
    host.session = sibling;
    host.is_alive(&pid, false)
}

/// Reads to the end from offset 0. Also gives where the bytes started.
fn follow(host: &mut Host, stream: &Value) -> Check<(u64, Vec<u8>)> {
    let (mut first, mut all, mut offset) = (None, Vec::new(), 0);
    loop {
        let page = host
            .ok("output.read", read(stream, json!({ "start_offset": offset, "wait_ms": 1000 })))?;
        let start = *first.get_or_insert(number(&page["start_offset"]));
        all.extend(bytes(&page["data"]));
        offset = number(&page["next_offset"]);
        host.that(
            offset == start + all.len() as u64,
            "pages without a gap",
            &page["start_offset"],
        )?;
        if page["output"]["producer_complete"] == true && page["output"]["retained_bytes"] == offset
        {
            return Ok((start, all));
        }
    }
}

fn a_flood_can_keep_its_newest_bytes(lab: &Lab) -> Check {
    for cap in [1000, 200_001] {
        let (mut host, content) =
            (lab.limited(json!({ "max_output_bytes_per_stream": cap }))?, noise(700_000));
        host.put_bytes("f", &content)?;
        let process = start(&mut host, "cat f", json!({ "overflow": "keep_newest" }))?;
        let ended = host.finish(&process)?;
        host.fit(&ended, json!({ "status": { "exit_code": 0 }, "output": { "stdout": { "retained_bytes": 700_000, "content_complete": false } } }))?;
        let (first, kept) = follow(&mut host, &ended["output"]["stdout"])?;
        host.same(first, 700_000 - cap)?;
        host.same_bytes(&kept, &content[700_000 - cap..])?;
    }
    Ok(())
}

fn a_paced_command_waits_for_its_reader_and_loses_nothing(lab: &Lab) -> Check {
    let (mut host, content) =
        (lab.limited(json!({ "max_output_bytes_per_stream": 400_000 }))?, noise(3_000_000));
    host.put_bytes("f", &content)?;
    let process = start(&mut host, "cat f", json!({ "overflow": "pace" }))?;
    host.fails(
        "process.wait",
        within(200, of(&process, json!({ "condition": "initial_terminal" }))),
        "timeout",
    )?;
    let (_, all) = follow(&mut host, &process["output"]["stdout"])?;
    host.same_bytes(&all, &content)?;
    let unread = start(&mut host, "yes", json!({ "overflow": "pace" }))?;
    host.ok("process.kill", of(&unread, json!({}))).map(drop)
}

fn on_terminal(host: &mut Host, source: &str) -> Check<Value> {
    start(host, source, json!({ "terminal": { "columns": 40, "rows": 5 } }))
}

fn comes_to_show(host: &mut Host, process: &Value, line: &str) -> Check<Value> {
    let shows = |reply: &Value| items(&reply["result"]["lines"]).contains(&json!(line));
    Ok(host.until(
        "x.terminal.screen",
        of(process, json!({ "quiet_ms": 5 })),
        &format!("the line {line:?}"),
        shows,
    )?["result"]
        .take())
}

fn a_terminal_takes_typing_and_control_characters(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process = on_terminal(
        &mut host,
        "[ -t 0 ] && [ -t 2 ] && echo $TERM $(stty size) > /dev/tty; read word; echo got $word; exec sleep 600",
    )?;
    comes_to_show(&mut host, &process, "xterm-256color 5 40")?;
    host.ok("process.write_stdin", of(&process, json!({ "data": data("ax\x7fb\r") })))?;
    comes_to_show(&mut host, &process, "got ab")?;
    host.ok("process.write_stdin", of(&process, json!({ "data": data("\x03") })))?;
    let ended = host.finish(&process)?;
    host.fit(&ended["status"], json!({ "signal": "interrupt", "cleanup": "complete" }))
}

fn terminals_are_bounded_and_own_their_descendants(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_terminals": 1 }))?;
    let process = on_terminal(
        &mut host,
        "set -m; nohup sleep 600 > /dev/null 2>&1 & echo $! > pid; echo up; read line",
    )?;
    comes_to_show(&mut host, &process, "up")?;
    host.fails(
        "x.process.start",
        with(host.script(":"), json!({ "terminal": { "columns": 9, "rows": 9 } })),
        "busy",
    )?;
    host.ok("process.write_stdin", of(&process, json!({ "data": data("\r") })))?;
    host.finish(&process)?;
    let pid = host.sh("cat pid")?;
    host.is_alive(&pid, false)?;
    on_terminal(&mut host, ":").map(drop)
}

fn a_resize_is_signalled(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process =
        on_terminal(&mut host, "trap 'stty size' WINCH; echo ready; while :; do sleep 0.05; done")?;
    comes_to_show(&mut host, &process, "ready")?;
    let size = json!({ "size": { "columns": 33, "rows": 7 } });
    host.ok("x.terminal.resize", of(&process, size.clone()))?;
    let screen = comes_to_show(&mut host, &process, "7 33")?;
    host.fit(&screen, size.clone())?;
    let piped = host.start("cat")?;
    host.fails("x.terminal.resize", of(&piped, size), "conflict").map(drop)
}

fn the_screen_is_what_the_escapes_drew(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let process =
        on_terminal(&mut host, r"printf 'gone\033[2J\033[2;3H\033[31mred\033[m\033[4;1Hxy'")?;
    host.finish(&process)?;
    host.gives(
        "x.terminal.screen",
        of(&process, json!({})),
        json!({ "lines": ["", "  red", "", "xy", ""], "cursor_row": 3, "cursor_column": 2 }),
    )
    .map(drop)
}

fn call(script: &str) -> Value {
    json!({ "name": "main", "script": script })
}

fn runs(host: &mut Host, script: &str, code: i32, stdout: &str) -> Check<Value> {
    host.gives(
        "x.shell.run",
        call(script),
        json!({ "exit_code": code, "state_lost": false, "stdout": { "preview": data(stdout) } }),
    )
}

fn state_carries_over_and_each_call_has_its_own_result(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    runs(
        &mut host,
        "mkdir 'a b'; cd 'a b'; export ONE=1; two=2; greet() { echo \"hi $1\"; }",
        0,
        "",
    )?;
    let result =
        runs(&mut host, "greet $two; printenv ONE; echo aside >&2; false", 1, "hi 2\n1\n")?;
    host.fit(&result, json!({ "working_directory": host.spelled("a b"), "stderr": { "preview": data("aside\n") } }))?;
    let long = host.ok("x.shell.run", call("head -c 300000 /dev/zero"))?["stdout"].take();
    host.same(number(&long["end_offset"]) - number(&long["start_offset"]), 300_000)?;
    runs(&mut host, "printf 'no newline'", 0, "no newline")?;
    host.gives(
        "x.shell.run",
        with(call("echo ${two-other}"), json!({ "name": "other" })),
        json!({ "stdout": { "preview": data("other\n") } }),
    )
    .map(drop)
}

fn no_script_wedges_the_shell_or_forges_its_end(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    runs(&mut host, "kept=yes; set -eu", 0, "")?;
    for broken in ["echo 'open", "if then", "echo $(", "(((", "echo \"${"] {
        let result = host.ok("x.shell.run", call(broken))?;
        host.that(
            number(&result["exit_code"]) > 0 && result["state_lost"] == false,
            "a failure of that call alone",
            result,
        )?;
    }
    runs(&mut host, "cat; read line || echo empty$absent; false", 1, "empty\n")?;
    runs(
        &mut host,
        r"printf '\0 0 /\0' >&0 2> /dev/null; exec 0< /dev/zero; alias command=false printf=false # \",
        0,
        "",
    )?;
    runs(&mut host, "echo $kept", 0, "yes\n").map(drop)
}

fn the_caller_is_told_when_state_is_lost(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (params, result) in [
        (
            call("echo bye; exit 3"),
            json!({ "exit_code": 3, "stdout": { "preview": data("bye\n") } }),
        ),
        (
            call("set -e; false; echo never"),
            json!({ "exit_code": 1, "stdout": { "preview": data("") } }),
        ),
        (call("exec sh -c 'exit 4'"), json!({ "exit_code": 4 })),
        (within(1000, call("sleep 600")), json!({ "exit_code": null, "timed_out": true })),
    ] {
        runs(&mut host, "echo ${kept-fresh}; kept=yes", 0, "fresh\n")?;
        host.gives(
            "x.shell.run",
            params,
            with(result, json!({ "state_lost": true, "working_directory": null })),
        )?;
    }
    let pid = preview(&host.ok("x.shell.run", call("sleep 600 & echo $!"))?["stdout"]);
    host.is_alive(&pid, true)?;
    (0..2).try_for_each(|_| host.ok("x.shell.close", json!({ "name": "main" })).map(drop))?;
    host.is_alive(&pid, false)
}

fn shells_are_bounded(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_shells": 1 }))?;
    runs(&mut host, ":", 0, "")?;
    host.fails("x.shell.run", with(call(":"), json!({ "name": "other" })), "busy").map(drop)
}
