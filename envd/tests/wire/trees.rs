//! A command's descendants are owned, whatever they do.

use std::io::Read;
use std::net::{TcpListener, TcpStream};

use serde_json::json;

use crate::rig::*;

/// Leaves a process that has its own session, no parent and no environment, and prints its pid.
const ESCAPE: &str = "(setsid env -i sleep 600 >/dev/null 2>&1 & echo $!)";

/// Starts a script after such an escape. The socket closes when the last process of the tree has died.
fn tethered(host: &mut Host, then: &str) -> (serde_json::Value, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let process = host.start(&format!("exec 3<>/dev/tcp/127.0.0.1/{port}; {ESCAPE}; {then}"));
    host.first_output(&process);
    let (tether, _) = listener.accept().unwrap();
    tether.set_read_timeout(Some(PATIENCE)).unwrap();
    (process, tether)
}

#[test]
fn what_a_command_leaves_behind_is_gone_before_the_answer() {
    let mut host = session();
    let bystander = host.start(&format!("{ESCAPE}; cat"));
    let spared = host.first_output(&bystander);
    for source in [ESCAPE, "nohup sleep 600 & echo $!", "setsid sleep 600 & echo $!"] {
        assert!(!exists(&host.sh(source)), "{source}");
    }
    assert!(exists(&spared));
    host.ok("process.kill", json!({ "handle": bystander["handle"] }));
    assert!(!exists(&spared));
}

#[test]
fn output_that_a_descendant_relays_after_the_exit_is_kept() {
    let mut host = session();
    // The relay prints only once the first process has gone.
    assert_eq!(host.sh("exec > >(tac); echo one; echo two"), "two\none\n");
}

#[test]
fn cancelling_an_exec_ends_its_tree_and_keeps_its_output() {
    let mut host = session();
    host.sh("mkfifo started");
    let running = host
        .send("shell.exec", named("long", script(&format!("{ESCAPE}; echo > started; sleep 600"))));
    host.get("started");
    host.ok("operation.cancel", json!({ "target_operation_id": "long" }));
    let result = host.reply(&running)["result"].take();
    assert_eq!(
        [&result["status"]["phase"], &result["receipt"]["outcome"]],
        ["cancelled", "cancelled"]
    );
    assert!(!exists(&preview(&result["output"]["stdout"])));
}

#[test]
fn nothing_outlives_a_daemon_that_is_killed() {
    let mut host = session();
    let (_, mut tether) = tethered(&mut host, "sleep 600");
    host.daemon.signal("KILL");
    assert_eq!(tether.read(&mut [0]).unwrap(), 0);
}

#[test]
fn killing_a_keeper_costs_only_its_command() {
    let mut host = session();
    let (process, mut tether) = tethered(&mut host, "read; kill -KILL $PPID; sleep 600");
    host.ok("process.close_stdin", json!({ "handle": process["handle"] }));
    assert_eq!(host.finish(&process)["status"]["termination_reason"], "backend_lost");
    assert_eq!(tether.read(&mut [0]).unwrap(), 0);
    assert_eq!(host.sh("kill -STOP $PPID; kill -TERM $PPID; echo alive"), "alive\n");
}

#[test]
fn commands_start_again_after_the_keepers_parent_is_killed() {
    let mut host = session();
    host.sh("read -a stat < /proc/$PPID/stat; kill -KILL ${stat[3]}");
    // The first takes the idle keeper, so the second needs a new one.
    host.start("cat");
    assert_eq!(host.sh("echo fresh"), "fresh\n");
}
