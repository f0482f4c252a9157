//! `eip-conformance` on our daemon, launched and running.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    for carrier in ["stdio", "http", "websocket"] {
        suite.add(
            format_args!("conformance::every_level_holds_over_{carrier}"),
            true,
            async move || every_level_holds(carrier, "true").await,
        );
        suite.add(
            format_args!("conformance::and_through_workers_over_{carrier}"),
            true,
            async move || every_level_holds(carrier, "false").await,
        );
    }
    for upstream in ["stdio", "http"] {
        suite.add(
            format_args!("conformance::and_through_a_relay_to_{upstream}"),
            true,
            async move || every_level_holds_through_a_relay(upstream).await,
        );
    }
    suite.add(
        "conformance::gvisor_costs_only_what_it_lacks",
        has_gvisor(),
        gvisor_costs_only_what_it_lacks,
    );
    for shell in ["busybox", "dash"] {
        suite.add(format_args!("conformance::the_scripts_run_on_{shell}"), true, async move || {
            the_scripts_run_on(shell).await
        });
    }
    cases!(suite => random_calls_fit_the_model, our_client_keeps_every_rule, https_needs_a_trusted_certificate);
    cases!(suite => a_listening_daemon_is_left_as_it_was, a_dialling_daemon_is_left_as_it_was, what_is_no_daemon_is_refused);
}

pub(crate) fn tool() -> Command {
    let mut tool = Command::new(env!("CARGO_BIN_EXE_eip-conformance"));
    tool.arg("--json").stdout(Stdio::piped()).kill_on_drop(true);
    tool
}

pub(crate) fn with_outcome(output: &std::process::Output, outcome: &str) -> Vec<Value> {
    let lines = String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect::<Vec<Value>>();
    lines.into_iter().filter(|line| line["outcome"] == outcome).collect()
}

pub(crate) fn assert_passed(output: &std::process::Output, at_least: usize) {
    assert!(
        output.status.success(),
        "{:#}\n{}",
        json!(with_outcome(output, "failed")),
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(with_outcome(output, "passed").len() >= at_least);
}

/// Forbidding sudo puts each Session in a worker, and withdraws `x.session.open`. A case sees no more of it.
async fn every_level_holds(carrier: &str, allows_sudo: &str) {
    let (scratch, mut tool) = (Scratch::new(json!({})), tool());
    let launcher = format!("#!/bin/sh\nexec {:?} --allow-sudo {allows_sudo} \"$@\"", envd());
    tool.arg("--daemon")
        .arg(scratch.program("launcher", &launcher).await)
        .args(["--strict", "--timeout", "60", "--carrier", carrier, "--junit"])
        .arg(scratch.join("report.xml"));
    // The cases that wait out a silence run once, on the carrier that has them all.
    if (carrier, allows_sudo) == ("websocket", "true") {
        tool.arg("--slow");
    }
    let output = tool.output().await.unwrap();
    assert_passed(&output, 120);
    // A skip for any other reason would hide a method or a setting that has gone missing.
    let excuses = [
        // The tests of the desktop turn it on, and allow no skip.
        "`computer.describe`",
        "--slow",
        "only a WebSocket",
        "HTTP keeps no",
        "HTTP has no",
        "this machine has no ::1",
        "`x.session.park`",
    ];
    let skipped = with_outcome(&output, "skipped");
    let mut excuses = excuses[..excuses.len() - usize::from(carrier != "stdio")].to_vec();
    excuses.extend((allows_sudo == "false").then_some("`x.session.open`"));
    excuses.extend((!nix::unistd::geteuid().is_root()).then_some("only root"));
    assert!(
        skipped.iter().all(|case| excuses
            .iter()
            .any(|excuse| case["reason"].as_str().unwrap().contains(excuse))),
        "{skipped:#?}"
    );
    assert_eq!(
        std::fs::read_to_string(scratch.join("report.xml")).unwrap().matches("<skipped ").count(),
        skipped.len()
    );
}

async fn every_level_holds_through_a_relay(upstream: &str) {
    const TO_HTTP: &str = r#"
        export A13N_ENVD_TRANSPORT=http A13N_ENVD_HTTP_BIND=127.0.0.1:0 A13N_ENVD_HTTP_PLAINTEXT_SCOPE=loopback
        export A13N_ENVD_HTTP_CREDENTIAL_FILE=$(realpath ../token)
        rm -f ../log-pipe; mkfifo ../log-pipe
        setpriv --pdeathsig TERM "$programs/envd" "$@" 2> ../log-pipe > /dev/null &
        exec 3< ../log-pipe; read -r said <&3
        [[ $said =~ 127.0.0.1:[0-9]+ ]] || { echo "$said" >&2; exit 1; }
        exec "$programs/eip" --on "http://$BASH_REMATCH" --token-file ../token stdio"#;
    const TO_STDIO: &str = r#"exec "$programs/eip" --on "stdio:${programs@Q}/envd ${*@Q}" stdio"#;
    let (scratch, mut tool) = (Scratch::new(json!({})), tool());
    let script = if upstream == "http" { TO_HTTP } else { TO_STDIO };
    let launcher = format!("#!/bin/bash\nprograms={:?}\n{script}", eip_testing::programs());
    tool.arg("--daemon").arg(scratch.program("launcher", &launcher).await);
    tool.args(["--strict", "--timeout", "60", "--carrier", "stdio"]);
    if upstream == "http" {
        // HTTP has one status for every reset, so the relay can only say *cancelled*.
        std::fs::write(scratch.join("known"), "a transfer that expires says so").unwrap();
        tool.arg("--expect-failures").arg(scratch.join("known"));
    }
    assert_passed(&tool.output().await.unwrap(), 190);
}

/// The other runs have bash. Busybox brings all of the tools as well.
async fn the_scripts_run_on(shell: &str) {
    let (scratch, mut tool) = (Scratch::new(json!({})), tool());
    let mut path = scratch.join("work/sh");
    if shell == "busybox" {
        let mut install = Command::new("/bin/busybox");
        assert!(
            install
                .args(["--install", "-s"])
                .arg(scratch.join("work"))
                .status()
                .await
                .unwrap()
                .success()
        );
        tool.env("PATH", scratch.join("work"));
    } else {
        path = "/bin/dash".into();
    }
    tool.args([
        "--strict",
        "--timeout",
        "60",
        "--carrier",
        "stdio",
        "--require",
        "core,files,commands",
    ]);
    tool.arg("--daemon").arg(envd()).args(["--", "--config-json"]);
    tool.arg(json!({ "default_shell": path }).to_string());
    assert_passed(&tool.output().await.unwrap(), 160);
}

async fn random_calls_fit_the_model() {
    let mut tool = tool();
    tool.args(["--random", "20", "--timeout", "60", "--daemon"]).arg(envd());
    assert_passed(&tool.output().await.unwrap(), 60);
}

async fn our_client_keeps_every_rule() {
    let mut tool = tool();
    tool.args(["--strict", "--timeout", "60", "--client"])
        .arg(envd().with_file_name("examples/tasks"));
    assert_passed(&tool.output().await.unwrap(), 17);
    let output = tool.args(["--carrier", "stdio", "CLI-3"]).output().await.unwrap();
    assert_eq!(with_outcome(&output, "skipped")[0]["reason"], "it needs the carrier http");
    assert_eq!(output.status.code(), Some(1));
}

async fn https_needs_a_trusted_certificate() {
    let scratch = Scratch::new(json!({}));
    scratch.make_certificate().await;
    let launcher = r#"with_tls() { exec "$@" --tls-cert cert.pem --tls-key key.pem; }; with_tls"#;
    let (_daemon, address) = scratch.serve(launcher).await;
    let url = format!("https://{}", address.rsplit('/').next().unwrap());
    let mut tool = on_running_daemon(&scratch);
    tool.args(["--url", &url, "transfers"]);
    let refused = tool.output().await.unwrap();
    assert_eq!(refused.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("certificate"), "{refused:?}");
    assert_passed(&tool.arg("--ca-file").arg(scratch.join("cert.pem")).output().await.unwrap(), 5);
}

const GVISOR: [&str; 4] = ["--network=none", "--ignore-cgroups", "--platform=ptrace", "do"];

fn has_gvisor() -> bool {
    let trial = std::process::Command::new("runsc").args(GVISOR).arg("true").output();
    trial.is_ok_and(|trial| trial.status.success())
}

/// Debian's gVisor is from 2022. It has no subreapers, no `/dev/tty` and no SIGWINCH.
async fn gvisor_costs_only_what_it_lacks() {
    let scratch = Scratch::new(json!({}));
    // Its `statx` refuses a flag that GNU's `ls` passes.
    std::os::unix::fs::symlink("/bin/busybox", scratch.join("ls")).unwrap();
    let sandboxed = |program: &std::path::Path| {
        let mut runsc = Command::new("runsc");
        runsc.arg("--root").arg(scratch.join("runsc")).args(GVISOR).arg(program);
        runsc.env("PATH", format!("{}:/usr/bin:/bin", scratch.join("").display()));
        runsc.kill_on_drop(true);
        runsc
    };
    let mut tool = sandboxed(env!("CARGO_BIN_EXE_eip-conformance").as_ref());
    tool.args(["--json", "--timeout", "40", "--carrier", "stdio", "--daemon"]).arg(envd());
    // Not the watches, whose flood takes minutes there.
    tool.args(["--exclude", "WCH"]);
    let output = tool.output().await.unwrap();
    assert_passed(&output, 140);
    let failed = with_outcome(&output, "failed");
    let lacks = ["END-4", "TTY-1", "TTY-2"];
    assert!(
        failed.iter().all(|case| lacks.iter().any(|rule| case["rule"] == *rule)),
        "{failed:#?}"
    );

    let info = sandboxed(&envd().with_file_name("eip")).arg("info").output().await.unwrap();
    assert_eq!(
        String::from_utf8_lossy(&info.stdout).contains("no subreapers"),
        failed.iter().any(|case| case["rule"] == "END-4")
    );
}

fn on_running_daemon(scratch: &Scratch) -> Command {
    let mut tool = tool();
    tool.args(["--strict", "--timeout", "60", "--token-file"])
        .arg(scratch.join("token"))
        .arg("--scratch")
        .arg(scratch.join("work"));
    tool
}

async fn assert_left_as_it_was(scratch: &Scratch, daemon: &Daemon) {
    assert_eq!([scratch.names("work"), scratch.names("runtime/envd-spool")], [[""; 0]; 2]);
    let is_command = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|name| !name.starts_with("envd"))
    };
    eventually(|| daemon.descendants().into_iter().filter(is_command).count(), |&count| count == 0)
        .await;
}

async fn a_listening_daemon_is_left_as_it_was() {
    let scratch = Scratch::new(json!({}));
    let (daemon, address) = scratch.serve("exec").await;
    assert_passed(
        &on_running_daemon(&scratch)
            .args(["--url", &format!("http://{address}")])
            .output()
            .await
            .unwrap(),
        90,
    );
    assert_left_as_it_was(&scratch, &daemon).await;
}

async fn a_dialling_daemon_is_left_as_it_was() {
    let scratch = Scratch::new(json!({}));
    // Each case waits for the daemon to dial again, so these are a sample.
    let mut tool = on_running_daemon(&scratch)
        .args(["--listen", "127.0.0.1:0", "SES", "LED", "FRM", "WS"])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line =
        BufReader::new(tool.stderr.as_mut().unwrap()).lines().next_line().await.unwrap().unwrap();
    let daemon = Daemon::new(
        scratch
            .command("exec", &["dial", line.rsplit(' ').next().unwrap(), "--token-file", "token"])
            .spawn()
            .unwrap(),
    );
    assert_passed(&tool.wait_with_output().await.unwrap(), 25);
    assert_left_as_it_was(&scratch, &daemon).await;
}

async fn what_is_no_daemon_is_refused() {
    let scratch = Scratch::new(json!({}));
    let mut programs = vec!["/bin/true".into(), scratch.join("absent")];
    for (name, body) in
        [("echoes", "exec cat"), ("is-silent", "exec sleep 600"), ("babbles", "exec yes")]
    {
        programs.push(scratch.program(name, &format!("#!/bin/sh\n{body}")).await);
    }
    for program in programs {
        let output =
            tool().arg("--daemon").arg(&program).args(["--timeout", "2"]).output().await.unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{program:?}");
    }
}
