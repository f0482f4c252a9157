//! What runs, how it ends, and its input.

use serde_json::{Value, json};

use crate::rig::*;

pub(crate) fn argv(name: &str, arguments: &[&str]) -> Value {
    let executable = match name.contains('/') {
        true => json!({ "kind": "path", "path": { "path": name } }),
        false => json!({ "kind": "name", "name": name }),
    };
    json!({ "request": { "command": { "kind": "argv", "executable_spec": executable, "arguments": arguments } } })
}

fn request(source: &str, more: Value) -> Value {
    with(script(source), json!({ "request": more }))
}

fn stdout(host: &mut Host, params: Value) -> String {
    preview(&host.ok("shell.exec", params)["output"]["stdout"])
}

#[test]
fn arguments_and_scripts_arrive_untouched() {
    let mut host = session();
    assert_eq!(stdout(&mut host, argv("printf", &["%s|", "$HOME *", "", "é\n"])), "$HOME *||é\n|");
    host.sh("echo 'echo $0 $1' > plain; chmod +x plain; ln -s plain alias");
    let alias = host.local("alias").display().to_string();
    assert_eq!(stdout(&mut host, argv(&alias, &["ran"])), format!("{alias} ran\n"));

    let head = "set -o pipefail; echo $#; wc -c <<'END'\n";
    let filler = "é\"$".repeat(((1 << 20) - head.len() - 4) / 4);
    assert_eq!(host.sh(&format!("{head}{filler}\nEND")), format!("0\n{}\n", filler.len() + 1));
}

#[test]
fn a_command_starts_from_a_clean_slate() {
    let mut host = Host::launch(&json!({ "full_control": true }), |envd| {
        envd.envs([
            ("KEPT", "1"),
            ("DROPPED", "1"),
            ("EIP_TOKEN", "1"),
            ("OTEL_SERVICE_NAME", "1"),
            ("PWD", "/stale"),
        ]);
    })
    .ready();
    let changes =
        json!({ "request": { "environment": { "set": { "ADDED": "1" }, "unset": ["DROPPED"] } } });
    let environment = stdout(&mut host, with(argv("env", &[]), changes));
    let has = |start: &str| environment.lines().any(|line| line.starts_with(start));
    assert!(has("KEPT=") && has("ADDED=") && has(&format!("PWD={}", host.local("").display())));
    assert!(!has("DROPPED") && !has("EIP_") && !has("A13N_") && !has("OTEL_SERVICE"));

    assert_eq!(host.sh("ls /proc/$$/fd; true"), "0\n1\n2\n");
    let masks = stdout(&mut host, argv("grep", &["-E", "^Sig(Ign|Blk)", "/proc/self/status"]));
    assert_eq!(masks.matches("\t0000000000000000").count(), 2, "{masks}");
    host.sh("read -a stat < /proc/$$/stat; [ ${stat[5]} = $$ ]");
    host.sh(&format!(
        "[ $(cat /proc/$$/oom_score_adj) -gt $(cat /proc/{}/oom_score_adj) ]",
        host.daemon.0.id()
    ));
}

#[test]
fn a_refusal_names_its_field_and_costs_no_capacity() {
    let mut host = session_with(json!({ "max_processes": 1 }));
    host.sh("echo '#!/no/such/interpreter' > orphan; chmod +x orphan");
    let missing = host.fails("shell.exec", argv("no-such-tool", &[]), "denied");
    assert_eq!([&missing["field"], &missing["safe_detail"]], ["executable_spec", "no-such-tool"]);
    assert_eq!(
        host.fails("shell.exec", request(":", json!({ "cwd": host.path("orphan") })), "denied")["field"],
        "cwd"
    );
    host.fails(
        "process.start",
        argv(host.local("orphan").to_str().unwrap(), &[]),
        "command_start_failed",
    );
    for (more, kind) in [
        (json!({ "environment": { "set": { "eip_x": "" } } }), "invalid_params"),
        (json!({ "environment": { "unset": ["A=B"] } }), "invalid_params"),
        (json!({ "command": { "script": "\0" } }), "invalid_params"),
        (json!({ "command": { "login": true } }), "invalid_params"),
        (json!({ "command": { "profile_id": "fish" } }), "unsupported"),
        (json!({ "limits": { "wall_time_ms": u64::MAX } }), "invalid_params"),
        (json!({ "limits": { "process_count": 5 } }), "unsupported"),
    ] {
        host.fails("shell.exec", request(":", more), kind);
    }
    host.start("cat");
    assert!(
        text(&host.fails("shell.exec", script(":"), "busy")["message"]).contains("max_processes")
    );
}

#[test]
fn the_status_tells_how_a_command_ended() {
    let mut host = session();
    for (params, phase, detail, outcome) in [
        (script("exit 200"), "exited", json!(200), "succeeded"),
        (script("kill -TERM 0"), "signaled", json!("terminate"), "succeeded"),
        (script("kill -RTMIN $$"), "signaled", Value::Null, "succeeded"),
        (
            request("sleep 600", json!({ "limits": { "wall_time_ms": 1 } })),
            "timed_out",
            Value::Null,
            "timed_out",
        ),
        (
            request("while :; do :; done", json!({ "limits": { "cpu_time_ms": 1 } })),
            "signaled",
            json!("kill"),
            "succeeded",
        ),
    ] {
        let result = host.ok("shell.exec", params);
        let status = &result["status"];
        let found = if phase == "exited" { &status["exit_code"] } else { &status["signal"] };
        assert_eq!(
            (text(&status["phase"]), found, text(&result["receipt"]["outcome"])),
            (phase.into(), &detail, outcome.into())
        );
        assert_eq!(status["cleanup"], "complete");
    }
    let greedy = request(
        "dd if=/dev/zero of=/dev/null bs=256M count=1",
        json!({ "limits": { "memory_bytes": 64 << 20 } }),
    );
    assert_eq!(host.ok("shell.exec", greedy)["status"]["exit_code"], 1);
}

#[test]
fn a_signal_reaches_the_group_and_does_not_escalate() {
    let mut host = session();
    let process = host.start("trap 'exit 9' INT; (echo ready; exec sleep 600)");
    host.first_output(&process);
    let signal = json!({ "handle": process["handle"], "signal": "interrupt" });
    assert_eq!(host.ok("process.signal", signal.clone())["accepted"], true);
    assert_eq!(host.finish(&process)["status"]["exit_code"], 9);
    assert_eq!(host.ok("process.signal", signal)["accepted"], false);
    assert_eq!(
        host.ok("process.kill", json!({ "handle": process["handle"] }))["process"]["status"]["exit_code"],
        9
    );
}

#[test]
fn every_advertised_command_can_run_at_once() {
    let mut host = session();
    assert_eq!(host.device["limits"]["max_processes"], 128);
    let processes: Vec<_> = (0..128).map(|_| host.start("exec cat")).collect();
    for process in &processes {
        host.ok("process.close_stdin", json!({ "handle": process["handle"] }));
        assert_eq!(host.finish(process)["status"]["exit_code"], 0);
    }
}

#[test]
fn initial_input_may_be_large_or_unread() {
    let mut host = session();
    let input = json!({ "initial_stdin": data(vec![b'x'; 3 << 20]) });
    assert_eq!(
        host.ok("shell.exec", request("cat", input.clone()))["output"]["stdout"]["produced_bytes"],
        3 << 20
    );
    assert_eq!(host.ok("shell.exec", request("true", input))["status"]["exit_code"], 0);
}

#[test]
fn writes_keep_their_order_and_their_limit() {
    let mut host = session();
    let start = request(
        "cat",
        json!({ "initial_stdin": data("1"), "keep_stdin_open": true, "limits": { "stdin_bytes": 4 } }),
    );
    let process = host.ok("process.start", start)["process"].take();
    let write = |text: &str, close| json!({ "handle": process["handle"], "data": data(text), "close_after_write": close });
    host.send("process.write_stdin", write("2", false));
    host.fails("process.write_stdin", write("345", false), "output_limit_exceeded");
    assert_eq!(host.ok("process.write_stdin", write("34", true))["stdin_open"], false);
    host.fails("process.write_stdin", write("", false), "conflict");
    assert_eq!(preview(&host.finish(&process)["output"]["stdout"]), "1234");
}

#[test]
fn a_blocked_write_reports_exactly_what_the_pipe_took() {
    let mut host = session();
    host.sh("mkfifo gate");
    let process = host.start("cat gate; wc -c");
    let write = json!({ "handle": process["handle"], "data": data(vec![0; 1 << 20]), "context": { "timeout_ms": 500 } });
    // On a slow machine, time may be up before the write has begun.
    let mut attempts = std::iter::repeat_with(|| host.call("process.write_stdin", write.clone()));
    let written = attempts.find(|reply| error_type(reply) != "timeout").unwrap()["result"].take();
    assert_eq!(written["stdin_open"], true);
    host.put("gate", "");
    host.ok("process.close_stdin", json!({ "handle": process["handle"] }));
    assert_eq!(
        preview(&host.finish(&process)["output"]["stdout"]),
        format!("{}\n", written["accepted_bytes"])
    );
}
