//! Sessions as another user, on a daemon that is root.

use envd_client::spec::Method;
use envd_client::{Cause, ErrorType, MendingSession, Session};
use serde_json::json;

use crate::Suite;
use crate::rig::*;

/// The daemon gets accounts of its own, and a program that only root may run.
const WITH_OWN_ACCOUNTS: &str = r#"cp "$1" envd; shift; chmod 700 envd; chmod 755 .; chmod 777 work
echo root:x:0:0::/root:/bin/sh > passwd; echo root:x:0: > group; chmod 644 passwd group
exec unshare -m sh -c 'mount --bind passwd /etc/passwd && mount --bind group /etc/group && exec "$@"' - ./envd"#;

pub(crate) fn add(suite: &mut Suite) {
    let is_root = nix::unistd::geteuid().is_root();
    let can_mount = is_root && crate::boundary::can_confine();
    suite.add(
        "users::a_new_account_works_in_every_form",
        can_mount,
        a_new_account_works_in_every_form,
    );
    suite.add("users::the_entrypoint_runs_once", is_root, the_entrypoint_runs_once);
    suite.add("users::a_mended_session_keeps_its_user", is_root, a_mended_session_keeps_its_user);
    suite.add("users::no_right_is_widened", is_root, no_right_is_widened);
}

async fn a_new_account_works_in_every_form() {
    let scratch = Scratch::new(json!({}));
    let (daemon, root) = scratch.stdio(WITH_OWN_ACCOUNTS).await;
    let device = root.device();
    assert_eq!(device.open_session_as("ada").await.unwrap_err().cause(), Some(Cause::NotFound));
    let add = |file, lines: &str| {
        let old = std::fs::read_to_string(scratch.join(file)).unwrap();
        std::fs::write(scratch.join(file), old + lines).unwrap();
    };
    add("passwd", "ada:x:1500:1501::/home/ada:/bin/sh\n");
    add("group", "ada:x:1501:\nstaff:x:50:bob,ada\nother:x:60:adam\n");
    for (user, expected) in [
        ("ada", "1500 1501 50 /home/ada ada\n"),
        ("1500", "1500 1501 50 /home/ada ada\n"),
        ("ada:other", "1500 60 /home/ada ada\n"),
        ("1500:7", "1500 7 /home/ada ada\n"),
        ("1600", "1600 0 /\n"),
    ] {
        let session = device.open_session_as(user).await.unwrap();
        assert_eq!(sh(&session, "echo $(id -u) $(id -G) $HOME $USER").await, expected, "{user}");
        let capabilities = sh(&session, "grep -E 'Cap(Prm|Eff)' /proc/self/status | tr -s 0").await;
        assert_eq!(capabilities, "CapPrm:\t0\nCapEff:\t0\n");
        session.save(user, vec![0; 300_000]).await.unwrap();
        assert_eq!(
            session.shell(format!("cat {user}")).output().await.unwrap().stdout.len(),
            300_000
        );
        session.shell("sleep 600 &").keep_descendants().status().await.unwrap();
        session.close().await.unwrap();
        eventually(|| daemon.descendants(), Vec::is_empty).await;
    }
}

async fn the_entrypoint_runs_once() {
    let scratch = Scratch::new(json!({}));
    let script = r#"echo ran >> runs; export MADE=yes; exec "$@""#;
    scratch.configure(json!({ "entrypoint": ["/bin/sh", "-c", script, "-"] }));
    let (_daemon, root) = scratch.stdio("chmod 755 .; chmod 777 work; umask 0; exec").await;
    let session = root.device().open_session_as("65534").await.unwrap();
    assert_eq!(sh(&session, "echo $MADE; cat runs").await, "yes\nran\n");
}

async fn a_mended_session_keeps_its_user() {
    let scratch = Scratch::new(json!({}));
    scratch.configure(json!({ "audit_log": scratch.join("audit") }));
    let (_daemon, root) = scratch.stdio("chmod 755 .; exec").await;
    let opened = root.device().open_session_as("65534").await.unwrap();
    let attached = root.device().attach_session(opened.id()).await.unwrap();
    for session in [attached, root.device().open_session_as("65534").await.unwrap()] {
        let mending = MendingSession::from(session);
        mending.start_afresh().await.unwrap();
        assert_eq!(sh(&mending.session(), "id -u").await, "65534\n");
    }
    let audit = std::fs::read_to_string(scratch.join("audit")).unwrap();
    assert!(
        audit.lines().any(|line| line.contains(opened.id()) && line.contains(r#""user":"65534""#))
    );
}

async fn no_right_is_widened() {
    let refusal = async |session: &Session, user| {
        let error = session.device().open_session_as(user).await.unwrap_err();
        (error.error_type(), error.cause())
    };
    for execution in [
        json!({ "uid": 65534, "gid": 65534 }),
        json!({ "uid": 0, "gid": 0 }),
        json!({ "allow_sudo": false }),
    ] {
        let scratch = Scratch::new(json!({}));
        scratch.configure(json!({ "execution": execution }));
        let (_daemon, session) = scratch.stdio("chmod 755 .; exec").await;
        assert!(!session.device().offers(Method::XSessionOpen).await.unwrap());
        assert_eq!(refusal(&session, "0").await, (Some(ErrorType::Unsupported), None));
    }
    for launcher in
        [crate::boundary::AS_NOBODY, "exec setpriv --bounding-set -setuid --inh-caps -setuid"]
    {
        let scratch = Scratch::new(json!({}));
        let (_daemon, session) = scratch.stdio(launcher).await;
        let denied = (Some(ErrorType::Denied), Some(Cause::PermissionDenied));
        assert_eq!(refusal(&session, "1").await, denied);
    }

    let scratch = Scratch::new(json!({}));
    let folders = json!([{ "path": scratch.join("work"), "access": "read_write" }]);
    scratch.configure(json!({ "allowed_folders": folders }));
    let (_daemon, root) = scratch.stdio("chmod 755 .; exec").await;
    let session = root.device().open_session_as("65534").await.unwrap();
    session.stat(".").await.unwrap();
    assert_eq!(session.read("/etc/passwd").await.unwrap_err().cause(), Some(Cause::NotFound));
}
