//! Where a token, a script or a value must never show.

use std::os::unix::fs::MetadataExt;

use envd_client::{Device, Endpoint, Host};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite => the_token_reaches_no_log_error_child_or_file, a_token_in_a_variable_is_served_and_then_gone_from_it, a_malformed_message_is_not_quoted, a_file_of_hashes_rotates_the_token);
}

async fn the_token_reaches_no_log_error_child_or_file() {
    let (scratch, host) = (Scratch::new(json!({})), Host::new(token()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("ws://{}", listener.local_addr().unwrap());
    let app = axum::Router::new().fallback(host.route());
    tokio::spawn(async { axum::serve(listener, app).await });
    let dialling = Daemon::new(
        scratch.command("exec", &["dial", &url]).env("EIP_TOKEN", TOKEN).spawn().unwrap(),
    );
    let other = Scratch::new(json!({}));
    let (listening, address) = other.serve("exec").await;
    let sessions =
        [host.wait_for_any().await.open_session().await.unwrap(), over_http(&address).await];

    let wrong = Endpoint::http(
        format!("http://{address}"),
        "a-wrong-secret".parse::<envd_client::Token>().unwrap(),
    );
    let mut seen = format!("{wrong:?} {host:?} {sessions:?}");
    seen += &format!("{:?}", Device::connect(wrong).await.unwrap_err());
    for ((daemon, scratch), session) in
        [(dialling, scratch), (listening, other)].into_iter().zip(sessions)
    {
        seen += &sh(&session, "env; cat /proc/$PPID/environ # script-secret").await;
        seen += &session
            .command("absent")
            .env("KEY", "value-secret")
            .arg("argument-secret")
            .status()
            .await
            .unwrap_err()
            .to_string();
        seen += &std::fs::read_to_string(format!("/proc/{}/cmdline", daemon.pid)).unwrap();
        seen += &sh(&session, "cat ../state/* ../runtime/envd-staged").await;
        assert_eq!(std::fs::metadata(scratch.join("runtime")).unwrap().mode() & 0o777, 0o700);
        _ = tokio::process::Command::new("sh")
            .args(["-c", &format!("kill {}", daemon.pid)])
            .status()
            .await;
        seen += &String::from_utf8(daemon.child.wait_with_output().await.unwrap().stderr).unwrap();
    }
    assert!(
        seen.contains("PATH=")
            && seen.contains("connected to the host")
            && !seen.contains("-secret"),
        "{seen}"
    );
}

async fn a_token_in_a_variable_is_served_and_then_gone_from_it() {
    let scratch = Scratch::new(json!({}));
    let mut serve = scratch.command("exec", &["serve", "--listen", "127.0.0.1:0"]);
    let mut daemon =
        Daemon::new(serve.env("EIP_TOKEN", TOKEN).env("OTHER", "kept").spawn().unwrap());
    let mut lines = BufReader::new(daemon.child.stdout.take().unwrap()).lines();
    let line = lines.next_line().await.unwrap().unwrap();
    let session = over_http(line.split(' ').nth(2).unwrap().trim_end_matches('.')).await;
    assert_eq!(sh(&session, "echo $OTHER ${EIP_TOKEN-unset}").await, "kept unset\n");
    // Only root may still read it.
    let started_with = sh(&session, &format!("cat /proc/{}/environ; true", daemon.pid)).await;
    assert_eq!(started_with.contains("OTHER=kept"), nix::unistd::geteuid().is_root());
    assert!(!started_with.contains(TOKEN));
}

async fn a_file_of_hashes_rotates_the_token() {
    let scratch = Scratch::new(json!({}));
    let save = async |script: &str| {
        let mut shell = tokio::process::Command::new("sh");
        shell.args(["-c", script]).current_dir(scratch.join(""));
        assert!(shell.status().await.unwrap().success());
    };
    save("echo first | sha256sum > hashes").await;
    let arguments = ["serve", "--listen", "127.0.0.1:0", "--token-sha256-file", "hashes"];
    let mut daemon = scratch.command("exec", &arguments).spawn().unwrap();
    let mut lines = BufReader::new(daemon.stdout.take().unwrap()).lines();
    let line = lines.next_line().await.unwrap().unwrap();
    let url = format!("http://{}", line.split(' ').nth(2).unwrap().trim_end_matches('.'));
    let taken = async || {
        let mut taken = Vec::new();
        for name in ["unlisted", "first", "second"] {
            let token: envd_client::Token = name.parse().unwrap();
            match Device::connect(Endpoint::http(&url, token)).await {
                Ok(_) => taken.push(name),
                Err(error) => assert!(matches!(error, envd_client::Error::Unauthorized)),
            }
        }
        taken
    };
    assert_eq!(taken().await, ["first"]);
    save(r"printf '\n# The next one.\r\n' >> hashes; printf second | sha256sum >> hashes").await;
    assert_eq!(taken().await, ["first", "second"]);
    save("echo a-pasted-secret > hashes").await;
    assert_eq!(taken().await, ["first", "second"]);
    save("echo second | sha256sum > hashes").await;
    assert_eq!(taken().await, ["second"]);
    save("echo '# Revoked.' > hashes").await;
    assert_eq!(taken().await, [""; 0]);

    let warning = BufReader::new(daemon.stderr.take().unwrap()).lines().next_line().await;
    let warning = warning.unwrap().unwrap();
    assert!(warning.contains("line 1: a token's hash must") && !warning.contains("-secret"));
    assert!(!scratch.join("state/token").exists());
}

async fn a_malformed_message_is_not_quoted() {
    let scratch = Scratch::new(json!({}));
    let mut daemon = scratch.command("exec", &["stdio"]).spawn().unwrap();
    daemon.stdin.as_mut().unwrap().write_all(b"Content-Length: a-secret\r\n\r\n").await.unwrap();
    let log = String::from_utf8(daemon.wait_with_output().await.unwrap().stderr).unwrap();
    assert!(log.contains("Content-Length") && !log.contains("a-secret"), "{log}");
}
