//! Identity, sandbox and network, under a daemon of root's and one of an ordinary user's.

mod checkouts;
mod guards;
mod sockets;

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::Duration;

use envd_client::spec::types::{DirectoryList, XWatchOpen};
use envd_client::{ErrorType, Session};
use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use self::guards::{
    a_guard_comes_back_when_the_host_replaces_its_file, a_new_repository_is_disarmed,
    an_unguarded_path_is_writable_and_no_other, ordinary_git_work_goes_on,
    the_last_sandbox_takes_the_placeholders_away, what_git_would_run_is_read_only,
};
use self::sockets::{
    a_socket_is_reached_only_in_a_grant_for_writing,
    an_old_kernel_covers_a_socket_again_and_refuses_what_it_cannot,
};
use crate::Suite;
use crate::rig::*;

const NOBODY: u32 = 65534;
/// The daemon is copied, since that user may not be able to reach it.
pub(crate) const AS_NOBODY: &str = r#"cp "$1" envd; shift; chown -R 65534:65534 .; exec setpriv --reuid 65534 --regid 65534 --clear-groups ./envd"#;

/// The machine is asked, and not the daemon, whose fault would otherwise skip every case.
pub(crate) fn can_confine() -> bool {
    let mut unshare = std::process::Command::new("unshare");
    unshare.args(["-Urmpf", "true"]).output().is_ok_and(|ran| ran.status.success())
}

pub(crate) fn add(suite: &mut Suite) {
    let is_root = fs::metadata("/proc/self").unwrap().uid() == 0;
    let can_confine = can_confine();
    let as_user = if is_root { AS_NOBODY } else { "exec" };
    macro_rules! add {
        ($user:literal, $launcher:expr, $can_run:expr => $($case:ident),+) => {
            $(suite.add(concat!("boundary::", $user, "::", stringify!($case)), $can_run, async move || $case($launcher).await);)+
        };
    }
    macro_rules! add_for_both {
        ($($case:ident),+) => {
            add!("root", "exec", can_confine && is_root => $($case),+);
            add!("user", as_user, can_confine => $($case),+);
        };
    }
    macro_rules! add_through_eip {
        ($($case:ident),+) => {
            $(suite.add(concat!("boundary::checkouts::", stringify!($case)), can_confine, checkouts::$case);)+
        };
    }
    add_through_eip!(
        commits_have_the_users_name_in_a_worktree_and_a_submodule,
        the_users_own_list_of_what_to_ignore_holds,
        what_is_hidden_cannot_be_read_or_moved_into_view,
        a_failure_names_the_flag_that_then_mends_it
    );
    add_for_both!(
        only_the_grants_are_in_reach,
        ordinary_tools_work,
        the_kernel_refuses_the_ways_out,
        deny_leaves_only_its_own_loopback,
        sixty_four_sessions_share_the_limits,
        a_killed_worker_costs_only_its_session,
        a_killed_daemon_leaves_nothing,
        a_stopped_worker_does_not_outlive_the_daemon,
        a_replaced_grant_is_not_granted,
        a_moved_token_stays_hidden,
        a_replaced_token_stays_hidden,
        what_git_would_run_is_read_only,
        ordinary_git_work_goes_on,
        a_new_repository_is_disarmed,
        the_last_sandbox_takes_the_placeholders_away,
        a_guard_comes_back_when_the_host_replaces_its_file,
        an_unguarded_path_is_writable_and_no_other,
        a_socket_is_reached_only_in_a_grant_for_writing,
        an_old_kernel_covers_a_socket_again_and_refuses_what_it_cannot,
        finished_parked_work_gives_way,
        what_cannot_be_enforced_stops_the_start
    );
    add!("root", "exec", can_confine && is_root => another_identity_governs_files_and_commands);
    add!("user", as_user, can_confine => a_process_count_is_enforced_where_it_is_offered);
}

/// With `work` granted for writing, `docs` for reading, and `outside` not at all.
fn restricted(limits: serde_json::Value) -> Scratch {
    let scratch = Scratch::new(limits);
    for folder in ["work", "docs", "outside"] {
        fs::create_dir_all(scratch.join(folder)).unwrap();
        fs::write(scratch.join(folder).join("note"), folder).unwrap();
    }
    let grants = [("work", "read_write"), ("docs", "read_only")]
        .map(|(name, access)| json!({ "path": scratch.join(name), "access": access }));
    scratch.configure(json!({ "sandbox": { "mode": "restricted", "grants": grants } }));
    scratch
}

async fn sh(session: &Session, script: &str) -> String {
    let output = session.shell(script).output().await.unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn all_fail(session: &Session, scripts: &[&str]) {
    for script in scripts {
        let code = session.shell(*script).status().await.unwrap().code();
        assert!(!matches!(code, Some(0 | 127)), "{script} gave {code:?}");
    }
}

async fn only_the_grants_are_in_reach(launcher: &str) {
    let scratch = restricted(json!({}));
    symlink("../outside", scratch.join("work/out")).unwrap();
    let (_daemon, address) = scratch.serve(launcher).await;
    let (session, other) = (over_http(&address).await, over_http(&address).await);
    assert_eq!(session.read("../docs/note").await.unwrap(), b"docs");
    for path in [
        "../outside/note",
        "out/note",
        "../token",
        "../config.json",
        "/proc/1/environ",
        "/etc/shadow",
    ] {
        assert!(
            session.read(path).await.is_err_and(|error| error.error_type().is_some()),
            "{path}"
        );
    }
    for path in ["../docs/note", "../docs/new", "../beside", "out/new", "/top", "/usr/new"] {
        let refusal = session.write(path, "x").await.unwrap_err().error_type();
        assert!(
            matches!(refusal, Some(ErrorType::Denied | ErrorType::NotFoundOrDenied)),
            "{path}: {refusal:?}"
        );
    }
    all_fail(
        &session,
        &["cat out/note", "chmod 600 ../docs/note", "touch ../docs/note", "rm ../docs/note"],
    )
    .await;
    let (device, outside) = (session.device().descriptor(), session.resolve("../outside").unwrap());
    let list = |path| {
        session.device().call(DirectoryList::new(
            device.device_id.clone(),
            device.generation,
            path,
            10,
        ))
    };
    assert_eq!(list(session.resolve("..").unwrap().path).await.unwrap().entries.len(), 2);
    assert!(
        list(outside.path.clone()).await.is_err()
            && session.watch(XWatchOpen::new(outside)).await.is_err()
    );
    assert!(session.folder_copy().download("../outside", scratch.join("copy")).await.is_err());
    assert!(
        session.device().open_session_in(scratch.join("outside").to_str().unwrap()).await.is_err()
    );

    session.write("/tmp/own", "by a call").await.unwrap();
    assert_eq!(
        sh(&session, "cat $TMPDIR/own; mkdir -p ~/$(yes a/ | head -3000 | tr -d '\\n'); chmod 0 ~/a/a; echo kept > kept").await,
        "by a call"
    );
    all_fail(&other, &["test -e /tmp/own", "test -e ~/a"]).await;
    session.close().await.unwrap();
    other.close().await.unwrap();
    assert_eq!(fs::read(scratch.join("work/kept")).unwrap(), b"kept\n");
    eventually(|| scratch.names("runtime/envd-spool"), Vec::is_empty).await;
}

async fn ordinary_tools_work(launcher: &str) {
    let scratch = restricted(json!({}));
    let (_daemon, session) = scratch.stdio(&format!("export SECRET=1; {launcher}")).await;
    let script = r#"set -e; export PATH=/usr/bin:/bin
        echo 'int main() { return 0; }' > m.c; cc m.c; ./a.out; mkdir d; mv a.out d; ln d/a.out again
        python3 -c 'import multiprocessing, ssl; print(multiprocessing.Pool(2).map(abs, [-1]))'
        git init -q r; git -C r -c user.name=T -c user.email=t@example.com commit -qm. --allow-empty
        awk '{ print $1 }' <(echo two) > /dev/stdout; echo ${SECRET-unseen}"#;
    assert_eq!(sh(&session, script).await, "[1]\ntwo\nunseen\n");
    assert_eq!(
        session.shell("tty").terminal(80, 24).output().await.unwrap().stdout,
        b"/dev/pts/0\r\n"
    );
    assert_eq!(sh(&session, "head -c 3000000 /dev/zero").await.len(), 3_000_000);
    let scores = sh(&session, "cat /proc/self/oom_score_adj /proc/2/oom_score_adj").await;
    let scores: Vec<i32> = scores.lines().map(|score| score.parse().unwrap()).collect();
    assert!(scores[0] > scores[1], "{scores:?}");
}

async fn the_kernel_refuses_the_ways_out(launcher: &str) {
    let scratch = restricted(json!({}));
    let (daemon, session) = scratch.stdio(launcher).await;
    assert_eq!(
        sh(&session, "grep -E 'CapEff|CapBnd|NoNewPrivs' /proc/self/status | cut -f2 | tr -s 0")
            .await,
        "0\n0\n1\n"
    );
    let unusual_socket =
        "/usr/bin/python3 -c 'import socket; socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)'";
    let see_the_daemon = format!("kill -0 {}", daemon.pid);
    let ways = [
        "unshare -U true",
        "mount -t tmpfs none /tmp",
        "test -w /proc/sys/kernel/core_pattern",
        "chmod 666 /dev/null",
        "ls /proc/2/fd/0/",
        "cat /proc/1/exe",
    ];
    all_fail(&session, &[&ways[..], &[unusual_socket, &see_the_daemon]].concat()).await;
    assert_eq!(sh(&session, "kill -9 1; echo on").await, "on\n");
}

async fn deny_leaves_only_its_own_loopback(launcher: &str) {
    for scratch in [restricted(json!({})), Scratch::new(json!({}))] {
        scratch.configure(json!({ "egress": { "mode": "deny" } }));
        let (_daemon, address) = scratch.serve(launcher).await;
        let session = over_http(&address).await;
        let dial = format!("echo > /dev/tcp/{}", address.replace(':', "/"));
        all_fail(
            &session,
            &[
                &dial,
                "cat ../token",
                "cat ../config.json",
                "unshare -U true",
                "test -w /proc/sys/kernel/core_pattern",
            ],
        )
        .await;
        assert!(session.read("/proc/self/cwd/token").await.is_err());
        let serve = "import socket; s = socket.create_server(('127.0.0.1', 8080)); print(flush=True); s.accept()[0].send(b'hi\\n')";
        let server = session.command("/usr/bin/python3").args(["-c", serve]).spawn().await.unwrap();
        BufReader::new(server.stdout()).lines().next_line().await.unwrap();
        let mut tunnel = BufReader::new(session.connect(8080).await.unwrap()).lines();
        assert_eq!(tunnel.next_line().await.unwrap().unwrap(), "hi");
    }
}

async fn a_moved_token_stays_hidden(launcher: &str) {
    let scratch = Scratch::new(json!({}));
    scratch.configure(json!({ "egress": { "mode": "deny" } }));
    let (_daemon, address) = scratch
        .serve(&format!("mkdir work/a; mv token work/a; ln -s work/a/token; {launcher}"))
        .await;
    sh(&over_http(&address).await, "mv a b; mkdir a; touch a/token").await;
    all_fail(&over_http(&address).await, &["cat b/token"]).await;
}

async fn a_replaced_token_stays_hidden(launcher: &str) {
    // The Session's own /tmp would hide a token there.
    let elsewhere = tempfile::tempdir_in("/var/tmp").unwrap();
    fs::write(elsewhere.path().join("other"), "seen").unwrap();
    for is_worked_in in [false, true] {
        let scratch = Scratch::new(json!({}));
        scratch.configure(json!({ "egress": { "mode": "deny" } }));
        let folder = if is_worked_in { scratch.join("work") } else { elsewhere.path().into() };
        let token = folder.join("token");
        let place = format!("mv token {token:?}; ln -s {token:?} token; chmod 755 {folder:?}");
        let (_daemon, address) = scratch.serve(&format!("{place}; {launcher}")).await;
        let session = over_http(&address).await;
        let draft = token.with_extension("new");
        fs::write(&draft, "next").unwrap();
        if !is_worked_in {
            all_fail(&session, &[&format!("cat {draft:?}")]).await;
            assert_eq!(sh(&session, &format!("cat {:?}", folder.join("other"))).await, "seen");
        }
        fs::rename(draft, &token).unwrap();
        if is_worked_in {
            sh(&session, "touch new && until test -c token; do sleep .01; done").await;
        }
        all_fail(&session, &[&format!("cat {token:?}")]).await;
    }
}

async fn finished_parked_work_gives_way(launcher: &str) {
    let scratch = restricted(json!({ "max_device_spool_bytes": 4 << 20 }));
    let (_daemon, address) = scratch.serve(launcher).await;
    for round in 1..=6 {
        let session = over_http(&address).await;
        let child = session.shell("head -c 1000000 /dev/zero").spawn().await.unwrap();
        assert!(child.wait().await.unwrap().success(), "{round}");
        session.park().await.unwrap();
        eventually(|| scratch.names("runtime/envd-spool").len(), |&workers| workers <= 3).await;
    }
}

async fn sixty_four_sessions_share_the_limits(launcher: &str) {
    let scratch = restricted(json!({ "max_device_processes": 64 }));
    let (_daemon, first) = scratch.stdio(launcher).await;
    let sessions =
        join_all((0..64).map(async |_| first.device().open_session().await.unwrap())).await;
    join_all(
        sessions.iter().map(async |session| session.shell("sleep 600").spawn().await.unwrap()),
    )
    .await;
    assert_eq!(first.shell("true").spawn().await.unwrap_err().error_type(), Some(ErrorType::Busy));
    first.write("count", "").await.unwrap();
    // Each adds one byte to what it has read, so a lost turn would show.
    let additions = sessions[..8].iter().map(async |session| {
        loop {
            let old = session.read("count").await.unwrap();
            if session.replace("count", &old, [&old[..], b"x"].concat()).await.is_ok() {
                break;
            }
        }
    });
    join_all(additions).await;
    sessions[0].close().await.unwrap();
    assert_eq!(sh(&first, "cat count").await, "xxxxxxxx");
}

fn signal_worker(daemon: &Daemon, signal: Signal) {
    let is_engine = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.contains(&format!("NSpid:\t{pid}\t2\n")))
    };
    let engine = daemon.descendants().into_iter().find(is_engine).unwrap();
    kill(Pid::from_raw(engine.try_into().unwrap()), signal).unwrap();
}

async fn a_stopped_worker_does_not_outlive_the_daemon(launcher: &str) {
    let scratch = restricted(json!({}));
    let (mut daemon, session) = scratch.stdio(launcher).await;
    let child = session.shell("echo; exec sleep 600").spawn().await.unwrap();
    first_line(&child).await;
    let tree = daemon.descendants();
    signal_worker(&daemon, Signal::SIGSTOP);
    kill(Pid::from_raw(daemon.child.id().unwrap().try_into().unwrap()), Signal::SIGTERM).unwrap();
    daemon.child.wait().await.unwrap();
    eventually(|| tree.iter().filter(|&&pid| is_alive(pid)).count(), |&alive| alive == 0).await;
}

async fn a_killed_worker_costs_only_its_session(launcher: &str) {
    let scratch = restricted(json!({ "max_device_processes": 1 }));
    let (daemon, session) = scratch.stdio(launcher).await;
    let killing = async {
        eventually(|| scratch.join("work/started").exists(), |&started| started).await;
        signal_worker(&daemon, Signal::SIGKILL);
    };
    let command = session.shell("touch started; sleep 600");
    let (ran, ()) = tokio::join!(command.status(), killing);
    assert_eq!(ran.unwrap_err().error_type(), Some(ErrorType::UnknownOutcome));
    assert_eq!(sh(&session.device().open_session().await.unwrap(), "echo again").await, "again\n");
}

async fn a_killed_daemon_leaves_nothing(launcher: &str) {
    let scratch = restricted(json!({}));
    let (mut daemon, session) = scratch.stdio(launcher).await;
    let child = session.shell("setsid sleep 600 & echo; wait").spawn().await.unwrap();
    BufReader::new(child.stdout()).lines().next_line().await.unwrap();
    let tree = daemon.descendants();
    daemon.child.kill().await.unwrap();
    eventually(|| tree.iter().filter(|&&pid| is_alive(pid)).count(), |&alive| alive == 0).await;
}

async fn a_replaced_grant_is_not_granted(launcher: &str) {
    let scratch = restricted(json!({}));
    let (_daemon, session) = scratch.stdio(launcher).await;
    fs::remove_dir_all(scratch.join("docs")).unwrap();
    symlink("outside", scratch.join("docs")).unwrap();
    let refusal = session.device().open_session().await.unwrap_err().to_string();
    assert!(refusal.contains("has been replaced"), "{refusal}");
}

async fn what_cannot_be_enforced_stops_the_start(launcher: &str) {
    let scratch = restricted(json!({}));
    let grant =
        |path| json!({ "mode": "restricted", "grants": [{ "path": path, "access": "read_only" }] });
    for (sandbox, cause) in [
        (grant(scratch.join("work").parent().unwrap().to_owned()), "would be in reach"),
        (grant("/usr/share".into()), "above or below /usr"),
    ] {
        scratch.configure(json!({ "sandbox": sandbox }));
        let output = scratch
            .command(launcher, &["stdio"])
            .stdin(std::process::Stdio::null())
            .output()
            .await
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(cause), "{said}");
    }
    // A sandbox is a place where no namespace can be made.
    let scratch = restricted(json!({}));
    let (_daemon, session) = scratch.stdio(&format!(r#"cp "$1" work/inner; {launcher}"#)).await;
    let output = session.shell("./inner stdio --egress-mode deny").output().await.unwrap();
    assert!(
        output.status.code() == Some(1)
            && String::from_utf8_lossy(&output.stderr).contains("cannot make namespaces")
    );
}

async fn another_identity_governs_files_and_commands(launcher: &str) {
    for scratch in [restricted(json!({})), Scratch::new(json!({}))] {
        scratch.configure(json!({ "execution": { "uid": NOBODY, "gid": NOBODY } }));
        let (_daemon, session) = scratch
            .stdio(&format!(
                "chmod 755 .; chown 65534 work; umask 077; touch work/roots; {launcher}"
            ))
            .await;
        session.write("by-call", "").await.unwrap();
        let script = "id -G; echo $USER; stat -c %u:%g by-call; grep CapEff /proc/self/status | tr -s 0; head -c 200000 /dev/zero >&2";
        assert_eq!(sh(&session, script).await, "65534\nnobody\n65534:65534\nCapEff:\t0\n");
        assert_eq!(session.read("roots").await.unwrap_err().error_type(), Some(ErrorType::Denied));
    }
}

async fn a_process_count_is_enforced_where_it_is_offered(launcher: &str) {
    const FORK: &str = "import os, signal\ntry:\n  for n in range(9): os.fork() or signal.pause()\nexcept OSError: print(n)";
    for (scratch, is_offered) in [(Scratch::new(json!({})), true), (restricted(json!({})), false)] {
        let (_daemon, session) = scratch.stdio(launcher).await;
        assert_eq!(session.descriptor().execution_features.process_count_limit, is_offered);
        let mut python = session.command("/usr/bin/python3");
        match python
            .args(["-uc", FORK])
            .process_limit(4)
            .timeout(Duration::from_secs(60))
            .output()
            .await
        {
            Ok(output) => assert_eq!((is_offered, &output.stdout[..]), (true, &b"3\n"[..])),
            Err(error) => {
                assert_eq!((is_offered, error.error_type()), (false, Some(ErrorType::Unsupported)))
            }
        }
    }
}
