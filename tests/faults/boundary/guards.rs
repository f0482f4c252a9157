//! A sandbox leaves nothing that the host would run unasked.

use std::fs;

use envd_client::ErrorType;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{all_fail, restricted};
use crate::rig::*;

const GIT: &str = "set -e; export GIT_CONFIG_COUNT=4 \
    GIT_CONFIG_KEY_0=user.name GIT_CONFIG_VALUE_0=T GIT_CONFIG_KEY_1=user.email GIT_CONFIG_VALUE_1=t@example.com \
    GIT_CONFIG_KEY_2=safe.directory GIT_CONFIG_VALUE_2='*' GIT_CONFIG_KEY_3=protocol.file.allow GIT_CONFIG_VALUE_3=always";
const REPOSITORY: &str = "git init -qb main; git add .; git commit -qm first";

/// Runs a script in `work`, outside the sandbox.
fn on_host(scratch: &Scratch, script: &str) -> String {
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &format!("{GIT}; {script}")]).current_dir(scratch.join("work"));
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(super) async fn what_git_would_run_is_read_only(launcher: &str) {
    let scratch = restricted(json!({}));
    on_host(&scratch, &format!("cd ../outside; {REPOSITORY}"));
    on_host(
        &scratch,
        &format!(
            "{REPOSITORY}; git submodule -q add ../outside lib/sub; git worktree add -q tree
            git init -q deep/er; rm -r deep/er/.git/hooks; git init -q --bare remote.git
            mkdir -p tools deep/.eip; touch tools/check tools/real; ln -s real tools/link
            ln -s ../../tools/check .git/hooks/pre-push
            git config core.hooksPath absent/hooks; git config include.path ../tools/link
            git config includeIf.onbranch:later.path ../tools/later
            printf '[core]\\nhooksPath = mine' > ../user-config"
        ),
    );
    let before = on_host(&scratch, "find . | sort");
    let launcher = format!("export GIT_CONFIG_GLOBAL=$PWD/user-config; {launcher}");
    let (_daemon, session) = scratch.stdio(&launcher).await;
    for path in [
        ".git/config",
        ".git/config.worktree",
        ".git/commondir",
        ".git/hooks/pre-commit",
        ".git/modules/lib/sub/config",
        ".git/modules/lib/sub/hooks/pre-commit",
        ".git/worktrees/tree/commondir",
        ".git/worktrees/tree/config.worktree",
        "lib/sub/.git",
        "tree/.git",
        "deep/er/.git/config",
        "deep/er/.git/hooks/pre-commit",
        "remote.git/hooks/update",
        "tools/check",
        "tools/link",
        "tools/later",
        "absent/hooks/pre-commit",
        "tree/absent/hooks/pre-commit",
        "mine/pre-commit",
        ".eip/environments/py.toml",
        "deep/.eip/new",
    ] {
        let write = format!("mkdir -p $(dirname {path}) && echo >> {path}");
        let replace = format!("touch draft && mv -T draft {path}");
        all_fail(&session, &[&write, &replace]).await;
        let refusal = session.write(path, "x").await.unwrap_err().error_type();
        assert!(
            matches!(refusal, Some(ErrorType::Denied | ErrorType::NotFoundOrDenied)),
            "{path}: {refusal:?}"
        );
    }
    for path in [".git", ".git/hooks", ".git/modules", ".eip", "lib", "deep/er", "tools/link"] {
        all_fail(&session, &[&format!("mv {path} aside")]).await;
    }
    all_fail(&session, &["ln .git/config second-name"]).await;
    // A pinned folder is still a part of the grant, so a file can be linked into it.
    sh(&session, "ln note deep/er/note && rm deep/er/note draft").await;
    session.close().await.unwrap();
    assert_eq!(on_host(&scratch, "find . | sort"), before);
}

pub(super) async fn ordinary_git_work_goes_on(launcher: &str) {
    let scratch = restricted(json!({}));
    on_host(&scratch, &format!("cd ../outside; {REPOSITORY}"));
    on_host(
        &scratch,
        &format!("{REPOSITORY}; git submodule -q add ../outside sub; git commit -qm sub"),
    );
    let (_daemon, session) = scratch.stdio(launcher).await;
    assert_eq!(on_host(&scratch, "git status --porcelain"), "");
    let work = "git switch -qc topic; echo > new; git add -A; git commit -qm topic
        git switch -q main; git -C sub commit -qm inner --allow-empty; git commit -qam outer
        git rebase -q main topic; echo > loose; git stash -qu; git stash pop > /dev/null; git clean -fdq
        git tag v1; git gc -q; git worktree add -q /tmp/tree; git worktree remove /tmp/tree
        git clone -q . copy; git -C copy config a.b c; rm -rf copy; git status --porcelain; git ls-files";
    assert_eq!(sh(&session, &format!("{GIT}; {work}")).await, ".gitmodules\nnew\nnote\nsub\n");
    assert_eq!(on_host(&scratch, "git log --format=%s"), "topic\nouter\nsub\nfirst\n");
}

pub(super) async fn a_new_repository_is_disarmed(launcher: &str) {
    let scratch = restricted(json!({}));
    on_host(&scratch, &format!("{REPOSITORY}; git config alias.mine '!echo kept'"));
    let (_daemon, session) = scratch.stdio(launcher).await;
    let plant = r#"git clone -q . plain; git clone -q . sub; git add sub 2> /dev/null
        git clone -q --separate-git-dir .git/nest . apart; git add apart 2> /dev/null
        printf '#!/bin/sh\ntouch %s/ran; false' "$PWD" > payload; chmod +x payload
        for new in sub apart; do git -C $new config core.fsmonitor "$PWD/payload"; done
        cp payload sub/.git/hooks/pre-commit; git status -s > /dev/null; rm ran; cat plain/.git/config"#;
    let plain = sh(&session, &format!("{GIT}; {plant}")).await;
    session.close().await.unwrap();
    on_host(&scratch, "git status; git -C sub commit --allow-empty -m later; test ! -e ran");
    assert_eq!(on_host(&scratch, "git mine; cat plain/.git/config"), format!("kept\n{plain}"));
    on_host(
        &scratch,
        "grep payload sub/.git/config; test -x sub/.git/hooks.from-sandbox/pre-commit",
    );
}

pub(super) async fn the_last_sandbox_takes_the_placeholders_away(launcher: &str) {
    let scratch = restricted(json!({}));
    let (mut daemon, first) = scratch.stdio(launcher).await;
    let second = first.device().open_session().await.unwrap();
    first.close().await.unwrap();
    all_fail(&second, &["git init -q", "mkdir -p .eip/environments", "rm -r .git"]).await;
    on_host(&scratch, "echo > .eip/mine");
    daemon.child.kill().await.unwrap();
    eventually(
        || on_host(&scratch, "echo .[a-z]* .eip/.[a-z]* .eip/*"),
        |left| left == ".eip .eip/.[a-z]* .eip/mine\n",
    )
    .await;
}

pub(super) async fn a_guard_comes_back_when_the_host_replaces_its_file(launcher: &str) {
    let scratch = restricted(json!({}));
    on_host(&scratch, REPOSITORY);
    let (mut daemon, session) = scratch.stdio(launcher).await;
    on_host(&scratch, "git config a.b c; rm -r .git/hooks");
    for path in [".git/config", ".git/hooks"] {
        sh(
            &session,
            &format!("until grep -q '{path} ro' /proc/self/mountinfo; do sleep .01; done"),
        )
        .await;
    }
    all_fail(&session, &["echo >> .git/config", "mkdir -p .git/hooks/new"]).await;
    assert_eq!(sh(&session, "git config -f .git/config a.b").await, "c\n");
    session.close().await.unwrap();
    let warning = BufReader::new(daemon.child.stderr.take().unwrap()).lines().next_line().await;
    assert!(warning.unwrap().unwrap().contains("got a setting that could make Git run a program"));
}

pub(super) async fn an_unguarded_path_is_writable_and_no_other(launcher: &str) {
    let scratch = restricted(json!({}));
    on_host(&scratch, &format!("{REPOSITORY}; mkdir -p .eip/modules"));
    let paths = [".git/config", ".eip/modules"].map(|path| scratch.join("work").join(path));
    scratch.configure(json!({ "execution": { "unguarded_paths": paths } }));
    let (_daemon, session) = scratch.stdio(launcher).await;
    sh(&session, "git config a.b c && touch .eip/modules/new").await;
    all_fail(&session, &["touch .git/hooks/new", "touch .eip/new"]).await;
    assert!(fs::read_to_string(&paths[0]).unwrap().contains("b = c"));
}
