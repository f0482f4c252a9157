//! SIGKILL: to the daemon, and to its helpers.

use std::time::Duration;

use envd_client::ErrorType;
use envd_client::spec::types::TerminationReason;
use serde_json::json;

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite =>
        a_killed_daemon_tears_no_file_and_leaves_nothing,
        killing_a_keeper_costs_only_its_command,
        commands_start_again_after_the_keepers_parent_is_killed,
        clearing_the_spool_away_loses_only_what_was_in_it,
    );
}

/// Prints the id of a process that has its own session, no parent and no environment.
const ESCAPE: &str = "(setsid env -i sleep 600 > /dev/null 2>&1 & echo $!)";

async fn a_killed_daemon_tears_no_file_and_leaves_nothing() {
    let (scratch, mut seed) = (Scratch::new(json!({})), Seeded(4));
    // The first is written as text, and the second is uploaded.
    let files = [("text", 60_000), ("upload", 2_000_000)];
    let version = |number: u32, len| format!("{number:07}\n").repeat(len / 8);
    std::fs::write(scratch.join("work/.eip-stage-not-ours"), "").unwrap();
    let mut acknowledged = [0; 2];
    for (name, len) in files {
        std::fs::write(scratch.join("work").join(name), version(0, len)).unwrap();
    }
    for _ in 0..25 {
        let (mut daemon, session) = scratch.stdio("exec").await;
        assert_eq!(scratch.names("work"), [".eip-stage-not-ours", "text", "upload"]);
        assert_eq!(scratch.names("runtime/envd-spool"), [""; 0]);
        first_line(
            &session
                .shell(format!("printf %100000s >&2; {ESCAPE}; sleep 600"))
                .spawn()
                .await
                .unwrap(),
        )
        .await;
        let family = daemon.descendants();

        // So each round has a write that was answered, however soon the kill comes.
        for ((name, len), acknowledged) in files.into_iter().zip(&mut acknowledged) {
            *acknowledged += 1;
            session.write(name, version(*acknowledged, len)).await.unwrap();
        }
        let rewrite = async |(name, len): (&str, usize), acknowledged: &mut u32| {
            while session.write(name, version(*acknowledged + 1, len)).await.is_ok() {
                *acknowledged += 1;
            }
        };
        let [text, upload] = &mut acknowledged;
        tokio::join!(rewrite(files[0], text), rewrite(files[1], upload), async {
            tokio::time::sleep(Duration::from_micros(seed.below(100_000) as u64)).await;
            daemon.child.kill().await.unwrap();
        });
        for ((name, len), acknowledged) in files.into_iter().zip(&mut acknowledged) {
            let found = std::fs::read_to_string(scratch.join("work").join(name)).unwrap();
            *acknowledged += u32::from(found != version(*acknowledged, len));
            assert!(
                found == version(*acknowledged, len),
                "{name} is torn, or has lost an acknowledged write"
            );
        }
        eventually(|| family.iter().filter(|&&pid| is_alive(pid)).count(), |&alive| alive == 0)
            .await;
    }
}

async fn killing_a_keeper_costs_only_its_command() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio("exec").await;
    let bystander = session.command("cat").pipe_stdin().spawn().await.unwrap();
    let mut child = session
        .shell(format!("{ESCAPE}; read; kill -KILL $PPID; sleep 600"))
        .pipe_stdin()
        .spawn()
        .await
        .unwrap();
    let escaped = first_line(&child).await.parse().unwrap();
    child.stdin = None;
    assert_eq!(
        child.wait().await.unwrap().details().termination_reason,
        Some(TerminationReason::BackendLost)
    );
    eventually(|| is_alive(escaped), |&is_alive| !is_alive).await;
    assert_eq!(sh(&session, "kill -STOP $PPID; kill -TERM $PPID; echo alive").await, "alive\n");
    assert!(bystander.wait_with_output().await.unwrap().status.success());
}

async fn commands_start_again_after_the_keepers_parent_is_killed() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio("exec").await;
    sh(&session, "read -a stat < /proc/$PPID/stat; kill -KILL ${stat[3]}").await;
    // The first takes the idle keeper, so the second needs a new one.
    let _running = session.command("cat").pipe_stdin().spawn().await.unwrap();
    assert_eq!(sh(&session, "echo fresh").await, "fresh\n");
}

async fn clearing_the_spool_away_loses_only_what_was_in_it() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio("exec").await;
    let before = session.shell("printf %100000s").spawn().await.unwrap();
    before.wait().await.unwrap();
    sh(&session, "rm -r ../runtime").await;
    assert!(before.wait().await.unwrap().success());
    assert_eq!(
        before.wait_with_output().await.unwrap_err().error_type(),
        Some(ErrorType::ProviderUnavailable)
    );
    assert_eq!(sh(&session, "printf %100000s").await.len(), 100_000);
}
