//! Finding, trusting and installing named environments.

use std::time::Duration;

use eip_providers::{Access, Catalog, Category, Overrides, Store};

use crate::command_line::{fails, ok, shell};
use crate::docker::engine::{self, docker};
use crate::rig::*;
use crate::{Suite, cases};

const TWO_LINES: &str = "provider = 'command'\nconfiguration.argv = ['envd', 'stdio']\n";
const COMMIT: &str =
    "git add -A; git -c user.name=Test -c user.email=test@example.com commit -qm Change";

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Direct] =>
        spellings_suggestions_and_duplicates,
        a_broken_manifest_names_its_line_and_hides_no_other,
        a_project_needs_trust_until_it_changes,
        a_projects_module_needs_trust_whoever_names_it,
        a_repository_is_installed_at_one_commit,
        one_call_enters_by_name,
        the_wait_for_a_turn_ends_with_the_start_timeout,
        a_manifest_is_taken_as_people_write_it,
    );
    cases!(suite, [Kind::Http] => a_url_stands_in_for_any_provider);
    cases!(suite, [Kind::Docker] => another_image_gets_its_own_container, a_target_that_another_program_replaced_has_lost_its_files, destroying_without_a_state_finds_it_or_says_so, a_name_that_may_mean_another_target_destroys_nothing);
}

pub(crate) fn put(rig: &Rig, path: &str, text: &str) {
    std::fs::create_dir_all(rig.path(path).parent().unwrap()).unwrap();
    std::fs::write(rig.path(path), text).unwrap();
}

async fn spellings_suggestions_and_duplicates(rig: &mut Rig) {
    put(
        rig,
        "config/eip/environments/a.toml",
        &format!("name = 'coding-env'\ndescription = 'For code.'\n{TWO_LINES}"),
    );
    put(rig, "more/my_envoy.TOML", TWO_LINES);
    let script = "export EIP_PATH=$PWD/../more; for name in coding coding-env Coding_Env my-envoy; do eip --on $name run -- echo; done";
    assert_eq!(ok(rig, script).await, "\n\n\n\n");
    assert!(
        ok(rig, "eip env docs coding")
            .await
            .starts_with("# coding-env\n\nFor code.\n\n## Environment")
    );
    for typed in ["codng", "coding-evn"] {
        fails(
            rig,
            &format!("eip --on {typed} info"),
            "did you mean coding-env? There are: coding-env, eiptest",
        )
        .await;
    }
    fails(rig, "eip --on ../zzz info", "zzz\"; there are: coding-env").await;
    put(rig, "work/.eip/environments/CODING.toml", TWO_LINES);
    fails(
        rig,
        "eip --on coding info",
        &format!("a.toml and {}", rig.path("work/.eip/environments/CODING.toml").display()),
    )
    .await;
}

async fn a_broken_manifest_names_its_line_and_hides_no_other(rig: &mut Rig) {
    let broken = [
        ("a.toml", "provider = 'docker'\n\nversion = ", "a.toml:3: it is not TOML"),
        (
            "b.toml",
            "provider = 'docker'\n[configuration]\n# cpus\ncpus = 'two'",
            "b.toml:4: `configuration.cpus`: expected a number",
        ),
        (
            "c.toml",
            "provider = 'docker'\ndescripton = 'x'",
            "c.toml:2: `descripton`: unknown; did you mean `description`",
        ),
        (
            "d.toml",
            "\u{feff}\r\nprovider = 'dokker'\r\n",
            "d.toml:2: `provider`: there is no provider",
        ),
        ("e.toml", "\nmanifest_version = 2\nnew = 1", "e.toml:2: `manifest_version`"),
        (
            "f.json",
            "{\"provider_key\": \"docker\",\n\"configuration\": {\n\"imge\": 1}}",
            "f.json:3: `configuration.imge`",
        ),
        ("g.toml", "provider = 'docker'\nsecrets.key = 'sk-real'", "g.toml:2: `secrets.key`"),
        (
            "h.toml",
            "provider = 'docker'\n\nsecrets.key = 'KEY'",
            "h.toml:3: `secrets.key`: only a module",
        ),
        ("i.json", "```json\n{}\n```", "i.json:1: it is not JSON: line 1 has a Markdown fence"),
        (
            "j.toml",
            "```toml\nprovider = 'docker'\n```",
            "j.toml:1: it is not TOML: line 1 has a Markdown fence",
        ),
        ("local.toml", TWO_LINES, "local.toml:1: `name`"),
    ];
    broken
        .iter()
        .for_each(|(file, text, _)| put(rig, &format!("work/.eip/environments/{file}"), text));
    put(
        rig,
        "work/.eip/environments/z.toml",
        "provider = 'command'\nconfiguration.argv = ['touch', 'ran']",
    );
    let (code, listed, faults) = shell(rig, "eip env list").await;
    assert_eq!(
        (code, listed.lines().count(), faults.lines().count()),
        (2, 3, broken.len()),
        "{listed}{faults}"
    );
    broken.iter().for_each(|(.., fault)| assert!(faults.contains(fault), "{fault}: {faults}"));
    assert!(
        ok(rig, "eip env info z").await.contains("trusted         no")
            && !rig.path("work/ran").exists()
    );
}

async fn a_manifest_is_taken_as_people_write_it(rig: &mut Rig) {
    let folder = "provider = 'Direct-Local'\nvariables.TINT = 'teal'\n[configuration]\nroot.path = '~'\n\
        shell_profiles = [{ profile_id = 'sh', executable = '/bin/sh' }]";
    put(rig, "work/more/folder.toml", folder);
    put(rig, "work/more/private.toml", "provider = 'local_envd'\nbackend.full_control = true");
    put(
        rig,
        "work/more/piped.toml",
        "provider = 'command'\nconfiguration.argv = ['~/daemon', 'stdio']",
    );
    let home = "export HOME=$PWD EIP_PATH='~/more' A13N_ENVD_EXECUTABLE='~/daemon'";
    let script = format!(
        "{home}; ln -s $(command -v envd) daemon; eip --on folder run -c 'echo $TINT'
        for name in private piped; do eip --on $name run -- echo $name; done"
    );
    assert_eq!(ok(rig, &script).await, "teal\nprivate\npiped\n");
    fails(rig, &format!("{home}; eip --on folder run -e TINT=red -c true"), "TINT").await;
}

async fn a_project_needs_trust_until_it_changes(rig: &mut Rig) {
    put(
        rig,
        "work/.eip/environments/app.toml",
        &format!("{TWO_LINES}configuration.working_directory = '${{project}}'\n"),
    );
    let run = "mkdir -p below; cd below; eip --on app run -- test -d .eip";
    fails(rig, run, "RUNS programs on this machine").await;
    fails(rig, &format!("export EIP_TRUST=0; {run}"), "give --trust").await;
    let (code, asked, _) = shell(rig, "echo n | eip --on local shell eip --on app info").await;
    assert!(
        code != 0 && asked.contains(r#"argv = ["envd","stdio"]"#) && asked.contains("[y/N]"),
        "{asked}"
    );
    ok(rig, &format!("echo y | eip --on local shell eip --on app info; {run}")).await;
    fails(
        rig,
        &format!("echo 'variables.A = \"b\"' >> .eip/environments/app.toml; {run}"),
        "give --trust",
    )
    .await;
    assert_eq!(ok(rig, "EIP_TRUST=1 eip --on app --var C=d run -c 'echo $A$C'").await, "bd\n");
}

async fn a_projects_module_needs_trust_whoever_names_it(rig: &mut Rig) {
    let manifest = format!(
        "provider = 'example.scratch'\nsecrets.licence = 'LICENCE'\nconfiguration.parent = {:?}",
        rig.path("work")
    );
    put(rig, "config/eip/environments/mine.toml", &manifest);
    ok(rig, &format!("mkdir -p .eip/modules; cp -r {:?} .eip/modules", crate::modules::example()))
        .await;
    let run = "LICENCE=hunter2 eip --on mine run -c 'echo ${LICENCE-unseen}'";
    fails(rig, run, "READS the secret in $LICENCE").await;
    fails(rig, "eip --trust --on mine info", "`secrets.licence` names is not set").await;
    assert_eq!(ok(rig, &format!("{run}; ! grep -r hunter2 $XDG_STATE_HOME")).await, "unseen\n");
    assert!(ok(rig, "LICENCE=hunter2 eip env docs mine").await.contains("is a scratch folder"));
    fails(rig, &format!("echo >> .eip/modules/scratch/scratch.py; {run}"), "give --trust").await;
}

async fn a_repository_is_installed_at_one_commit(rig: &mut Rig) {
    let manifest = |word| format!("{TWO_LINES}variables.WORD = '{word}'");
    put(rig, "hub/spaces/acme/tools/environments/tools.toml", &manifest("one"));
    let first = ok(rig, &format!("cd ../hub/spaces/acme/tools; git -c init.defaultBranch=main init -q; {COMMIT}; git rev-parse HEAD")).await;
    let add = "HF_ENDPOINT=file://$PWD/../hub eip env add acme/tools";
    fails(rig, add, "variables.WORD = \"one\"").await;
    fails(rig, "eip --on tools info", "there is no environment").await;
    assert!(ok(rig, &format!("{add} --trust")).await.ends_with(&first));

    put(rig, "hub/spaces/acme/tools/environments/tools.toml", &manifest("two"));
    let say = "eip --on tools run -c 'echo $WORD'";
    let script = format!(
        "(cd ../hub/spaces/acme/tools; {COMMIT}); {say}; {add} --trust >/dev/null; {say}; {add} --trust --rev {} >/dev/null; {say}",
        first.trim()
    );
    assert_eq!(ok(rig, &script).await, "one\ntwo\none\n");
    fails(rig, "eip env add --trust ../hub/spaces/acme/tools", "defined by both").await;
    fails(rig, "eip env add --trust ./absent", "git failed").await;
    fails(rig, "eip env add https://me:hunter2@127.0.0.1/x", "no credential").await;
    put(
        rig,
        "kit/environments/scratch.toml",
        &format!("provider = 'example.scratch'\nconfiguration.parent = {:?}", rig.path("work")),
    );
    let kit = format!(
        "cd ../kit; mkdir modules; cp -r {:?} modules; git -c init.defaultBranch=main init -q; {COMMIT}",
        crate::modules::example()
    );
    fails(
        rig,
        &format!("{kit}; eip env add --trust .; eip env up scratch; eip env remove scratch"),
        "destroy that first",
    )
    .await;
    ok(rig, "eip env destroy -y scratch; eip env remove scratch").await;
    assert_eq!(
        ok(rig, "eip env remove tools; ls -A $XDG_CONFIG_HOME/eip/installed").await,
        "removed tools\n"
    );
}

async fn one_call_enters_by_name(rig: &mut Rig) {
    put(rig, "config/environments/notes.json", &serde_json::json!(rig.spec()).to_string());
    put(
        rig,
        "config/environments/mute.toml",
        "provider = 'command'\nconfiguration.argv = ['sed', 'd']",
    );
    put(rig, "work/.eip/environments/theirs.toml", TWO_LINES);
    let store = Store::new(rig.path("config"), rig.path("state")).with_project(rig.path("work"));
    let mut overrides = Overrides::default();
    overrides.variables.insert("GIVEN".into(), "yes".into());
    let entered = store.enter("Notes_Env", &overrides).await.unwrap();
    assert_eq!(sh(entered.session(), "echo $GIVEN").await, "yes\n");
    entered.close().await.unwrap();
    assert_eq!(
        store.enter("theirs", &overrides).await.unwrap_err().code(),
        "provider_environment_untrusted"
    );
    assert!(store.clone().with_catalog(Catalog::default()).find("notes").is_err());
    overrides.start_timeout = Some(Duration::from_millis(20));
    assert_eq!(store.enter("mute", &overrides).await.unwrap_err().category(), Category::Timeout);
}

async fn the_wait_for_a_turn_ends_with_the_start_timeout(rig: &mut Rig) {
    put(rig, "config/environments/busy.toml", TWO_LINES);
    let store = Store::new(rig.path("config"), rig.path("state"));
    let _turn = store.lock(&store.find("busy").unwrap()).await.unwrap();
    let mut access = Access::default();
    access.overrides.start_timeout = Some(Duration::from_millis(20));
    let error = store.named("busy", &access).unwrap().enter().await.unwrap_err();
    assert!(error.to_string().contains("another program was still using it"), "{error}");
}

async fn a_target_that_another_program_replaced_has_lost_its_files(rig: &mut Rig) {
    let script = r#"mkfifo in out; eip mcp < in > out & exec 3> in 4< out
        ask() { echo "{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"$1\",\"params\":$2}" >&3; head -n 1 <&4; }
        ask initialize '{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"test","version":"1"}}'
        echo '{"jsonrpc":"2.0","method":"notifications/initialized"}' >&3
        ask tools/call '{"name":"write","arguments":{"path":"note","content":"x"}}'
        eip env up $N --replace 3>&- 4<&-
        ask tools/call '{"name":"read","arguments":{"path":"note"}}'
        exec 3>&-; wait"#;
    let (_, said, complaints) = shell(rig, script).await;
    assert!(
        said.contains("its files, running commands and shell state are gone"),
        "{said}{complaints}"
    );
}

async fn a_url_stands_in_for_any_provider(rig: &mut Rig) {
    put(
        rig,
        "config/eip/environments/boxed.toml",
        "provider = 'docker'\nconfiguration.image = 'absent'",
    );
    let url = &rig.options.backend["endpoint"];
    assert!(
        ok(rig, &format!("eip --on boxed --url {url} info")).await.starts_with("device       rig")
    );
    fails(rig, "eip --image other info", "has no image").await;
    fails(rig, &format!("eip --on local --url {url} info"), "for a named environment").await;
}

async fn another_image_gets_its_own_container(rig: &mut Rig) {
    let id = docker(&["image", "inspect", "-f", "{{.Id}}", engine::image()]);
    let script = format!(
        "eip run -- touch usual; eip --image {id} run -- touch other; eip --image {id} ls; eip env info $N | grep -c 'images *{id}'; eip env destroy -y $N --image {id}; eip ls"
    );
    assert_eq!(ok(rig, &script).await, "other\n1\nusual\n");
}

async fn destroying_without_a_state_finds_it_or_says_so(rig: &mut Rig) {
    ok(rig, "eip env up $N").await;
    let advice = format!("docker rm -fv a13n-{}", rig.options.environment_id);
    fails(rig, "XDG_STATE_HOME=$PWD/other eip env destroy -y $N", &advice).await;
    assert_eq!(engine::containers(&rig.options.environment_id).len(), 1);
    let script = "rm -r $XDG_STATE_HOME; eip env destroy -y $N; find $XDG_STATE_HOME -type f";
    assert_eq!(ok(rig, script).await, "");
    assert!(engine::containers(&rig.options.environment_id).is_empty());
    let (code, _, said) = shell(rig, "eip env destroy -y $N").await;
    assert!(code == 0 && said.contains("no target was found"), "{said}");
}

async fn a_name_that_may_mean_another_target_destroys_nothing(rig: &mut Rig) {
    let namesake = format!("work/.eip/environments/{}.toml", rig.options.environment_id);
    ok(rig, "eip run -- touch kept").await;
    put(rig, &namesake, TWO_LINES);
    for step in ["destroy $N --yes", "stop $N"] {
        fails(rig, &format!("eip env {step}"), "is defined by both").await;
    }
    // The name now means the project's broken manifest, and the state is not that one's.
    put(rig, &namesake, "provider = ");
    let destroy = "rm $XDG_CONFIG_HOME/eip/environments/$N.json; eip env destroy $N --yes";
    fails(rig, destroy, "it is not TOML").await;
    assert_eq!(ok(rig, "rm -r .eip; eip ls").await, "kept\n");
}
