//! The stream that one call of `eip` leaves for the next.

use crate::command_line::ok;
use crate::rig::*;
use crate::{Suite, cases};

/// `by_standby` tells whether a call got in without an exec: only the engine's programs have the parent 0.
/// A standby that is slow to start is passed over, so a test asks until it is there.
const PRELUDE: &str = r#"by_standby() {
        eip run -c "ps -o ppid,args | grep -q '^ *[1-9].*envd-.* attac[h]'" < /dev/null
    }
    await_standby() { for _ in $(seq 20); do by_standby && return; done; }
    container() { docker ps -q --filter name=^a13n-$N; }
    standby() { pgrep -f "^[^ ]*eip stand-by.*$(container)"; }
    "#;

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] =>
        later_calls_need_no_exec,
        a_call_goes_round_a_standby_that_is_busy_or_silent,
        a_killed_standby_neither_loses_nor_repeats_a_command,
        a_killed_call_leaves_nothing_for_the_next,
        a_standby_keeps_nothing_of_its_caller_and_ends_with_its_container,
    );
    let name = "a_caller_in_another_container_is_turned_away";
    suite.add(
        name,
        Kind::Docker,
        crate::ssh::can_mount(),
        a_caller_in_another_container_is_turned_away,
    );
}

async fn run(rig: &Rig, script: &str) -> String {
    ok(rig, &format!("{PRELUDE}{script}")).await
}

async fn later_calls_need_no_exec(rig: &mut Rig) {
    let script = r#"by_standby || echo first
        head -c 3000000 /dev/urandom > blob
        for EIP_TARGET in $N container:$(container); do
            await_standby
            eip run -- cat < blob | cmp - blob
            eip run -c 'echo why >&2; exit 3' 2>&1 || echo $?
        done
        EIP_NO_STANDBY=1 by_standby || echo unwanted
        standby | wc -l; stat -c %a $XDG_STATE_HOME/eip/standby"#;
    assert_eq!(run(rig, script).await, "first\nwhy\n3\nwhy\n3\nunwanted\n1\n700\n");
}

async fn a_call_goes_round_a_standby_that_is_busy_or_silent(rig: &mut Rig) {
    let script = r#"await_standby; eip run -- mkfifo started gate
        eip run -c 'echo > started; cat gate' &
        eip run -c 'cat started > /dev/null; echo both > gate'; wait $!
        stopped=$(standby); trap 'kill -CONT $stopped' EXIT; kill -STOP $stopped
        eip run -- echo round"#;
    assert_eq!(run(rig, script).await, "both\nround\n");
}

async fn a_caller_in_another_container_is_turned_away(rig: &mut Rig) {
    let script = r#"await_standby; export -f by_standby
        unshare -rm bash -c 'by_standby || echo exit $?'; await_standby"#;
    assert_eq!(run(rig, script).await, "exit 1\n");
}

async fn a_killed_standby_neither_loses_nor_repeats_a_command(rig: &mut Rig) {
    let script = r#"await_standby; mkfifo said; eip run -- mkfifo gate
        eip run -c 'echo once >> count; echo started; cat gate count' > said &
        exec < said; read -r; kill -KILL $(standby)
        eip run -c 'true > gate' < /dev/null; cat; wait $!
        await_standby"#;
    assert_eq!(run(rig, script).await, "once\n");
}

async fn a_killed_call_leaves_nothing_for_the_next(rig: &mut Rig) {
    let script = r#"await_standby; mkfifo flood
        eip run -- cat < /dev/zero > flood &
        exec 3< flood; head -c 1000000 <&3 > /dev/null; killed=$!; disown; kill -KILL $killed
        for word in one two; do eip run -- echo $word; done; await_standby"#;
    assert_eq!(run(rig, script).await, "one\ntwo\n");
}

async fn a_standby_keeps_nothing_of_its_caller_and_ends_with_its_container(rig: &mut Rig) {
    let script = r#"flock lock eip run -- true; await_standby
        pid=$(standby); flock -n lock readlink /proc/$pid/cwd; grep -c -e EIP_TOKEN -e E2B_API_KEY /proc/$pid/environ || true
        eip env stop $N > /dev/null; timeout 30 sh -c 'while [ "$(ls "$0")" ]; do sleep 0.05; done' $XDG_STATE_HOME/eip/standby
        eip run -- echo resumed"#;
    assert_eq!(run(rig, script).await, "/\n0\nresumed\n");
}
