//! Changing files among other daemons, commands, users and mounts.

use std::fs;
use std::os::unix::fs::MetadataExt;

use envd_client::spec::types::{FileWriteText, WriteMode};
use envd_client::tools::{Tool, Toolbox};
use envd_client::{ErrorType, Session};
use serde_json::json;

use crate::rig::*;
use crate::{Suite, cases};

/// Starts the daemon in a mount namespace of its own, where its commands may mount.
const OWN_MOUNTS: &str = "exec unshare --mount";
const AS_NOBODY: &str = "exec setpriv --reuid 65534 --regid 65534 --clear-groups";

/// Starts the daemon with a fault in one of its system calls.
fn traced(fault: &str) -> String {
    let call = fault.split(':').next().unwrap();
    format!("exec strace -f -o /dev/null -e trace={call} -e inject={fault}")
}

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite =>
        patches_through_several_daemons_all_land,
    );
    let works = |launcher: &str| {
        let probe =
            std::process::Command::new("sh").args(["-c", &format!("{launcher} true")]).output();
        probe.is_ok_and(|probe| probe.status.success())
    };
    let can_trace = works(&traced("fsync:error=EIO"));
    let can_confine = works(&format!("'{}' isolation probe &&", envd().display()));
    suite.add("saving::a_guarded_write_loses_nothing_that_a_command_wrote", can_trace, guard);
    suite.add("saving::an_archive_is_synced_before_the_reply", can_trace, archive_sync);
    suite.add("saving::part_of_an_append_is_rolled_back", can_trace, torn_append);
    suite.add("saving::a_killed_workers_file_is_swept", can_trace && can_confine, killed_worker);
    suite.add("saving::a_save_has_the_rights_of_a_redirection", works(AS_NOBODY), rights);
    suite.add("saving::a_mount_point_is_saved_in_place", works(OWN_MOUNTS), mount_point);
    suite.add("saving::a_folder_from_a_lower_layer_is_moved", works(OWN_MOUNTS), lower_layer);
}

async fn patches_through_several_daemons_all_land() {
    let shared = Scratch::new(json!({}));
    let file = shared.join("work/f");
    // With a second name, the file is written in place.
    for names in [["f", "f"], ["f", "twin"]] {
        fs::write(&file, (0..60).map(|line| format!("old {line};\n")).collect::<String>()).unwrap();
        if names[1] != "f" {
            fs::hard_link(&file, shared.join("work/twin")).unwrap();
        }
        let hosts = (0..4).map(async |host| {
            let scratch = Scratch::new(json!({}));
            let (_daemon, session) = scratch.stdio("exec").await;
            let tools = Toolbox::open(session, ".", &[Tool::Patch]).await.unwrap();
            let path = shared.join("work").join(names[host % 2]);
            for line in (host..60).step_by(4) {
                let edits = format!("<<<<<<< SEARCH\nold {line};\n=======\nnew\n>>>>>>> REPLACE");
                let reply = tools.call("patch", json!({ "path": path, "edits": edits })).await;
                assert!(!reply.is_error, "{}", reply.text);
            }
        });
        futures_util::future::join_all(hosts).await;
        assert_eq!(fs::read_to_string(&file).unwrap(), "new\n".repeat(60));
    }
    assert_eq!(shared.names("work"), ["f", "twin"]);
}

/// The command waits for the hidden name, which appears after the check. The exchange is held up.
async fn guard() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio(&traced("renameat2:delay_enter=500000")).await;
    for change in ["echo theirs >> f", "{ cat f; echo theirs; } > g; mv g f"] {
        fs::write(scratch.join("work/f"), "old\n").unwrap();
        let script =
            format!("until set -- .eip-*; [ -e $1 ] || ! grep -q old f; do :; done; {change}");
        let mut command = tokio::process::Command::new("sh");
        command.args(["-c", &script]).current_dir(scratch.join("work")).kill_on_drop(true);
        let mut command = command.spawn().unwrap();
        let expected = match session.replace("f", "old\n", "new\n").await {
            Err(error) if error.error_type() == Some(ErrorType::Conflict) => "old\ntheirs\n",
            saved => saved.map(|_| "new\ntheirs\n").unwrap(),
        };
        command.wait().await.unwrap();
        assert_eq!(fs::read_to_string(scratch.join("work/f")).unwrap(), expected, "{change}");
        assert_eq!(scratch.names("work"), ["f"]);
    }
}

/// A first start syncs the Device's id, which no fault is meant for.
async fn started_before() -> Scratch {
    let scratch = Scratch::new(json!({}));
    scratch.stdio("exec").await.0.child.kill().await.unwrap();
    scratch
}

async fn archive_sync() {
    for (files, call) in [(1, "fsync"), (100, "syncfs")] {
        let scratch = started_before().await;
        fs::create_dir(scratch.join("src")).unwrap();
        (0..files).for_each(|name| fs::write(scratch.join(&format!("src/{name}")), "").unwrap());
        let (_daemon, session) = scratch.stdio(&traced(&format!("{call}:error=EIO"))).await;
        let failure = session.folder_copy().upload(scratch.join("src"), ".").await.unwrap_err();
        assert!(failure.to_string().contains("I/O error"), "{failure}");
    }
}

async fn torn_append() {
    // What the file holds after the kill, and after the next start.
    let text = "x".repeat(10_000);
    let whole = format!("old\n{text}");
    for (left, expected) in [(&whole[..4096], "old\n"), (&whole, &whole), ("old\nx!", "old\nx!")] {
        let scratch = started_before().await;
        fs::write(scratch.join("work/f"), "old\n").unwrap();
        let (mut daemon, session) = scratch.stdio(&traced("fsync:signal=KILL")).await;
        let path = session.resolve("f").unwrap();
        session.call(FileWriteText::new(path, WriteMode::Append, text.clone())).await.unwrap_err();
        daemon.child.wait().await.unwrap();
        // No fault can be put in the middle of a write, so this stands for one.
        fs::write(scratch.join("work/f"), left).unwrap();
        let _next = scratch.stdio("exec").await;
        assert!(fs::read_to_string(scratch.join("work/f")).unwrap() == expected);
    }
}

async fn killed_worker() {
    let scratch = started_before().await;
    let grant = json!({ "path": scratch.join("work"), "access": "read_write" });
    scratch.configure(json!({ "sandbox": { "mode": "restricted", "grants": [grant] } }));
    let (_daemon, session) = scratch.stdio(&traced("fsync:signal=KILL")).await;
    let lost = session.write("f", "staged").await.unwrap_err();
    assert_eq!(lost.error_type(), Some(ErrorType::UnknownOutcome));
    assert_eq!(scratch.names("work"), [""; 0]);
}

async fn rights() {
    let scratch = Scratch::new(json!({}));
    let make =
        "chmod 777 . work; cd work; mkdir closed; echo old | tee frozen theirs shared closed/open
        chown 65534 frozen; chmod 444 frozen; chmod 666 shared closed/open";
    let made = tokio::process::Command::new("sh")
        .args(["-ec", make])
        .current_dir(scratch.join(""))
        .output();
    assert!(made.await.unwrap().status.success());
    // The build folder may be closed to that user.
    let launcher = format!("cp \"$1\" envd; shift; {AS_NOBODY} ./envd");
    let (_daemon, session) = scratch.stdio(&launcher).await;
    for name in ["frozen", "theirs", "closed/new"] {
        let refusal = session.save(name, "new\n").await.unwrap_err();
        assert!(refusal.to_string().contains(&format!("{name}: Permission denied")), "{refusal}");
    }
    assert!(session.replace("frozen", "old\n", "new\n").await.is_err());
    for name in ["shared", "closed/open"] {
        saves_both_ways(&session, name).await;
        assert_eq!(fs::metadata(scratch.join("work").join(name)).unwrap().uid(), 0);
    }
    // A read-only file is no obstacle to a folder copy that would not change it.
    fs::create_dir(scratch.join("src")).unwrap();
    for (name, content) in [("frozen", "old\n"), ("theirs", "new\n"), ("shared", "copied\n")] {
        fs::write(scratch.join("src").join(name), content).unwrap();
    }
    let refusal = session.folder_copy().upload(scratch.join("src"), ".").await.unwrap_err();
    assert!(refusal.to_string().contains("you may not write \"theirs\"; the rest"), "{refusal}");
    assert_eq!(session.read("shared").await.unwrap(), b"copied\n");
    assert_eq!(sh(&session, "cat frozen theirs; ls -A | wc -l").await, "old\nold\n4\n");
}

async fn saves_both_ways(session: &Session, name: &str) {
    session.save(name, "a longer text\n").await.unwrap();
    session.replace(name, "a longer text\n", "short\n").await.unwrap();
    assert_eq!(session.read(name).await.unwrap(), b"short\n");
}

async fn mount_point() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio(OWN_MOUNTS).await;
    sh(&session, "touch real point; mount --bind real point").await;
    saves_both_ways(&session, "point").await;
    assert_eq!(sh(&session, "cat real; ls -A").await, "short\npoint\nreal\n");
}

async fn lower_layer() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio(OWN_MOUNTS).await;
    let make = "set -e; mkdir m; mount -t tmpfs none m; cd m; mkdir -p low/d/sub up scratch all
        (cd low/d; echo a > sub/a; ln -s sub/a link; mkfifo pipe; chmod 750 sub; chown 7:8 sub; touch -t 200102030405 sub)
        mount -t overlay none -o lowerdir=low,upperdir=up,workdir=scratch,redirect_dir=off all";
    sh(&session, make).await;
    let list = async |folder| {
        sh(&session, &format!("cd m/{folder}; find . -printf '%p %y %m %U %Ts\n' | sort; cat link"))
            .await
    };
    session.rename("m/all/d", "m/all/moved").await.unwrap();
    assert_eq!(list("all/moved").await, list("low/d").await);
    assert_eq!(sh(&session, "ls -A m/all").await, "moved\n");
    let elsewhere = session.rename("m/all/moved", "out").await.unwrap_err();
    assert_eq!(elsewhere.error_type(), Some(ErrorType::Unsupported));
}
