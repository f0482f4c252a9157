//! What holds whatever the provider.

use std::time::Duration;

use eip_providers::{Arrival, Category, Status};
use envd_client::spec::types::{FileFind, FileSearch, XWatchOpen};
use envd_client::tools::{Tool, Toolbox};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, Kind::OTHERS.into_iter().chain(Kind::GUESTS).chain([Kind::Ssh, Kind::Module, Kind::Kubernetes, Kind::Space]) =>
        files_and_commands_share_one_place,
        commands_stream_and_end,
        close_keeps_files,
        terminals_and_lasting_shells_work,
        folders_watches_and_guards_work,
        the_six_tools_work,
    );
    cases!(suite, Kind::OTHERS => close_ends_commands_and_nothing_is_destroyed);
    cases!(suite, Kind::GUESTS.into_iter().chain([Kind::Ssh, Kind::Kubernetes, Kind::Space]) => background_commands_outlive_close);
    cases!(suite, Kind::GUESTS.into_iter().chain([Kind::Kubernetes]) =>
        a_lost_state_is_found_and_a_stale_one_replaced,
        an_edited_spec_conflicts_and_can_still_be_destroyed,
        an_external_target_is_never_made_or_started,
    );
    cases!(suite, Kind::GUESTS => stop_resume_and_destroy);
}

async fn files_and_commands_share_one_place(rig: &mut Rig) {
    let entered = rig.enter().await;
    let session = entered.session();
    let bytes: Vec<u8> = (0..3_000_000_u32).map(|at| (at ^ at >> 11).to_le_bytes()[0]).collect();
    session.create_dir_all("a b").await.unwrap();
    session.write("a b/data", &bytes).await.unwrap();
    sh(session, "cp 'a b/data' copy; echo needle > 'a b/notes.txt'").await;
    assert!(session.read("copy").await.unwrap() == bytes);
    assert!(session.command("cat").arg("copy").output().await.unwrap().stdout == bytes);
    let here = session.resolve(".").unwrap();
    let found = session.find(FileFind::new(here.clone(), "**/*.txt".into())).all().await.unwrap();
    assert_eq!(found[0].relative_path, "a b/notes.txt");
    let search = FileSearch {
        include_pattern: "**/*.txt".into(),
        ..FileSearch::new(here, "needle".into(), envd_client::spec::types::SearchMode::Literal, 80)
    };
    assert_eq!(session.search(search).all().await.unwrap().len(), 1);
    entered.check_ready().await.unwrap();
    entered.close().await.unwrap();
}

async fn commands_stream_and_end(rig: &mut Rig) {
    let entered = rig.enter().await;
    let session = entered.session();
    let failed = session
        .shell("echo \"$GIVEN\" >&2; exit 9")
        .env("GIVEN", "$(it's text)")
        .output()
        .await
        .unwrap();
    assert_eq!((failed.status.code(), &failed.stderr[..]), (Some(9), &b"$(it's text)\n"[..]));
    assert!(
        session
            .shell("sleep 600")
            .timeout(Duration::from_millis(50))
            .status()
            .await
            .unwrap()
            .timed_out()
    );
    let mut cat = session.command("cat").pipe_stdin().spawn().await.unwrap();
    cat.stdin.as_mut().unwrap().write_all(b"echo\n").await.unwrap();
    assert_eq!(first_line(&cat).await, "echo");
    assert!(!cat.kill().await.unwrap().success());
    entered.close().await.unwrap();
}

async fn terminals_and_lasting_shells_work(rig: &mut Rig) {
    let (entered, minute) = (rig.enter().await, Duration::from_secs(60));
    let (session, shell) = (entered.session(), entered.session().lasting_shell("main"));
    shell.run("mkdir sub; cd sub; twice() { echo $1$1; }", minute).await.unwrap();
    assert_ne!(shell.run("echo 'open", minute).await.unwrap().exit_code, Some(0));
    let ran = shell.run("twice ${PWD##*/}; head -c 100000 /dev/zero >&2", minute).await.unwrap();
    assert_eq!(
        (&ran.stdout[..], ran.stderr.len(), ran.state_lost),
        (&b"subsub\n"[..], 100_000, false)
    );
    shell.close().await.unwrap();

    let mut child = session.shell("read word; stty size").terminal(30, 4).spawn().await.unwrap();
    child.resize(31, 5).await.unwrap();
    child.stdin.as_mut().unwrap().write_all(b"typed\r").await.unwrap();
    child.wait().await.unwrap();
    assert_eq!(child.screen(Duration::ZERO).await.unwrap().lines[..2], ["typed", "5 31"]);
    let served = session
        .shell("echo out; echo err >&2; sleep 600 &")
        .merge_stderr()
        .keep_descendants()
        .output()
        .await
        .unwrap();
    assert_eq!(served.stdout, b"out\nerr\n");
    session.close().await.unwrap();
}

async fn folders_watches_and_guards_work(rig: &mut Rig) {
    let entered = rig.enter().await;
    let session = entered.session();
    let mut watch = session.watch(XWatchOpen::new(session.resolve(".").unwrap())).await.unwrap();
    std::fs::create_dir_all(rig.path("sent/inner")).unwrap();
    std::fs::write(rig.path("sent/inner/f"), "one").unwrap();
    assert_eq!(session.folder_copy().upload(rig.path("sent"), "tree").await.unwrap(), 0);
    while !watch
        .next()
        .await
        .unwrap()
        .changes
        .iter()
        .any(|change| change.relative_path == "tree/inner/f")
    {}
    session.replace("tree/inner/f", "one", "two").await.unwrap();
    assert_eq!(
        session.replace("tree/inner/f", "one", "three").await.unwrap_err().error_type(),
        Some(envd_client::ErrorType::Conflict)
    );
    session.folder_copy().download("tree", rig.path("back")).await.unwrap();
    assert_eq!(std::fs::read(rig.path("back/inner/f")).unwrap(), b"two");
    drop(watch);
    entered.close().await.unwrap();
}

async fn the_six_tools_work(rig: &mut Rig) {
    let entered = rig.enter().await;
    let toolbox = Toolbox::open(entered.session().clone(), ".", Tool::STANDARD).await.unwrap();
    let script = format!("echo $((6 * 9))\n{}", "# more than fits in one argument\n".repeat(5000));
    let edits = "<<<<<<< SEARCH\n* 9\n=======\n* 7\n>>>>>>> REPLACE";
    for (tool, arguments, ending) in [
        ("write", json!({ "path": "new/sum.sh", "content": script }), "/new/sum.sh."),
        ("patch", json!({ "path": "new/sum.sh", "edits": edits }), "/new/sum.sh."),
        ("bash", json!({ "command": "sh new/sum.sh" }), "42"),
        ("bash", json!({ "command": script }), "54"),
        (
            "read",
            json!({ "path": "new/sum.sh", "offset": 5001 }),
            "# more than fits in one argument",
        ),
        ("find", json!({ "pattern": "**/*.SH" }), "\nnew/sum.sh"),
        ("grep", json!({ "pattern": r"\d" }), "\nnew/sum.sh:1:echo $((6 * 7))"),
    ] {
        let reply = toolbox.call(tool, arguments).await;
        assert!(!reply.is_error && reply.text.ends_with(ending), "{tool}: {}", reply.text);
    }
    entered.close().await.unwrap();
}

async fn close_keeps_files(rig: &mut Rig) {
    let first = rig.enter().await;
    first.session().write("kept", "yes").await.unwrap();
    let (session, state) = (first.session().clone(), first.state());
    first.close().await.unwrap();
    assert!(session.stat("kept").await.is_err());
    let second = rig.enter().await;
    assert_eq!((second.arrival(), second.state()), (Arrival::Found, state));
    assert_eq!(second.session().read("kept").await.unwrap(), b"yes");
    assert!(second.session().device().parked_sessions().await.unwrap().is_empty());
    second.close().await.unwrap();
}

async fn close_ends_commands_and_nothing_is_destroyed(rig: &mut Rig) {
    let entered = rig.enter().await;
    let pid = first_line(
        &entered.session().shell("touch made; echo $$; sleep 600").spawn().await.unwrap(),
    )
    .await;
    assert_eq!(entered.keep_alive(Duration::from_secs(60)).await.unwrap(), None);
    entered.close().await.unwrap();
    assert!(!std::fs::exists(format!("/proc/{pid}")).unwrap());
    let is_remote = matches!(rig.kind, Kind::Http | Kind::WebSocket);
    assert_eq!(
        rig.environment().destroy().await.err().map(|error| error.category()),
        is_remote.then_some(Category::Unsupported)
    );
    let left: Vec<_> = std::fs::read_dir(rig.path("work"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert_eq!(left, ["made"]);
}

async fn background_commands_outlive_close(rig: &mut Rig) {
    const SCRIPT: &str = "echo before; cat gate";
    let first = rig.enter().await;
    sh(first.session(), "mkfifo gate").await;
    first.session().shell(SCRIPT).spawn().await.unwrap();
    first.close().await.unwrap();

    let second = rig.enter().await;
    let [parked] = &second.session().device().parked_sessions().await.unwrap()[..] else {
        panic!("one is parked")
    };
    let [process] = &parked.processes().await.unwrap()[..] else { panic!("one is running") };
    assert_eq!(process.command_line, SCRIPT);
    sh(second.session(), "echo after > gate").await;
    let output = parked.child(&process.handle).await.unwrap().wait_with_output().await.unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"before\nafter\n"[..]));
    second.close().await.unwrap();
}

async fn stop_resume_and_destroy(rig: &mut Rig) {
    let status = async || rig.environment().reconcile().await.unwrap();
    rig.environment().stop().await.unwrap();
    assert_eq!(status().await, Status::Absent);
    let first = rig.enter().await;
    assert_eq!((first.arrival(), status().await), (Arrival::Created, Status::Running));
    first.session().write("kept", "yes").await.unwrap();
    first.close().await.unwrap();
    for _ in 0..2 {
        rig.environment().stop().await.unwrap();
        assert_eq!(status().await, Status::Stopped);
    }
    let second = rig.enter().await;
    assert_eq!(
        (second.arrival(), &*sh(second.session(), "cat kept").await),
        (Arrival::Resumed, "yes")
    );
    second.close().await.unwrap();
    for _ in 0..2 {
        rig.environment().destroy().await.unwrap();
        assert_eq!((status().await, rig.options.state.get()), (Status::Absent, None));
    }
}

async fn a_lost_state_is_found_and_a_stale_one_replaced(rig: &mut Rig) {
    rig.enter().await.close().await.unwrap();
    let state = rig.options.state.get();
    rig.lose_state();
    assert_eq!(rig.environment().reconcile().await.unwrap(), Status::Running);
    assert_eq!(rig.options.state.get(), state);

    rig.environment().destroy().await.unwrap();
    rig.options.state.set(state.clone()).unwrap();
    let entered = rig.enter().await;
    assert!(entered.arrival() == Arrival::Replaced && entered.state() != state);
    entered.close().await.unwrap();
}

async fn an_edited_spec_conflicts_and_can_still_be_destroyed(rig: &mut Rig) {
    rig.enter().await.close().await.unwrap();
    let saved = rig.options.state.clone();
    rig.configuration["environment"] = json!({ "EDITED": "1" });
    assert_eq!(rig.refusal().await.code(), "provider_target_conflict");
    rig.lose_state();
    assert_eq!(rig.refusal().await.code(), "provider_target_conflict");
    assert_eq!(rig.environment().destroy().await.unwrap_err().code(), "provider_target_conflict");
    rig.options.state = saved;
    rig.environment().destroy().await.unwrap();
    let entered = rig.enter().await;
    assert_eq!(sh(entered.session(), "echo $EDITED").await, "1\n");
    entered.close().await.unwrap();
}

async fn an_external_target_is_never_made_or_started(rig: &mut Rig) {
    rig.options.is_external = true;
    assert_eq!(rig.refusal().await.code(), "provider_target_missing");
    rig.options.is_external = false;
    rig.enter().await.close().await.unwrap();

    let own_id = rig.options.environment_id.clone();
    rig.options.environment_id += "-borrower";
    assert_eq!(rig.refusal().await.code(), "provider_target_conflict");
    rig.options.is_external = true;
    rig.enter().await.close().await.unwrap();
    // A Pod cannot be stopped.
    if rig.kind != Kind::Kubernetes {
        rig.environment().stop().await.unwrap();
        assert_eq!(rig.refusal().await.code(), "provider_target_stopped");
    }
    rig.options.environment_id = own_id;
}
