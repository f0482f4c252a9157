//! What a yes covers, beyond a manifest's text.

use crate::command_line::{fails, ok, shell};
use crate::docker::engine::{self, docker};
use crate::named::put;
use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Direct] => a_yes_of_the_first_release_holds_until_a_link_comes, a_yes_covers_the_files_that_run_here);
    cases!(suite, [Kind::Docker] => a_mount_is_trusted_by_its_real_path, a_changed_image_is_said_once);
}

async fn a_mount_is_trusted_by_its_real_path(rig: &mut Rig) {
    let manifest = format!(
        "provider = 'docker'\n[configuration]\nimage = '{}'\nmounts = [{{ source = '${{project}}/data/in', target = '/in' }}]",
        engine::image()
    );
    put(rig, &format!("work/.eip/environments/{}-app.toml", rig.options.environment_id), &manifest);
    put(rig, "public/in/note", "public\n");
    put(rig, "private/in/note", "private\n");
    let read = "eip --on $N-app cat /in/note";
    let shown = format!("MOUNTS this machine's {:?}", rig.path("public/in"));
    fails(rig, &format!("ln -s ../public data; {read}"), &shown).await;
    assert_eq!(
        ok(rig, &format!("eip --trust env up $N-app > /dev/null; {read}")).await,
        "public\n"
    );
    let moved = format!("now leads to {:?}", rig.path("private/in"));
    fails(rig, &format!("eip env stop $N-app; ln -sfn ../private data; {read}"), &moved).await;
    // Being rid of it takes no yes to the new path.
    ok(rig, "eip env destroy -y $N-app").await;
    assert!(engine::containers(&rig.options.environment_id).is_empty());
}

/// The record is as that release wrote it, for this manifest in any folder.
async fn a_yes_of_the_first_release_holds_until_a_link_comes(rig: &mut Rig) {
    const RECORD: &str = r#"{"digest":"c2594b984d3c892c2fe633f32a9d8545f13bc255cb101b36824e392530a6e367","trust_version":1}"#;
    put(
        rig,
        "work/.eip/environments/app.toml",
        "provider = 'direct-local'\nconfiguration.root.path = '~/data'\n",
    );
    put(rig, "work/data/note", "mine\n");
    put(rig, "private/note", "private\n");
    let read = "HOME=$PWD eip --on app cat note";
    let script = format!(
        "EIP_TRUST=1 {read}; for record in ../state/eip/trust/*; do echo '{RECORD}' > $record; done; {read}"
    );
    assert_eq!(ok(rig, &script).await, "mine\nmine\n");
    fails(rig, &format!("rm -r data; ln -s ../private data; {read}"), "now leads to").await;
}

async fn a_yes_covers_the_files_that_run_here(rig: &mut Rig) {
    const SCRIPT: &str = "exec envd stdio\n";
    // What `sha256sum` gives for it.
    const HASH: &str = "58d86a50878db1cc";
    let shown = format!(
        "RUNS OR READS this machine's {:?}, with SHA-256 {HASH}",
        rig.path("work/my start")
    );
    for argv in
        ["['sh', '${project}/my start']", r#"['sh', '-c', 'echo >>log; . "./my start"; true']"#]
    {
        put(
            rig,
            "work/.eip/environments/app.toml",
            &format!("provider = 'command'\nconfiguration.argv = {argv}"),
        );
        put(rig, "work/my start", SCRIPT);
        let run = "eip --on app run -- true";
        fails(rig, run, &shown).await;
        ok(rig, &format!("EIP_TRUST=1 {run}; touch 'my start'; {run}")).await;
        fails(
            rig,
            &format!("echo 'touch ran; {SCRIPT}' > 'my start'; {run}"),
            "my start\" is new, or has changed",
        )
        .await;
        assert!(!rig.path("work/ran").exists());
    }
}

async fn a_changed_image_is_said_once(rig: &mut Rig) {
    let id = &rig.options.environment_id;
    let tag = format!("{id}:moving");
    put(
        rig,
        &format!("work/.eip/environments/{id}-app.toml"),
        &format!("provider = 'docker'\nconfiguration.image = '{tag}'"),
    );
    docker(&["tag", engine::image(), &tag]);
    ok(rig, "eip --trust env up $N-app").await;
    let digest = docker(&["commit", &engine::containers(id)[0], &tag]);
    let (_, _, first) = shell(rig, "eip env up $N-app --replace").await;
    let (_, _, second) = shell(rig, "eip env up $N-app; eip env destroy -y $N-app").await;
    docker(&["rmi", &tag]);
    assert!(
        first.contains(&format!("the image {tag} has changed")) && first.contains(&digest),
        "{first}"
    );
    assert_eq!(second, "");
}
