//! `eip --sandbox` in a developer's checkout.

use serde_json::json;

use crate::rig::*;

const SET_UP: &str = r#"export HOME=$PWD/home; unset XDG_CONFIG_HOME XDG_STATE_HOME; mkdir home
    git config --global user.name 'Ada "A" L'; git config --global user.email ada@example.com
    repository() { git init -q $1; git -C $1 commit -q --allow-empty -m first; }
"#;

/// Gives all that the script prints.
async fn session(script: &str) -> String {
    let scratch = Scratch::new(json!({}));
    let path = format!("{}:{}", eip_testing::programs().display(), std::env::var("PATH").unwrap());
    let mut bash = tokio::process::Command::new("bash");
    bash.args(["-ec", &format!("exec 2>&1; {SET_UP} {script}")]).env("PATH", path);
    let output = bash
        .current_dir(scratch.join("work"))
        .stdin(std::process::Stdio::null())
        .output()
        .await
        .unwrap();
    let printed = String::from_utf8(output.stdout)
        .unwrap()
        .replace(scratch.join("work").to_str().unwrap(), "@");
    assert!(output.status.success(), "{printed}");
    printed
}

pub(super) async fn commits_have_the_users_name_in_a_worktree_and_a_submodule() {
    let script = r#"repository main; repository part; git -C main worktree add -q ../topic
        git -C main -c protocol.file.allow=always submodule -q add ../part
        for top in topic main/part; do
            (cd $top; eip --sandbox run -c 'git commit -q --allow-empty -m in; git config a.b c 2> /dev/null || echo guarded'
            git log -1 --format='%s by %an')
        done
        mkdir forged; cd forged; cp ../topic/.git .
        eip --sandbox run -c 'test -e ../main/.git || echo out of reach'"#;
    assert_eq!(session(script).await, "guarded\nin by Ada \"A\" L\n".repeat(2) + "out of reach\n");
}

pub(super) async fn the_users_own_list_of_what_to_ignore_holds() {
    let script = r#"repository app; cd app; echo text | tee a.secret b.private plain > /dev/null
        mkdir -p ~/.config/git; echo '*.secret' > ~/.config/git/ignore; echo '*.private' > ~/other
        eip --sandbox run git status -s; git config --global core.excludesFile '~/other'; eip --sandbox grep text
        mkdir part; cd part; eip --sandbox run git status 2>&1 | grep -o 'start eip there'"#;
    assert_eq!(
        session(script).await,
        "?? b.private\n?? plain\na.secret:1:text\nplain:1:text\nstart eip there\n"
    );
}

pub(super) async fn what_is_hidden_cannot_be_read_or_moved_into_view() {
    let script = r#"mkdir -p app/deep app/keys; cd app; echo secret | tee .env deep/.env keys/k > /dev/null; echo plain > f
        hiding() { eip --sandbox --hide .env --hide 'keys/**' "$@"; }
        hiding run -c '{ cat .env deep/.env keys/k; mv .env a; ln .env b; mv deep d; mv keys k; cp -r . /tmp/c; cat /tmp/c/.env f; } 2> /dev/null; ls'
        hiding cat .env 2> /dev/null || echo refused
        cat .env; eip --sandbox --hide .evn run true"#;
    let warning = "eip: --hide \".evn\" matches nothing, and does not hide what is made later";
    assert_eq!(
        session(script).await,
        format!("plain\ndeep\nf\nkeys\nrefused\nsecret\n{warning}\n")
    );
}

pub(super) async fn a_failure_names_the_flag_that_then_mends_it() {
    let script = r#"mkdir -p app home/.tool/bin; cd app; echo setting > ~/.tool/conf; PATH=~/.tool/bin:$PATH
        printf '#!/bin/sh\ncat ~/.tool/conf && touch ~/.tool/cache\n' > ~/.tool/bin/tool; chmod +x ~/.tool/bin/tool
        advice() { eip --sandbox "$@" 2>&1 | grep -o -- '--allow.* would' || echo none; }
        advice run tool; advice run -c tool; advice --allow-read ~/.tool run tool; advice run cat /absent/file
        eip --sandbox --allow-write ~/.tool run -c 'tool; test -e /sys/devices/system/cpu/online'"#;
    let (read, write) = ("--allow-read @/home/.tool would\n", "--allow-write @/home/.tool would\n");
    assert_eq!(session(script).await, format!("{read}{read}{write}none\nsetting\n"));
}
