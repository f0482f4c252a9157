//! A target whose manifest has been edited or moved.

use crate::command_line::{fails, ok, shell};
use crate::docker::engine::{self, containers};
use crate::named::put;
use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker, Kind::E2b] => an_edit_is_named_and_replaces_only_when_told);
    cases!(suite, [Kind::Docker] => a_moved_project_keeps_its_target, a_target_is_not_given_up_at_another_backend);
}

async fn an_edit_is_named_and_replaces_only_when_told(rig: &mut Rig) {
    rig.configuration["user"] = "0".into();
    ok(rig, "eip run -- true").await;
    rig.configuration["user"] = "1".into();
    rig.configuration["environment"] = serde_json::json!({ "KEY": "hunter2" });
    let differences = r#"(`environment` was not set; `user` was "0", and is "1")"#;
    fails(rig, "eip run -- true", differences).await;
    fails(rig, "rm -r $XDG_STATE_HOME; eip run -- true", "--replace").await;
    let script = "eip env up $N --replace | cut -d' ' -f2-; eip run -c 'echo $KEY'; ! grep -r hunter2 $XDG_STATE_HOME";
    assert_eq!(ok(rig, script).await, "has been created\nhunter2\n");
}

async fn a_moved_project_keeps_its_target(rig: &mut Rig) {
    let id = &rig.options.environment_id;
    let manifest = format!("provider = 'docker'\nconfiguration.image = '{}'\n", engine::image());
    put(rig, &format!("work/first/.eip/environments/{id}-app.toml"), &manifest);
    let script = r#"app() { (cd $1; shift; eip --trust --on $N-app "$@"); }
        app first run -- touch original
        mv first renamed; app renamed ls
        cp -a renamed elsewhere; rm -r renamed; app elsewhere ls
        cp -a elsewhere first; app first run -- touch copy; app first ls
        app first env destroy -y $N-app"#;
    assert_eq!(ok(rig, script).await, "original\noriginal\ncopy\n");

    let script = r#"cd elsewhere; echo 'configuration.mounts = [{ source = "${project}", target = "/app" }]' >> .eip/*/*
        eip --trust env up $N-app --replace; cd ..; mv elsewhere last; cd last; eip --trust env up $N-app"#;
    fails(rig, script, "(`mounts` has changed; the manifest was in").await;
    assert_eq!(containers(id).len(), 1);
    ok(rig, "mv last gone; cd gone; eip env destroy -y $N-app").await;
    assert!(containers(id).is_empty());
}

async fn a_target_is_not_given_up_at_another_backend(rig: &mut Rig) {
    ok(rig, "eip env up $N").await;
    // The same engine by another way, where it would be found, and then no longer is.
    let relay = engine::Relay::start().await;
    rig.options.backend = serde_json::json!({ "docker_host": relay.host });
    engine::remove_containers(&rig.options.environment_id);
    for step in ["up", "destroy -y"] {
        fails(rig, &format!("eip env {step} $N"), "made with another `backend`").await;
    }
    rig.options.backend = serde_json::json!({});
    assert!(shell(rig, "eip env up $N").await.2.contains("made anew"));
}
