//! Changing files among other daemons, commands, users and mounts.

use std::fs;
use std::os::unix::fs::MetadataExt;

use envd_client::tools::{Tool, Toolbox};
use envd_client::{ErrorType, Session};
use serde_json::json;

use crate::rig::*;
use crate::{Suite, cases};

/// Starts the daemon in a mount namespace of its own, where its commands may mount.
const OWN_MOUNTS: &str = "exec unshare --mount";
const AS_NOBODY: &str = "exec setpriv --reuid 65534 --regid 65534 --clear-groups";

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite =>
        patches_through_several_daemons_all_land,
        a_guarded_write_loses_nothing_that_a_command_wrote,
    );
    let works = |launcher| {
        let probe =
            std::process::Command::new("sh").args(["-c", &format!("{launcher} true")]).output();
        probe.is_ok_and(|probe| probe.status.success())
    };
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

/// The command waits for the hidden name, which appears after the check and just before the exchange.
async fn a_guarded_write_loses_nothing_that_a_command_wrote() {
    let scratch = Scratch::new(json!({}));
    let (_daemon, session) = scratch.stdio("exec").await;
    for change in ["echo theirs >> f", "{ cat f; echo theirs; } > g; mv g f"] {
        let script = format!(
            "echo ready; until set -- .eip-*; [ -e $1 ] || [ -e stop ]; do :; done; {change}"
        );
        for _ in 0..20 {
            sh(&session, "rm -f stop; echo old > f").await;
            let command = session.shell(&script).spawn().await.unwrap();
            first_line(&command).await;
            let saved = session.replace("f", "old\n", "new\n").await;
            assert!(
                saved
                    .as_ref()
                    .err()
                    .is_none_or(|error| error.error_type() == Some(ErrorType::Conflict))
            );
            session.write("stop", "").await.unwrap();
            command.wait().await.unwrap();
            assert!(sh(&session, "cat f").await.ends_with("\ntheirs\n"), "{change}: {saved:?}");
        }
    }
    assert_eq!(scratch.names("work"), ["f", "stop"]);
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
