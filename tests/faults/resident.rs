//! The daemon behind `envd attach`, when its disk is full or its folder is gone.

use envd_client::{Device, Endpoint, Session};
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::Child;

use crate::rig::*;
use crate::{Suite, cases};

/// Runs its arguments where `disk` is full. `$ALSO` names more folders on that disk.
const ON_A_FULL_DISK: &str = r#"mkdir disk; exec unshare -rm sh -c '
    mount -t tmpfs -o size=64k,nr_inodes=$INODES none disk; mount -t tmpfs none /dev/shm
    for folder in $ALSO; do mount --bind disk $folder; done
    cat /dev/zero > disk/filler 2> /dev/null; TMPDIR=$PWD/disk exec "$@"' sh"#;

pub(crate) fn add(suite: &mut Suite) {
    let can_mount = std::process::Command::new("unshare")
        .args(["-rm", "mount", "-t", "tmpfs", "none", "/dev/shm"])
        .output()
        .is_ok_and(|ran| ran.status.success());
    suite.add(
        "resident::a_full_disk_lets_one_in_or_is_named",
        can_mount,
        a_full_disk_lets_one_in_or_is_named,
    );
    cases!(suite => it_is_found_after_its_folder_is_removed, a_start_sweeps_only_what_no_daemon_holds, commands_end_when_their_host_falls_silent);
}

async fn attach(scratch: &Scratch, launcher: &str) -> (Child, Session) {
    let mut relay = scratch.command(launcher, &["attach", "--dir", "disk/cache"]).spawn().unwrap();
    let pipes = tokio::io::join(relay.stdout.take().unwrap(), relay.stdin.take().unwrap());
    let device = Device::connect(Endpoint::pipe(pipes)).await.unwrap();
    (relay, device.open_session().await.unwrap())
}

/// Its daemon leaves soon after its last Session.
fn scratch() -> Scratch {
    let scratch = Scratch::new(json!({}));
    scratch.configure(json!({ "disconnect_grace_ms": 1000 }));
    scratch
}

async fn a_full_disk_lets_one_in_or_is_named() {
    // No room for bytes, for a folder either, and on the spare disk either.
    for disk in ["INODES=99", "INODES=2", "INODES=99 ALSO=/dev/shm"] {
        let scratch = scratch();
        let (_relay, session) = attach(&scratch, &format!("export {disk}; {ON_A_FULL_DISK}")).await;
        let script = "rm ../disk/filler; echo freed > ../disk/note; cat ../disk/note";
        assert_eq!(sh(&session, script).await, "freed\n", "{disk}");
        session.close().await.unwrap();
    }
    let scratch = scratch();
    let launcher = format!("export INODES=2 ALSO=/dev/shm; {ON_A_FULL_DISK}");
    let mut relay = scratch.command(&launcher, &["attach", "--dir", "disk/cache"]).spawn().unwrap();
    let mut complaint = String::new();
    relay.stderr.take().unwrap().read_to_string(&mut complaint).await.unwrap();
    assert!(complaint.contains(r#"the disk that holds "disk/cache" is full"#), "{complaint}");
}

async fn it_is_found_after_its_folder_is_removed() {
    let scratch = scratch();
    let launcher = "mkdir -p tmp; TMPDIR=$PWD/tmp exec";
    let (_relay, first) = attach(&scratch, launcher).await;
    first.shell("sleep 600").spawn().await.unwrap();
    first.park().await.unwrap();
    for removed in ["disk", "tmp", "disk"] {
        std::fs::remove_dir_all(scratch.join(removed)).unwrap();
        let (_relay, later) = attach(&scratch, launcher).await;
        assert_eq!(later.device().id(), first.device().id());
        assert_eq!(sh(&later, "printf %100000s").await.len(), 100_000);
        later.close().await.unwrap();
    }
    let (_relay, last) = attach(&scratch, launcher).await;
    let parked = last.device().parked_sessions().await.unwrap().remove(0);
    assert_eq!(parked.processes().await.unwrap().len(), 1);
    parked.close().await.unwrap();
    last.close().await.unwrap();
}

async fn a_start_sweeps_only_what_no_daemon_holds() {
    let scratch = scratch();
    let launcher = "mkdir -p tmp; TMPDIR=$PWD/tmp exec";
    let (_relay, first) = attach(&scratch, launcher).await;
    let live =
        sh(&first, "cd ../tmp/.envd-spares-*; ls; mkdir killed; touch -d 2020-01-01 *").await;
    scratch.configure(json!({ "name": "another daemon" }));
    let (_relay, second) = attach(&scratch, launcher).await;
    let left = sh(&second, "ls ../tmp/.envd-spares-*").await;
    assert!(
        left.lines().count() == 2 && left.contains(&live) && !left.contains("killed"),
        "{left}"
    );
    first.close().await.unwrap();
    second.close().await.unwrap();
}

async fn commands_end_when_their_host_falls_silent() {
    let scratch = scratch();
    let mut relay =
        scratch.command("exec", &["attach", "--dir", ".", "--silence", "5"]).spawn().unwrap();
    let pipes = tokio::io::join(relay.stdout.take().unwrap(), relay.stdin.take().unwrap());
    let session =
        Device::connect(Endpoint::pipe(pipes)).await.unwrap().open_session().await.unwrap();
    sh(&session, "mkfifo alive").await;
    let _running = session.shell("{ sleep 100; echo outlived; } > alive").spawn().await.unwrap();
    // This blocks the host's only thread, with its pipes open, until the command has ended.
    assert_eq!(std::fs::read(scratch.join("work/alive")).unwrap(), b"");
    assert!(relay.wait().await.unwrap().success());
}
