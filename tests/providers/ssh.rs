//! The `command` provider, through a real sshd on loopback.

use std::fs;
use std::path::Path;

use eip_testing::Sshd;
use serde_json::json;

use crate::command_line::{fails, ok};
use crate::rig::*;
use crate::{Suite, cases};

/// Ends the connections that are kept between entries.
const LOG_OUT: &str =
    r#"for socket in "$XDG_STATE_HOME"/eip/ssh/*; do ssh -F none -qS "$socket" -O exit any; done"#;

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Ssh] => a_url_is_enough, a_tilde_is_the_home_folder_there, any_shell_will_do, a_command_outlives_its_login, any_argv_may_end_in_attach,
 a_talkative_login_and_a_persons_settings_do_no_harm, each_login_brings_its_own_agent, entries_share_one_login, a_login_is_not_shared_against_a_persons_settings,
 a_command_outlives_the_shared_login, a_shared_login_that_has_gone_silent_is_passed_over, old_copies_of_the_daemon_go_once_they_are_unused);
    suite.add("a_home_may_be_noexec", Kind::Ssh, can_mount(), a_home_may_be_noexec);
}

pub(crate) fn can_mount() -> bool {
    let trial = std::process::Command::new("unshare").args(["-rm", "true"]).output();
    trial.is_ok_and(|trial| trial.status.success())
}

/// `eip` with this rig's client, and more options for that.
fn eip(rig: &Rig, options: &str) -> String {
    let [client, url] = [0, 2].map(|at| rig.configuration["shell"][at].as_str().unwrap());
    format!("EIP_SSH='{client} {options}' eip --on {url}")
}

/// Gives a client that knows the keys, and the server's URL.
pub(crate) async fn serve(folder: &Path) -> (String, String) {
    // The usual one takes longer.
    let sshd = Sshd::new(folder, "KexAlgorithms curve25519-sha256");
    let (listener, address) = listen().await;
    tokio::spawn(sshd.clone().serve(listener));
    (sshd.client(), format!("ssh://{address}"))
}

async fn a_url_is_enough(rig: &mut Rig) {
    let on = eip(rig, "");
    let script = format!(
        r#"mkdir 'a b'; {on}"$PWD/a b" run -c 'echo "$SSH_CONNECTION" > from'; cut -d' ' -f1 'a b/from'
        id=$({on} run -d -- sleep 600); {on} ps | grep -c sleep; {on} kill $id"#
    );
    assert_eq!(ok(rig, &script).await, "127.0.0.1\n1\n");
    fails(rig, "eip --on ssh://me:hunter2@127.0.0.1 info", "no password").await;
    fails(rig, "eip --on 'ssh://-oProxyCommand=false' info", "must be ssh://").await;
    fails(rig, &format!("true > ../ssh/user.pub; {LOG_OUT}; {on} info"), "Permission denied").await;
}

async fn a_tilde_is_the_home_folder_there(rig: &mut Rig) {
    let on = eip(rig, "");
    let home = rig.path("ssh");
    let script = format!("mkdir {home:?}/app; {on}/~/app/ run -- pwd; {on}/~ run -- pwd");
    assert_eq!(ok(rig, &script).await, format!("{0}/app\n{0}\n", home.display()));
    fails(rig, &format!("{on}/~other/app info"), "not with `~NAME`").await;
}

async fn any_shell_will_do(rig: &mut Rig) {
    for folder in ["a", "b"] {
        let (home, at) = (rig.path("long".repeat(30)), rig.path(folder));
        let wrapper = format!(
            "mkdir -p {at:?}; cd {at:?}; export XDG_CACHE_HOME={home:?}; tail -f --pid $PPID /dev/null >&2 & eval \"$0\""
        );
        rig.configuration = json!({ "shell": ["sh", "-c", wrapper] });
        let entered = rig.enter().await;
        assert_eq!(sh(entered.session(), "basename $PWD").await.trim(), folder);
        entered.close().await.unwrap();
    }
}

async fn a_command_outlives_its_login(rig: &mut Rig) {
    // The first login leaves the daemon in place, and the last one is the carrier.
    let client = rig.configuration["shell"][0].as_str().unwrap().to_owned();
    let noting = format!("echo $$ > {}; exec {client} \"$@\"", rig.path("work/login").display());
    rig.configuration["shell"] =
        json!(["sh", "-c", noting, "sh", "--", rig.configuration["shell"][2]]);
    let entered = rig.enter().await;
    assert_eq!(
        sh(entered.session(), "kill -9 $(cat login); echo once >> count; cat count").await,
        "once\n"
    );
    entered.close().await.unwrap();
}

async fn any_argv_may_end_in_attach(rig: &mut Rig) {
    let mut argv = rig.configuration["shell"].as_array().unwrap().clone();
    argv.extend([json!(program("envd")), json!("attach --dir"), json!(rig.path("ssh"))]);
    rig.configuration = json!({ "argv": argv });
    let entered = rig.enter().await;
    assert_eq!(sh(entered.session(), "echo ${SSH_CONNECTION%% *}").await, "127.0.0.1\n");
    entered.close().await.unwrap();
    rig.configuration = json!({ "argv": ["sh", "-c", "echo no such machine >&2"] });
    assert!(rig.refusal().await.to_string().contains("no such machine"));
}

async fn a_talkative_login_and_a_persons_settings_do_no_harm(rig: &mut Rig) {
    let (_busy, address) = listen().await;
    let settings = format!(
        "RemoteCommand tmux\nRequestTTY force\nExitOnForwardFailure yes\nLocalForward {address} localhost:1\n"
    );
    fs::write(rig.path("ssh/settings"), settings).unwrap();
    fs::write(rig.path("ssh/banner"), "Authorised use only.\n".repeat(400)).unwrap();
    let on = eip(rig, "-F ../ssh/settings");
    let script = format!(
        r#"printf 'Banner %s\nForceCommand printf "Welcome!\\\\nno line end"; eval "$SSH_ORIGINAL_COMMAND"\n' "$PWD/../ssh/banner" >> ../ssh/config
        mkdir 'a b'; {on}"$PWD/a%20b" run -c 'basename "$PWD"'"#
    );
    assert_eq!(ok(rig, &script).await, "a b\n");
    fails(rig, &format!("true > ../ssh/user.pub; {LOG_OUT}; {on} info"), "Permission denied").await;
}

async fn each_login_brings_its_own_agent(rig: &mut Rig) {
    let on = eip(rig, "-A");
    let script = format!(
        r#"eval "$(ssh-agent -a "$PWD/agent")" > /dev/null; trap 'kill $SSH_AGENT_PID' EXIT; ssh-add -q ../ssh/user
        {on} run -d -- sleep 600 > /dev/null
        {on} run -- ssh-add -l | wc -l
        mkfifo started gate
        {on}$PWD run -c 'echo > started; cat gate; ssh-add -l' | grep -c ED25519 &
        cat started > /dev/null; {on} run -- true
        until [ "$(ls ../ssh/eip/*/run/.envd-resident-*/agent.* | wc -l)" = 1 ]; do sleep 0.05; done
        true > gate; wait $!"#
    );
    assert_eq!(ok(rig, &script).await, "1\n1\n");
}

/// Counts the logins of the last of the scripts.
async fn logins(rig: &Rig, before: &str, counted: &str) -> usize {
    let script =
        format!("{before}; true > ../ssh/log; {counted}; grep -c Accepted ../ssh/log || true");
    ok(rig, &script).await.trim().parse().unwrap()
}

async fn entries_share_one_login(rig: &mut Rig) {
    let run = format!("{} run -- true", eip(rig, ""));
    let twice = format!("{run}; {run}");
    assert_eq!(logins(rig, &run, &twice).await, 0);
    assert_eq!(ok(rig, "stat -c %a $XDG_STATE_HOME/eip/ssh").await, "700\n");
    assert_eq!(logins(rig, LOG_OUT, &twice).await, 1);
    let another_way = format!("{} run -- true", eip(rig, "-C"));
    assert_eq!(logins(rig, "true", &another_way).await, 1);
    assert_eq!(logins(rig, "chmod 755 $XDG_STATE_HOME/eip/ssh", &twice).await, 2);
    let far_down = format!("export XDG_STATE_HOME=$PWD/{}", "long".repeat(30));
    assert_eq!(logins(rig, &far_down, &twice).await, 2);
    assert_eq!(logins(rig, "export XDG_STATE_HOME=\"$PWD/a b\"", &twice).await, 1);
}

async fn a_login_is_not_shared_against_a_persons_settings(rig: &mut Rig) {
    fs::write(rig.path("ssh/settings"), "ControlPath /nowhere/%C\n").unwrap();
    for options in ["-oControlPath=none", "-F ../ssh/settings", "-A"] {
        let run = format!("{} run -- true", eip(rig, options));
        assert_eq!(logins(rig, &run, &run).await, 1, "{options}");
    }
}

async fn a_command_outlives_the_shared_login(rig: &mut Rig) {
    let on = eip(rig, "");
    let script = format!(
        r#"{on} run -- true; mkfifo started gate
        {on}$PWD run -c 'echo once >> count; echo > started; cat gate count' &
        cat started > /dev/null; {LOG_OUT}; true > gate; wait $!"#
    );
    assert_eq!(ok(rig, &script).await, "once\n");
}

async fn a_shared_login_that_has_gone_silent_is_passed_over(rig: &mut Rig) {
    let on = eip(rig, "");
    let silence = format!(
        r#"{on} run -- true
        master=$(ssh -F none -S "$XDG_STATE_HOME"/eip/ssh/* -O check any 2>&1 | tr -cd 0-9)
        trap 'kill -CONT $master' EXIT; kill -STOP $master"#
    );
    assert_eq!(logins(rig, &silence, &format!("{on} run -- true")).await, 1);
}

async fn old_copies_of_the_daemon_go_once_they_are_unused(rig: &mut Rig) {
    let entered = rig.enter().await;
    let copies = r#"cd "$XDG_CACHE_HOME"/eip/*/bin; own=$(echo envd-*); old=envd-000000000000000
        for name in ${old}1 ${old}2 ${old}2.suffix ${old}3 notes; do cp /bin/sleep $name; done
        touch -d 2001-01-01 $own ${old}1 ${old}2* notes
        ./${old}1 600 & until grep -q ${old}1 /proc/$!/cmdline; do sleep 0.01; done
        ./$own attach --dir ../run --config-json '{"name": "another daemon"}' < /dev/null
        ls | grep -v $own"#;
    assert_eq!(
        sh(entered.session(), copies).await,
        "envd-0000000000000001\nenvd-0000000000000003\nnotes\n"
    );
}

async fn a_home_may_be_noexec(rig: &mut Rig) {
    let (home, spare) = (rig.path("home"), rig.path("work"));
    let wrapper = format!(
        "mkdir -p {home:?}; mount -t tmpfs -o noexec none {home:?}; mount --bind {spare:?} /var/tmp; \
         export XDG_CACHE_HOME={home:?}; eval \"$0\""
    );
    rig.configuration = json!({ "shell": ["unshare", "-rm", "sh", "-c", wrapper] });
    let entered = rig.enter().await;
    assert_eq!(sh(entered.session(), "ls /var/tmp/.eip-0/bin | wc -l").await, "1\n");
    // Its folder has another path outside, so the rig would not find it.
    let daemon = "kill $(cut -d' ' -f4 /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/stat)";
    _ = entered.session().shell(daemon).spawn().await;
}
