//! A Session reaches only those of the host's Unix sockets that it was granted for writing.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use envd_client::Session;
use serde_json::json;

use super::restricted;
use crate::rig::*;

/// Prints 1 or 0 for a socket of its own, and then for each address.
const CONNECT: &str = r#"
import os, socket, sys
own = socket.socket(socket.AF_UNIX); own.bind(f"/tmp/own{os.getpid()}"); own.listen()
for address in [own.getsockname(), *sys.argv[1:]]:
    print(int(not socket.socket(socket.AF_UNIX).connect_ex(address.replace("@", "\0"))), end="")
"#;

async fn reached(session: &Session, addresses: &[&str]) -> String {
    let mut python = session.command("/usr/bin/python3");
    let output = python.args(["-c", CONNECT]).args(addresses.iter().copied()).output().await;
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// Anyone may connect to it.
fn listen(scratch: &Scratch, name: &str) -> UnixListener {
    let listener = UnixListener::bind(scratch.join(name)).unwrap();
    fs::set_permissions(scratch.join(name), std::os::unix::fs::PermissionsExt::from_mode(0o777))
        .unwrap();
    listener
}

fn listen_abstractly(scratch: &Scratch) -> (UnixListener, String) {
    let name = scratch.join("abstract").display().to_string();
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap());
    (listener.unwrap(), format!("@{name}"))
}

fn with_landlock(version: u8, launcher: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/faults/boundary/old_landlock.py");
    let through = format!("exec /usr/bin/python3 '{script}' {version}");
    launcher.replacen("exec", &through, 1)
}

pub(super) async fn a_socket_is_reached_only_in_a_grant_for_writing(launcher: &str) {
    for launcher in [launcher, &with_landlock(6, launcher)] {
        for (is_restricted, egress, expected) in
            [(true, "inherit", "1100"), (true, "deny", "1000"), (false, "deny", "1000")]
        {
            let scratch = restricted(json!({}));
            if !is_restricted {
                scratch.configure(json!({ "sandbox": { "mode": "disabled" } }));
            }
            scratch.configure(json!({ "egress": { "mode": egress } }));
            let _files = ["work/socket", "docs/socket"].map(|name| listen(&scratch, name));
            let (_listener, name) = listen_abstractly(&scratch);
            let (_daemon, session) = scratch.stdio(launcher).await;
            let reached = reached(&session, &["socket", "../docs/socket", &name]).await;
            assert_eq!(reached, expected, "{launcher}: {is_restricted}, {egress}");
        }
    }
}

pub(super) async fn an_old_kernel_covers_a_socket_again_and_refuses_what_it_cannot(launcher: &str) {
    let scratch = restricted(json!({}));
    let (_listener, name) = listen_abstractly(&scratch);
    let launcher = with_landlock(2, launcher);
    let refusal = scratch.command(&launcher, &["stdio"]).output().await.unwrap();
    let said = String::from_utf8_lossy(&refusal.stderr);
    assert!(refusal.status.code() == Some(1) && said.contains("--egress-mode"), "{said}");

    scratch.configure(json!({ "egress": { "mode": "deny" } }));
    let _first = listen(&scratch, "docs/socket");
    let (_daemon, session) = scratch.stdio(&launcher).await;
    fs::remove_file(scratch.join("docs/socket")).unwrap();
    let _restarted = listen(&scratch, "docs/socket");
    sh(&session, "until test -c ../docs/socket; do sleep .01; done").await;
    assert_eq!(reached(&session, &["../docs/socket", &name]).await, "100");
}
