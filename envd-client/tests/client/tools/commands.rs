//! `bash`, `shell` and jobs.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use eip_envd::Config;
use envd_client::tools::{Tool, Toolbox};
use serde_json::{Value, json};

use super::Agent;
use crate::rig::{Rig, Tether};

fn run(command: &str) -> Value {
    json!({ "command": command })
}

fn full_control_with(key: &str, value: Value) -> Config {
    Config::from_json(json!({ "full_control": true, key: value })).unwrap()
}

/// The name of the log, which is in the agent's own folder.
fn log_of(reply: &str) -> &str {
    reply.rsplit_once(": @/").unwrap().1.split(']').next().unwrap()
}

#[tokio::test]
async fn bash_keeps_the_tail_and_a_log() {
    let agent = Agent::new("true").await;
    let cases = [
        (json!({ "command": "true" }), "(no output)"),
        (
            json!({ "command": "echo a; echo b >&2; cat; exit 3" }),
            "!a\nb\n\n[Command exited with code 3]",
        ),
        (
            json!({ "command": "sleep 600", "timeout": 0.05 }),
            "!(no output)\n\n[Command timed out after 0.05 seconds]",
        ),
        (json!({ "command": "true", "timeout": -1 }), "!a time must be…"),
    ];
    agent.expect("bash", cases).await;
    let flood = agent.call("bash", json!({ "command": "seq 100000" })).await;
    assert!(flood.starts_with("98001\n"), "{flood:.100}");
    let log = log_of(&flood);
    agent.expect("read", [(json!({ "path": log, "offset": 77, "limit": 1 }), "77\n…")]).await;
    assert_eq!(agent.rig.get(log).lines().count(), 100_000);
}

#[tokio::test]
async fn a_dropped_call_ends_its_command() {
    let (agent, tether) = (Agent::new("true").await, Tether::new().await);
    // The lasting shell lives on, so it must not hold the tether itself.
    let command = format!("({})", tether.script());
    for tool in ["bash", "shell"] {
        let died = tokio::select! {
            reply = agent.call(tool, run(&command)) => panic!("{reply}"),
            died = tether.started() => died,
        };
        died.await;
    }
    assert_eq!(agent.toolbox.needs_recovery(), None);
}

#[tokio::test]
async fn the_further_tools_keep_state() {
    let agent = Agent::new("mkdir sub").await;
    agent
        .expect(
            "shell",
            [
                (json!({ "command": "cd sub; a=1" }), "(no output)"),
                (json!({ "command": "echo $a; pwd" }), "1\n@/sub"),
            ],
        )
        .await;
    for (tool, arguments, expected) in [
        (
            "job_start",
            json!({ "command": "read name; echo hi $name", "terminal": true }),
            "Started job 1.",
        ),
        ("job_input", json!({ "id": 1, "text": "you\r" }), "Sent 4 bytes."),
        (
            "job_output",
            json!({ "id": 1, "wait": 60 }),
            "you\nhi you\n\n[Command exited with code 0]",
        ),
        ("job_screen", json!({ "id": 1 }), "you\nhi you\n\n[Cursor at row 3, column 1]…"),
        ("job_start", json!({ "command": "sleep 600" }), "Started job 2."),
        ("job_kill", json!({ "id": 2 }), "Job 2 is over…"),
        ("job_kill", json!({ "id": 3 }), "!there is no job 3"),
    ] {
        agent.expect(tool, [(arguments, expected)]).await;
    }
}

#[tokio::test]
async fn a_log_stays_in_the_guest_is_private_and_goes_with_the_session() {
    let agent = Agent::new("true").await;
    // No page from the start or the middle is asked for. Base64 spells "a\n" so.
    agent.rig.relay.cut_at("YQphCmEKYQph");
    let mut logs = Vec::new();
    for tool in ["bash", "shell"] {
        let command = "seq 10000; yes a | head -c 3000000; seq 20000";
        let reply = agent.call(tool, run(command)).await;
        assert!(reply.starts_with("18001\n") && reply.contains("Full output"), "{reply:.200}");
        logs.push(agent.rig.local(log_of(&reply)));
    }
    assert!(!agent.rig.relay.has_cut());
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    for log in &logs {
        assert_eq!(std::fs::read_to_string(log).unwrap().lines().count(), 1_530_000);
        assert_eq!((mode(log), mode(log.parent().unwrap())), (0o600, 0o700));
    }
    agent.rig.session.close().await.unwrap();
    assert_eq!(agent.rig.local("").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn long_output_loses_its_oldest_part_and_never_its_command() {
    let limits = json!({ "max_output_bytes_per_stream": 200_000, "max_spool_bytes": 400_000 });
    let agent = Agent::with(full_control_with("limits", limits), "true").await;
    for _ in 0..3 {
        agent.call("bash", run("sleep 600 & seq 100000")).await;
    }
    agent.call("job_start", run("seq 100000")).await;
    for (tool, arguments) in [
        ("job_output", json!({ "id": 1, "wait": 60 })),
        ("bash", run("seq 100000")),
        ("shell", run("seq 100000")),
    ] {
        let reply = agent.call(tool, arguments).await;
        assert!(reply.starts_with("98001\n"), "{tool}: {reply:.200}");
        let kept = agent.rig.get(log_of(&reply));
        let note = format!("[The first {} bytes were not kept", 588_895 - kept.len());
        assert!(kept.ends_with("\n100000\n") && reply.contains(&note), "{tool}");
    }
}

#[tokio::test]
async fn output_is_shown_as_a_terminal_would_leave_it() {
    let agent = Agent::new("true").await;
    let command = r"printf '\033[33mwarning\033[m\n'; seq -f 'part %g' 90000 | tr '\n' '\r'; echo";
    for tool in ["bash", "shell"] {
        agent.expect(tool, [(run(command), "warning\npart 90000")]).await;
    }
}

#[tokio::test]
async fn a_script_is_in_no_arguments_and_no_trace_but_its_own() {
    let agent = Agent::new("true").await;
    let seen = r"cat /proc/$$/cmdline | tr '\0' ' ' | grep -c needle; env | grep -c needle; true";
    let long = format!("{seen} # {}\necho end", "é".repeat(200_000));
    for tool in ["bash", "shell"] {
        agent.expect(tool, [(run(seen), "0\n0"), (run(&long), "0\n0\nend")]).await;
    }
    let traces = [(run("PS4=; set -x"), "(no output)"), (run("echo hi"), "echo hi\nhi")];
    agent.expect("shell", traces).await;
}

#[tokio::test]
async fn the_editor_and_the_pager_return_unless_there_is_a_terminal() {
    let listed = json!(["TMPDIR", "GIT_EDITOR"]);
    for config in [Config::full_control(), full_control_with("allowed_variables", listed)] {
        let agent = Agent::with(config, "true").await;
        agent.rig.session.set_env("GIT_EDITOR", "vim");
        let command = "echo $GIT_EDITOR $EDITOR $GIT_PAGER";
        for tool in ["bash", "shell"] {
            agent.expect(tool, [(run(command), "true true cat")]).await;
        }
        agent.call("job_start", json!({ "command": "echo $GIT_EDITOR", "terminal": true })).await;
        agent.expect("job_output", [(json!({ "id": 1, "wait": 60 }), "vim\n…")]).await;
    }
}

#[tokio::test]
async fn commands_go_on_where_they_harm_nothing_after_their_folder_is_removed() {
    let mut agent = Agent::new("mkdir -p a/b; touch bystander").await;
    agent.toolbox = Toolbox::open(agent.rig.session.clone(), "a/b", Tool::ALL).await.unwrap();
    agent.call("bash", run("rm -r ../../a")).await;
    let moved = "gone\n\n[The working directory `@/a/b` is gone…";
    for tool in ["bash", "shell"] {
        agent.expect(tool, [(run("rm bystander 2> /dev/null || echo gone"), moved)]).await;
    }
    agent.call("bash", run("mkdir -p $TMPDIR/a/b")).await;
    agent.expect("bash", [(run("pwd; ls ../.."), "@/a/b\na\nbystander")]).await;
}

#[tokio::test]
async fn kill_gets_through_when_leftovers_fill_the_session() {
    let agent = Agent::with(Config::full_control().limit("max_processes", 3), "true").await;
    for _ in 0..3 {
        agent.expect("bash", [(run("sleep 600 & echo $! >> pids"), "(no output)")]).await;
    }
    agent.expect("job_start", [(run("true"), "!3 earlier commands have left processes…")]).await;
    agent.expect("shell", [(run("wc -l < pids"), "3")]).await;
    let crowded = "killed\n\n[Nothing of this command was left running: 3 earlier…";
    agent.expect("bash", [(run("kill $(cat pids) && echo killed"), crowded)]).await;
}

#[tokio::test]
async fn a_timeout_in_the_lasting_shell_ends_that_command_alone() {
    let links = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/bin/busybox", links.path().join("ash")).unwrap();
    let shells = [Path::new("/bin/bash"), Path::new("/bin/sh"), &links.path().join("ash")];
    // Busybox is tried too, where there is one.
    for shell in shells.into_iter().filter(|shell| shell.exists()) {
        let agent = Agent::with(full_control_with("default_shell", json!(shell)), "true").await;
        agent.call("shell", run("echo whole > file; kept=yes; sleep 600 & server=$!")).await;
        for command in [
            "sleep 600; kept=no\nkept=no",
            "while :; do :; done; kept=no",
            "f() { until false; do sleep 600 | cat; done; }; f; { kept=no; } > file",
        ] {
            let reply = agent.call("shell", json!({ "command": command, "timeout": 0.5 })).await;
            assert!(reply.ends_with("\n\n[Command timed out after 0.5 seconds]"), "{reply}");
            let after = run("kill -0 $server && cat file && echo $kept > file2 && cat file2");
            agent.expect("shell", [(after, "whole\nyes")]).await;
        }
    }
}

#[tokio::test]
async fn a_terminal_job_gets_its_answers_and_its_long_lines() {
    let agent = Agent::new("true").await;
    let command = r#"printf '\033[6n'; IFS= read -rsd R at; : > asked; read -r line; echo "${at#?} ${#line}" > got"#;
    agent.call("job_start", json!({ "command": command, "terminal": true })).await;
    agent.call("bash", run("until [ -e asked ]; do sleep 0.01; done")).await;
    let line = json!({ "id": 1, "text": "x".repeat(10_000) + "\r" });
    agent.expect("job_input", [(line, "Sent 10001 bytes.")]).await;
    agent.call("job_output", json!({ "id": 1, "wait": 60 })).await;
    assert_eq!(agent.rig.get("got"), "[1;1 10000\n");
}

#[tokio::test]
async fn a_command_whose_output_is_cut_off_is_said_to_have_run() {
    for tool in ["bash", "shell"] {
        let agent = Agent::new("true").await;
        agent.rig.relay.go_down();
        agent.rig.relay.cut_at("output.read");
        let reply = agent.call(tool, run("echo once >> ran; seq 20000; (exit 3)")).await;
        assert!(reply.starts_with("!The command ran, but"), "{reply}");
        assert!(
            reply.ends_with("[Command exited with code 3]") && agent.rig.get("ran") == "once\n"
        );
    }
}

#[tokio::test]
async fn a_daemon_without_the_later_methods_still_serves() {
    for [name, hidden] in
        [["x.output.save", "x.output.----"], ["x.process.explain", "x.process.-------"]]
    {
        let rig = Rig::lacking([name, hidden]).await;
        rig.session.set_env("TMPDIR", rig.local("").to_str().unwrap());
        let toolbox = Toolbox::open(rig.session.clone(), ".", Tool::ALL).await.unwrap();
        let agent = Agent { toolbox, rig };
        let reply = agent.call("shell", run("seq 20000 >&2")).await;
        assert_eq!(agent.rig.get(log_of(&reply)).lines().count(), 20_000);
        agent.call("job_start", json!({ "command": "cat > /dev/null", "terminal": true })).await;
        let sent = agent.call("job_input", json!({ "id": 1, "text": "x".repeat(5000) })).await;
        assert_eq!(sent.contains("may have cut"), name == "x.process.explain", "{sent}");
    }
}
