//! Other ways to start a command, terminals and lasting shells.

use super::prelude::*;

cases! {
    "OPT-1" both_streams_can_be_one,
    "OPT-2" descendants_can_be_kept_until_the_session_closes,
    "OPT-3" a_flood_can_keep_its_newest_bytes,
    "OPT-4" a_paced_command_waits_for_its_reader_and_loses_nothing,
    "OPT-3" a_full_spool_ends_no_command_that_keeps_its_newest_bytes,
    "OPT-5" many_arguments_are_taken,
    "OPT-6" leftovers_leave_room_to_kill_them,
    "OPT-7" a_program_is_sought_in_the_requests_path,
    "AFT-1" any_signal_is_named,
    "AFT-2" saved_output_is_private_and_goes_with_the_session,
    "TTY-1" a_terminal_takes_typing_and_control_characters,
    "TTY-1" terminals_are_bounded_and_own_their_descendants,
    "TTY-2" a_resize_is_signalled,
    "TTY-3" the_screen_is_what_the_escapes_drew,
    "TTY-4" queries_are_answered_only_if_asked_for,
    "TTY-5" a_long_line_arrives_whole,
    "SHL-1" state_carries_over_and_each_call_has_its_own_result,
    "SHL-2" no_script_wedges_the_shell_or_forges_its_end,
    "SHL-3" the_caller_is_told_when_state_is_lost,
    "SHL-3" shells_are_bounded,
    "SHL-4" a_timeout_ends_only_its_own_script,
    "SHL-5" a_shell_is_set_up_once_and_traces_only_scripts,
}

/// A daemon that offers this method keeps the rules that came with it.
const LATER_RULES: &str = "x.process.explain";

fn start(host: &mut Host, source: &str, manner: Value) -> Check<Value> {
    let params = with(host.script_with(source, json!({ "keep_stdin_open": true })), manner);
    Ok(host.ok("x.process.start", params)?["process"].take())
}

fn a_program_is_sought_in_the_requests_path(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare(
        "mkdir a b; : > a/tool; printf '#!/bin/sh\\necho mine' > b/tool; chmod +x b/tool",
    )?;
    let within = |path: &str, name| {
        with(argv(name, &[]), json!({ "request": { "environment": { "set": { "PATH": path } } } }))
    };
    for path in [&host.spelled("b"), "absent:a:b"] {
        let process = host.ok("x.process.start", within(path, "tool"))?["process"].take();
        let ended = host.finish(&process)?;
        host.same(preview(&ended["output"]["stdout"]), "mine\n")?;
    }
    host.refuses(
        "x.process.start",
        within("a", "tool"),
        json!({ "safe_detail": "permission_denied" }),
    )?;
    host.refuses("x.process.start", within("b", "sh"), json!({ "safe_detail": "not_found" }))
        .map(drop)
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

fn a_full_spool_ends_no_command_that_keeps_its_newest_bytes(lab: &Lab) -> Check {
    let limits = json!({ "max_output_bytes_per_stream": 400_000, "max_spool_bytes": 800_000 });
    let mut host = lab.limited(limits)?;
    let content = noise(700_000);
    host.put_bytes("f", &content)?;
    let mut talkers = Vec::new();
    for number in 0..4 {
        let script = format!("cat f; : > said{number}; read line; exit 0");
        talkers.push(start(&mut host, &script, json!({ "overflow": "keep_newest" }))?);
        host.await_file(&format!("said{number}"))?;
    }
    let paced = start(&mut host, "cat f", json!({ "overflow": "pace" }))?;
    let (_, all) = follow(&mut host, &paced["output"]["stdout"])?;
    host.same_bytes(&all, &content)?;
    for talker in talkers {
        host.ok("process.close_stdin", of(&talker, json!({})))?;
        let ended = host.finish(&talker)?;
        host.fit(&ended["status"], json!({ "exit_code": 0 }))?;
        let (_, kept) = follow(&mut host, &ended["output"]["stdout"])?;
        let is_the_end = !kept.is_empty() && content.ends_with(&kept);
        host.that(is_the_end, "the newest bytes", kept.len())?;
    }
    Ok(())
}

fn many_arguments_are_taken(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs(LATER_RULES)?;
    let arguments = [&["-c", "echo $#", "sh"][..], &["word"; 5000]].concat();
    let process = host.ok("x.process.start", argv("sh", &arguments))?["process"].take();
    let ended = host.finish(&process)?;
    host.fit(&ended["output"], json!({ "stdout": { "preview": data("5000\n") } }))
}

fn leftovers_leave_room_to_kill_them(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_processes": 2 }))?;
    host.needs(LATER_RULES)?;
    let keeping = json!({ "keep_descendants": true });
    let mut leftovers = Vec::new();
    for _ in 0..2 {
        let process = start(&mut host, "sleep 600 & echo $! >> pids", keeping.clone())?;
        host.ok("process.wait", of(&process, json!({ "condition": "initial_terminal" })))?;
        leftovers.push(process);
    }
    host.fails("x.process.start", with(host.script(":"), keeping.clone()), "quota_exceeded")?;
    host.sh("kill $(cat pids)")?;
    leftovers.iter().try_for_each(|process| host.finish(process).map(drop))?;
    start(&mut host, ":", keeping).map(drop)
}

fn any_signal_is_named(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (script, signal) in [
        ("ulimit -c 0; kill -SEGV $$", json!({ "number": 11, "name": "SIGSEGV" })),
        ("exit 139", Value::Null),
    ] {
        let ran = host.ok("shell.exec", host.script(script))?;
        let reference = json!({ "reference": ran["output"]["stderr"]["reference"] });
        host.gives("x.process.explain", reference, json!({ "signal": signal, "failure": null }))?;
    }
    Ok(())
}

fn saved_output_is_private_and_goes_with_the_session(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let sibling = host.open_session()?;
    let ran = host.ok("shell.exec", host.script("mkdir logs; printf 0123456789"))?;
    let part = json!({
        "reference": ran["output"]["stdout"]["reference"],
        "start_offset": 2,
        "end_offset": 7,
        "folder": host.path("logs"),
    });
    host.fails("x.output.save", with(part.clone(), json!({ "end_offset": 11 })), "invalid_params")?;
    let saved = host.gives("x.output.save", part, json!({ "start_offset": 2 }))?;
    let path = eip_spec::shell_quoted(&text(&saved["path"]["path"]));
    host.prints(
        host.script(&format!("ls -l {path} | cut -c-10; cat {path}")),
        "-rw-------\n23456",
    )?;
    host.ok("session.close", json!({}))?;
    host.session = sibling;
    host.prints(host.script("ls -A logs"), "")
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

fn queries_are_answered_only_if_asked_for(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs(LATER_RULES)?;
    let script =
        r"stty -echo; printf '\033[2;3H\033[6n\033[c\033[Hasked\n'; head -n 1 | tr -d '\033'";
    for (answer_queries, line) in [(true, "[2;3R[?1;2c."), (false, ".")] {
        let size = json!({ "columns": 40, "rows": 5 });
        let process = start(
            &mut host,
            script,
            json!({ "terminal": size, "answer_queries": answer_queries }),
        )?;
        host.until("process.inspect", of(&process, json!({})), "the queries", |reply| {
            preview(&reply["result"]["process"]["output"]["stdout"]).contains("asked")
        })?;
        host.ok("process.write_stdin", of(&process, json!({ "data": data(".\r") })))?;
        comes_to_show(&mut host, &process, line)?;
    }
    Ok(())
}

fn a_long_line_arrives_whole(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs(LATER_RULES)?;
    let process = on_terminal(&mut host, "head -n 2 > typed")?;
    let lines = format!("{}\n{}\n", "é".repeat(10_000), "x".repeat(4000));
    host.ok("process.write_stdin", of(&process, json!({ "data": data(lines.clone()) })))?;
    host.finish(&process)?;
    host.prints(host.script("wc -c < typed"), &format!("{}\n", lines.len()))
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
        runs(&mut host, "greet $two; sh -c 'echo $ONE'; echo aside >&2; false", 1, "hi 2\n1\n")?;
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
        (within(1000, call("exec sleep 600")), json!({ "exit_code": null, "timed_out": true })),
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

fn a_timeout_ends_only_its_own_script(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs(LATER_RULES)?;
    let server = host.ok("x.shell.run", call("kept=yes; sleep 600 & echo $!"))?;
    let script = "f() { while :; do sh -c 'sleep 600 & echo $! > pid; wait'; done; }; f; kept=no";
    let interrupted = json!({ "exit_code": null, "timed_out": true, "state_lost": false });
    host.gives("x.shell.run", within(1500, call(script)), interrupted)?;
    runs(&mut host, "echo $kept", 0, "yes\n")?;
    let own = host.sh("cat pid")?;
    host.is_alive(&own, false)?;
    host.is_alive(&preview(&server["stdout"]), true)
}

fn a_shell_is_set_up_once_and_traces_only_scripts(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs(LATER_RULES)?;
    host.sh("mkdir sub")?;
    let first = json!({ "cwd": host.path("sub"), "setup": "exec 2>&1; PS4=; count=x${count-}" });
    for (script, printed) in
        [("echo ${PWD##*/} $count; set -x", "sub x\n"), ("echo $count", "echo x\nx\n")]
    {
        let result = json!({ "stdout": { "preview": data(printed) } });
        host.gives("x.shell.run", with(call(script), first.clone()), result)?;
    }
    Ok(())
}
