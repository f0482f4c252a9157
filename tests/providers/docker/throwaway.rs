//! Containers that go when their host has.

use std::time::Duration;

use eip_providers::Arrival;

use super::engine::{self, containers, docker};
use super::{name, through_a_relay};
use crate::command_line::ok;
use crate::rig::*;
use crate::{Suite, cases};

const GRACE: Duration = Duration::from_secs(15);

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] =>
        a_throw_away_goes_with_a_killed_host_and_waits_for_a_sleeping_one,
        a_throw_away_outlasts_a_cut_and_a_restart,
        a_relay_carries_the_options_and_removes_its_throw_away,
        throw_aways_share_a_daemon_that_they_cannot_change,
        a_throw_away_may_have_any_user_and_an_init_script,
    );
}

async fn a_throw_away_goes_with_a_killed_host_and_waits_for_a_sleeping_one(rig: &mut Rig) {
    let script = format!(
        r#"start() {{ mkfifo $1; eip --on docker:{} run -c 'hostname; sleep 600' > $1 & read $1 < $1; }}
        start asleep; sleeper=$!; kill -STOP $sleeper
        trap 'kill $sleeper; kill -CONT $sleeper; wait' EXIT
        start killed; disown; kill -KILL $!
        while [ "$(docker ps -aq --filter id=$killed)" ]; do sleep 0.2; done
        docker inspect -f '{{{{.State.Status}}}}' $asleep"#,
        engine::image()
    );
    assert_eq!(ok(rig, &script).await, "running\n");
}

async fn a_throw_away_outlasts_a_cut_and_a_restart(rig: &mut Rig) {
    let relay = through_a_relay(rig).await;
    rig.options.throw_away_after(GRACE);
    let entered = rig.enter().await;
    relay.cut_at("\"exit_code\"");
    sh(entered.session(), "touch kept").await;
    assert!(relay.has_cut());
    entered.close().await.unwrap();
    let mut restart = tokio::process::Command::new("docker");
    let restarted = restart.args(["restart", &name(rig)]).output().await.unwrap();
    assert!(restarted.status.success(), "{restarted:?}");

    // When one that was let go later has gone, the grace has passed.
    let mut options = eip_providers::Options::new(format!("{}-later", rig.options.environment_id));
    options.throw_away_after(GRACE);
    let later = options.environment_id.clone();
    rig.catalog
        .environment(&rig.spec(), options)
        .unwrap()
        .enter()
        .await
        .unwrap()
        .close()
        .await
        .unwrap();
    while !containers(&later).is_empty() {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    let again = rig.enter().await;
    assert_eq!((again.arrival(), &*sh(again.session(), "ls").await), (Arrival::Found, "kept\n"));

    docker(&["kill", &name(rig)]);
    assert_eq!(rig.enter().await.arrival(), Arrival::Replaced);
}

async fn a_relay_carries_the_options_and_removes_its_throw_away(rig: &mut Rig) {
    let script = format!(
        r#"mkdir shared; head -c 3000000 /dev/urandom > blob
        relay="stdio:eip --on docker:{} --mount shared:/shared --var WHO=noor stdio"
        eip --on "$relay" cp blob :copy; cmp blob shared/copy
        eip --on "$relay" run -c 'hostname; echo $WHO $PWD' > said
        docker ps -aq --filter id=$(head -1 said); tail -1 said"#,
        engine::image()
    );
    assert_eq!(ok(rig, &script).await, "noor /shared\n");
}

async fn throw_aways_share_a_daemon_that_they_cannot_change(rig: &mut Rig) {
    // With a length of its own, it is a build that the engine has not seen.
    let script = format!(
        r#"image={}; export EIP_GUEST_DAEMON=$PWD/envd; cp "$(command -v envd)" .; truncate -s +$((1 + $$ % 99999)) envd
        run() {{ eip --on docker:$image run -c "$1"; }}
        volume=$(run 'ls /.eip/stock' | sed s/envd/eip-daemon/); trap 'docker volume rm -f $volume > /dev/null' EXIT
        where='ls -d /.eip/*/envd-* | cut -d/ -f3 | uniq'
        run "$where; rm /.eip/stock/* 2> /dev/null || echo kept"

        # As a host that was killed in the middle of its upload leaves it.
        docker run --name $volume -v $volume:/v --entrypoint sh $image -c 'for it in /v/*; do rm $it; echo > $it; done'
        run "$where"
        docker rm $volume > /dev/null; run "$where""#,
        engine::image()
    );
    assert_eq!(ok(rig, &script).await, "stock\nkept\nbin\nstock\n");
}

async fn a_throw_away_may_have_any_user_and_an_init_script(rig: &mut Rig) {
    rig.options.throw_away_after(GRACE);
    rig.configuration["user"] = "1234".into();
    rig.configuration["init_script"] = "id -u >> ran".into();
    for _ in 0..2 {
        let entered = rig.enter().await;
        assert_eq!(sh(entered.session(), "cat ran").await, "1234\n");
        entered.close().await.unwrap();
    }
}
