//! Commands that hang as they start, flood their terminal, or outlast their disk or their daemon.

use std::process::Stdio;
use std::time::Duration;

use envd_client::Session;
use envd_client::spec::types::Overflow;
use envd_client::tools::{Tool, Toolbox};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    let works = |program: &str, arguments: &[&str]| {
        let ran = std::process::Command::new(program).args(arguments).output();
        ran.is_ok_and(|ran| ran.status.success())
    };
    suite.add(
        "commands::a_full_disk_ends_only_what_must_be_kept_whole",
        works("unshare", &["-rm", "mount", "-t", "tmpfs", "none", "/tmp"]),
        a_full_disk_ends_only_what_must_be_kept_whole,
    );
    suite.add(
        "commands::a_command_that_hangs_as_it_starts_ends_and_never_runs",
        works("python3", &["-c", "import fcntl"]),
        a_command_that_hangs_as_it_starts_ends_and_never_runs,
    );
    cases!(suite =>
        a_terminal_that_is_slow_to_draw_holds_up_no_other_call,
        memory_does_not_follow_what_a_shell_or_a_terminal_prints,
        logs_go_when_the_daemon_is_killed,
    );
}

async fn a_full_disk_ends_only_what_must_be_kept_whole() {
    let scratch = Scratch::new(json!({}));
    let small = r#"mkdir runtime; exec unshare -rm sh -c 'mount -t tmpfs -o size=256k none runtime; exec "$@"' sh"#;
    let (_daemon, session) = scratch.stdio(small).await;
    let numbers: String = (1..=300_000).map(|number| format!("{number}\n")).collect();
    let counting = |overflow| session.shell("seq 300000").overflow(overflow).clone();
    // First each stream fills the disk itself, and then it finds the disk full.
    for filling in ["true", "cat /dev/zero > ../runtime/filler 2> /dev/null; true"] {
        sh(&session, filling).await;
        let paced = counting(Overflow::Pace).spawn().await.unwrap();
        assert!(paced.wait_with_output().await.unwrap().stdout == numbers.as_bytes());
        let newest = counting(Overflow::KeepNewest).output().await.unwrap();
        assert!(newest.status.success() && newest.stdout.len() >= 64 << 10);
        assert!(numbers.as_bytes().ends_with(&newest.stdout));
    }
    let whole = counting(Overflow::Kill).status().await.unwrap().to_string();
    assert!(whole.contains("the disk that holds") && whole.contains("No space left"), "{whole}");

    // These take all the memory that short output may have.
    for _ in 0..32 {
        _ = session.shell("printf %32768s").status().await;
    }
    assert_eq!(sh(&session, "echo in; rm ../runtime/filler").await, "in\n");
}

/// Makes every `execve` of a file wait, as a hung filesystem would, for the next 45 seconds.
async fn lease(path: &std::path::Path) -> Child {
    const HOLD: &str = "
import fcntl, os, signal, sys
signal.signal(signal.SIGIO, lambda *_: os.write(1, b'opening\\n'))
fcntl.fcntl(os.open(sys.argv[1], os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
os.write(1, b'held\\n')
sys.stdin.read()";
    let mut python = Command::new("python3");
    python.args(["-c", HOLD]).arg(path).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = python.kill_on_drop(true).spawn().unwrap();
    assert_eq!(said_by(&mut holder).await, "held\n");
    holder
}

async fn said_by(holder: &mut Child) -> String {
    let mut line = String::new();
    let stdout = holder.stdout.as_mut().unwrap();
    BufReader::with_capacity(1, stdout).read_line(&mut line).await.unwrap();
    line
}

async fn a_command_that_hangs_as_it_starts_ends_and_never_runs() {
    let scratch = Scratch::new(json!({}));
    let program = scratch.program("work/slow", "#!/bin/sh\n: > ran\n").await;
    for ending in ["timeout", "cancel", "close", "kill"] {
        let (mut daemon, session) = scratch.stdio("exec").await;
        let mut holder = lease(&program).await;
        let mut command = session.command("./slow");
        if ending == "timeout" {
            assert!(
                command.timeout(Duration::from_millis(200)).status().await.unwrap().timed_out()
            );
        } else {
            let mut starting = Box::pin(command.spawn());
            tokio::select! {
                started = &mut starting => panic!("{started:?}"),
                line = said_by(&mut holder) => assert_eq!(line, "opening\n"),
            }
            // The keepers' parent, a keeper, and the command.
            let tree = daemon.descendants();
            match ending {
                "cancel" => drop(starting),
                "close" => session.close().await.unwrap(),
                _ => daemon.child.kill().await.unwrap(),
            }
            let living = || tree.iter().filter(|&&pid| is_alive(pid)).count();
            eventually(living, |&living| living < tree.len()).await;
        }
        holder.kill().await.unwrap();
        assert_eq!(scratch.names("work"), ["slow"], "{ending}");
    }
}

async fn a_terminal_that_is_slow_to_draw_holds_up_no_other_call() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio("exec").await;
    let other = session.device().open_session().await.unwrap();
    // Each read of this takes seconds to draw, so a thousand calls in turn with it would never end.
    let script = r#": > begun; yes "$(printf '\033[65535@\033[65535L\033[2J')""#;
    let flood = session.shell(script).terminal(1000, 250).spawn().await.unwrap();
    eventually(|| scratch.names("work"), |names| !names.is_empty()).await;
    for _ in 0..1000 {
        other.stat(".").await.unwrap();
    }
    assert_eq!(flood.try_wait().await.unwrap(), None);
}

async fn toolbox(scratch: &Scratch, session: &Session) -> Toolbox {
    std::fs::create_dir(scratch.join("tmp")).unwrap();
    session.set_env("TMPDIR", scratch.join("tmp").to_str().unwrap());
    Toolbox::open(session.clone(), ".", Tool::ALL).await.unwrap()
}

async fn memory_does_not_follow_what_a_shell_or_a_terminal_prints() {
    let scratch = Scratch::new(json!({}));
    let (daemon, session) = scratch.stdio("exec").await;
    let toolbox = toolbox(&scratch, &session).await;
    let growth = daemon.growth(async {
        let command = "yes | head -c 100000000; echo last";
        let reply = toolbox.call("shell", json!({ "command": command })).await;
        assert!(reply.text.contains("y\nlast\n"), "{reply:?}");

        let unended_title = r"printf '\033]0;'; head -c 24000000 /dev/zero | tr '\0' x";
        let child = session.shell(unended_title).terminal(80, 24).spawn().await.unwrap();
        assert!(child.wait().await.unwrap().success());
        assert_eq!(child.stdout().read_u8().await.unwrap(), 0x1b);
    });
    assert!(growth.await < 12);
}

async fn logs_go_when_the_daemon_is_killed() {
    let scratch = Scratch::new(json!({}));
    let (mut daemon, session) = scratch.stdio("exec").await;
    let toolbox = toolbox(&scratch, &session).await;
    let reply = toolbox.call("bash", json!({ "command": "seq 100000" })).await;
    assert!(reply.text.contains("Full output") && scratch.names("tmp").len() == 1);
    daemon.child.kill().await.unwrap();
    eventually(|| scratch.names("tmp"), Vec::is_empty).await;
}
