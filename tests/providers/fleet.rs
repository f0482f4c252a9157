//! Many environments, and their end.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::routing::get;
use eip_providers::{
    Access, Batch, Category, Connection, Error, Options, Place, Provider, Recipe, Recovery, Result,
    Spec, Status, Store, async_trait,
};
use serde_json::{Value, json};

use crate::command_line::{fails, ok, shell};
use crate::docker::engine::{self, containers, docker};
use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [Kind::Docker] =>
        create_needs_no_file_and_its_name_goes_with_it,
        create_neither_takes_nor_removes_a_container_from_before,
        a_create_that_fails_removes_the_container_that_it_made,
        prune_takes_every_match_and_nothing_foreign,
        prune_refuses_a_flag_that_would_not_narrow_it,
        prune_leaves_nothing_of_a_host_that_was_killed,
        prune_frees_a_name_whose_state_was_never_saved,
        prune_frees_the_name_of_a_create_only_once_that_has_ended,
        a_search_says_which_manifest_it_has_skipped,
        a_container_stops_at_its_ttl_or_when_idle,
        a_resumed_container_loses_its_old_daemons_whoever_its_user,
    );
    cases!(suite, [Kind::Docker, Kind::E2b] => looking_starts_nothing);
    cases!(suite, [Kind::Docker, Kind::E2b, Kind::Kubernetes] => a_batch_is_found_by_its_label_and_pruned);
    cases!(suite, [Kind::Direct] => a_batch_is_bounded_and_tries_again_only_what_can_pass, what_creates_nothing_takes_no_label);
}

fn create(name: &str) -> String {
    format!("eip env create {name} --image {} --label test=$N", engine::image())
}

async fn create_needs_no_file_and_its_name_goes_with_it(rig: &mut Rig) {
    let create = create("$N-a");
    let script = format!(
        "{create} --label 'note=a \"b\" = ü' | cut -d' ' -f2-; eip --on $N-a run -- touch kept; eip --on $N-a ls
        eip env list --all --label test=$N --json | grep -o '\"note.*ü\"'"
    );
    assert_eq!(ok(rig, &script).await, "has been created\nkept\n\"note\":\"a \\\"b\\\" = ü\"\n");
    fails(rig, &create, "already; choose another name").await;
    ok(rig, &format!("eip env destroy $N-a --yes; {create}; eip env prune --label test=$N --yes"))
        .await;
    for (flags, complaint) in [
        ("", "needs --image"),
        ("--image 127.0.0.1:1/absent", "cannot pull"),
        ("--image x --label eip.owner=me", "one of ours"),
        ("--image 127.0.0.1:1/absent --label a=1 --label a=2", "--label a is given twice"),
        ("--image x --ttl 10ms", "from a second"),
        ("--image x --var A=b", "--var is not stored"),
        ("--image x --provider command", "has no image"),
    ] {
        fails(rig, &format!("eip env create $N-a {flags}"), complaint).await;
    }
    fails(rig, "eip env list --all --label a=1 --label a=2", "--label a is given twice").await;
    fails(rig, "eip --on $N-a ls", "there is no environment").await;
    assert!(containers(&rig.options.environment_id).is_empty());
}

async fn create_neither_takes_nor_removes_a_container_from_before(rig: &mut Rig) {
    let create = create("$N-a");
    ok(rig, &create).await;
    let before = containers(&rig.options.environment_id);
    for flags in ["--entrypoint", "--ttl 1h"] {
        let script = format!("rm -r ../state; {create} {flags}");
        fails(rig, &script, "still has a target from before").await;
        assert_eq!(containers(&rig.options.environment_id), before);
    }
    ok(rig, &format!("eip env destroy $N-a --yes; {create}")).await;
    assert_ne!(containers(&rig.options.environment_id), before);
}

async fn a_create_that_fails_removes_the_container_that_it_made(rig: &mut Rig) {
    rig.configuration["init_script"] = "false".into();
    let store = Store::new(rig.path("config"), rig.path("state"));
    let name = &rig.options.environment_id;
    let error = store.create(name, &Recipe::new(rig.spec()), &Access::default()).await.unwrap_err();
    assert!(error.to_string().contains("init script failed"), "{error}");
    assert!(containers(name).is_empty() && store.list().is_empty());
}

async fn prune_takes_every_match_and_nothing_foreign(rig: &mut Rig) {
    let script = format!(
        r#"{{ {} --label kind=old; {} --label kind=old; eip env stop $N-b; }} > /dev/null
        image=$(docker commit $(docker ps -q --filter name=a13n-$N-a)); trap "docker rm -f a13n-$N-foreign > /dev/null; docker rmi -f $image &> /dev/null" EXIT
        docker create --name a13n-$N-foreign $image > /dev/null
        eip env create $N-c --image $image --label test=$N > /dev/null
        rm -r ../state
        names() {{ {{ grep -o "$N-." || true; }} | sort | cut -c${{#N}}- | cut -c3 | xargs; }}
        eip env list --all --label test=$N | names
        eip env prune --label test=$N --label kind --dry-run | names
        eip env prune --label test=$N --older-than 1h --yes 2>&1 | grep -o 'nothing matches'
        eip env prune --label test=$N 2>&1 | grep -o -- --yes || true
        eip env prune --label test=$N --label kind=old --yes | names
        docker ps -a --format '{{{{.Names}}}}' | names
        eip env prune --label test=$N --yes | names"#,
        create("$N-a"),
        create("$N-b")
    );
    assert_eq!(ok(rig, &script).await, "a b c\na b\nnothing matches\n--yes\na b\nc f\nc\n");
    // The name of the machine is a part of the owner.
    let elsewhere =
        format!("unshare -ru sh -c 'hostname elsewhere; exec \"$@\"' sh {}", create("$N-d"));
    ok(rig, &elsewhere).await;
    assert!(shell(rig, "eip env prune --label test=$N --yes").await.2.contains("nothing matches"));
    assert!(
        ok(rig, "eip env prune --label test=$N --any-owner --yes").await.starts_with("removed")
    );
}

async fn prune_refuses_a_flag_that_would_not_narrow_it(rig: &mut Rig) {
    ok(rig, &create("$N-a")).await;
    for flag in ["--on $N", "--image other", "--url http://127.0.0.1:1"] {
        for step in ["prune --yes", "list --all"] {
            fails(rig, &format!("eip {flag} env {step} --label test=$N"), "do not narrow").await;
            fails(rig, &format!("eip env {step} --label test=$N {flag}"), "do not narrow").await;
        }
    }
    assert_eq!(containers(&rig.options.environment_id).len(), 1);
}

async fn prune_leaves_nothing_of_a_host_that_was_killed(rig: &mut Rig) {
    let script = format!(
        r#"for n in 1 2 3 4; do {} > /dev/null & hosts="${{hosts-}} $!"; done; disown -a
        until [ $(docker ps -aq --filter label=test=$N | wc -l) = 4 ]; do sleep 0.01; done
        kill -KILL $hosts 2> /dev/null || true; rm -rf ../state
        eip env prune --label test=$N --yes | wc -l"#,
        create("$N-$n")
    );
    assert_eq!(ok(rig, &script).await, "4\n");
    assert!(containers(&rig.options.environment_id).is_empty());
}

async fn prune_frees_a_name_whose_state_was_never_saved(rig: &mut Rig) {
    let create = create("$N-a");
    let script = format!(
        "{create}; rm ../state/eip/environments/$N-a.json; eip env prune --label test=$N --yes"
    );
    ok(rig, &script).await;
    ok(rig, &create).await;
}

async fn prune_frees_the_name_of_a_create_only_once_that_has_ended(rig: &mut Rig) {
    // This engine has no container, and says when it is asked for an image, but never answers that.
    let (listener, address) = listen().await;
    let asked = rig.path("work/asked");
    let stall = async move || {
        std::fs::write(asked, "").unwrap();
        std::future::pending::<()>().await
    };
    let engine = axum::Router::new()
        .route("/_ping", get("OK"))
        .route("/containers/json", get("[]"))
        .route("/images/{*rest}", get(stall));
    serve(listener, engine);
    let script = format!(
        r#"export DOCKER_HOST=tcp://{address}
        taken() {{ eip env prune "$@" --yes 2> /dev/null; eip env list | grep -c "^$N-a" || true; }}
        {} & host=$!; disown; trap 'kill $host 2> /dev/null || true' EXIT
        until [ -e asked ]; do kill -0 $host; sleep 0.02; done
        taken --label test=$N
        kill -KILL $host; trap - EXIT; flock ../state/eip/environments/$N-a.lock true
        taken --label test=other; taken --label test=$N --older-than 1h; taken --label test=$N --dry-run > shown
        tail -n1 shown; taken --label test=$N"#,
        create("$N-a")
    );
    assert_eq!(ok(rig, &script).await, "1\n1\n1\n1\n0\n");
}

async fn a_container_stops_at_its_ttl_or_when_idle(rig: &mut Rig) {
    let script = format!(
        r#"ends() {{ docker wait $(docker ps -aq --filter name=a13n-$N-$1); }}
        {{ {} --idle-limit 8s; eip --on $N-busy run -d -- sleep 600 > job
        {} --ttl 15s; eip --on $N-timed run -d -c 'touch kept; sleep 600'
        {} --idle-limit 8s; }} > /dev/null
        ends idle; ends timed
        eip --on $N-busy ps | grep -c running; eip --on $N-busy kill $(cat job); ends busy
        eip --on $N-timed ls"#,
        create("$N-busy"),
        create("$N-timed"),
        create("$N-idle"),
    );
    assert_eq!(ok(rig, &script).await, "0\n0\n1\n0\nkept\n");
}

async fn a_resumed_container_loses_its_old_daemons_whoever_its_user(rig: &mut Rig) {
    rig.configuration["user"] = "1000".into();
    rig.enter().await.close().await.unwrap();
    let container = containers(&rig.options.environment_id).remove(0);
    docker(&[
        "exec",
        "-u0",
        &container,
        "touch",
        "-d",
        "2001-01-01",
        "/.eip/bin/envd-0000000000000000",
    ]);
    rig.environment().stop().await.unwrap();
    let script =
        "while [ -e /.eip/bin/envd-0000000000000000 ]; do sleep 0.05; done; ls /.eip/bin | wc -l";
    assert_eq!(sh(rig.enter().await.session(), script).await, "2\n");
}

async fn a_search_says_which_manifest_it_has_skipped(rig: &mut Rig) {
    crate::named::put(rig, "config/eip/environments/broken.toml", "provider = ");
    for step in ["list --all", "prune --yes"] {
        let (_, _, said) = shell(rig, &format!("eip env {step} --label test=$N")).await;
        assert!(said.contains("was skipped") && said.contains("broken.toml"), "{said}");
    }
}

async fn looking_starts_nothing(rig: &mut Rig) {
    let advice =
        format!("looking starts nothing; `eip env up {}` does", rig.options.environment_id);
    for (step, status) in [("true", "absent"), ("eip env up $N; eip env stop $N", "stopped")] {
        ok(rig, step).await;
        let (code, listed, note) = shell(rig, "eip ps").await;
        assert!((code, &*listed) == (0, "") && note.contains(&format!("it is {status}")), "{note}");
        for look in ["logs 1", "logs --daemon", "sessions", "kill 1"] {
            fails(rig, &format!("eip {look}"), &advice).await;
        }
        assert_eq!(ok(rig, "eip env info $N | sed -n 's/^status *//p'").await.trim(), status);
    }
}

async fn a_batch_is_found_by_its_label_and_pruned(rig: &mut Rig) {
    let name = rig.options.environment_id.clone();
    let bind = |n| {
        let mut options = rig.options.clone();
        (options.environment_id, options.state) = (format!("{name}-{n}"), Default::default());
        options.labels = [("test".into(), name.clone()), ("n".into(), format!("{n}"))].into();
        rig.catalog.environment(&rig.spec(), options).unwrap()
    };
    for entered in Batch::default().enter((0..3).map(bind)).await {
        entered.unwrap().close().await.unwrap();
    }
    Batch::default().destroy([bind(0)]).await.remove(0).unwrap();
    let search = format!("--provider {} --label test=$N", rig.key);
    // The usual backend is asked too, and must be this one.
    let usual = match rig.kind {
        Kind::E2b => format!("export E2B_API_URL={};", rig.options.backend["api_url"]),
        _ => String::new(),
    };
    let script = format!(
        "{usual} eip env prune {search} --label n=1 --yes; eip env list --all {search} --json"
    );
    let said = ok(rig, &script).await;
    let (removed, left) = said.split_once('\n').unwrap();
    let left: Value = serde_json::from_str(left).unwrap();
    assert_eq!(removed, format!("removed {name}-1"));
    assert_eq!(
        json!([left["labels"]["n"], left["status"], left["is_own"]]),
        json!(["2", "running", true])
    );
    assert!(left["age_seconds"].as_u64().unwrap() < 180);
    ok(rig, &format!("{usual} eip env prune {search} --yes")).await;
    for n in 0..3 {
        assert_eq!(bind(n).reconcile().await.unwrap(), Status::Absent);
    }
}

/// Its environments fail as their configuration says, and count the attempts.
#[derive(Clone, Default)]
struct Faulty {
    fault: String,
    attempts: Arc<AtomicUsize>,
    running: Arc<AtomicUsize>,
    most: Arc<AtomicUsize>,
}

impl Provider for Faulty {
    fn keys(&self) -> Vec<&str> {
        vec!["test.faulty"]
    }

    fn schema(&self) -> Value {
        json!({})
    }

    fn validate(&self, _: &Spec) -> Result<()> {
        Ok(())
    }

    fn place(&self, spec: &Spec, _: Options) -> Result<Box<dyn Place>> {
        let fault = spec.configuration()["fault"].as_str().unwrap().into();
        Ok(Box::new(Self { fault, attempts: Arc::default(), ..self.clone() }))
    }
}

#[async_trait]
impl Place for Faulty {
    async fn connect(&self) -> Result<Connection> {
        self.most.fetch_max(self.running.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::task::yield_now().await;
        self.running.fetch_sub(1, SeqCst);
        let attempts = self.attempts.fetch_add(1, SeqCst) + 1;
        let error = |category| Error::new(category, "planted", attempts);
        Err(match &*self.fault {
            "limited" if attempts < 9 => {
                error(Category::Unavailable).with_recovery(Recovery::RetrySameOperation)
            }
            "unreached" => error(Category::Unavailable),
            "in doubt" => error(Category::UnknownOutcome),
            _ => error(Category::Denied),
        })
    }

    async fn reconcile(&self) -> Result<Status> {
        Ok(Status::Absent)
    }
}

async fn a_batch_is_bounded_and_tries_again_only_what_can_pass(rig: &mut Rig) {
    let provider = Faulty::default();
    let catalog = rig.catalog.with(provider.clone()).unwrap();
    let bind = |fault| {
        let spec = Spec::new("test.faulty", json!({ "fault": fault })).unwrap();
        catalog.environment(&spec, Options::new("any")).unwrap()
    };
    let all = ["limited", "denied", "unreached", "in doubt", "denied"].map(bind);
    let mut batch = Batch::default();
    batch.at_once = 3;
    tokio::time::pause();
    let outcomes = batch.enter(all).await;
    let attempts: Vec<_> = outcomes.into_iter().map(|it| it.unwrap_err().to_string()).collect();
    assert_eq!((attempts.join(" "), provider.most.load(SeqCst)), ("9 1 5 1 1".into(), 3));
}

async fn what_creates_nothing_takes_no_label(rig: &mut Rig) {
    rig.options.labels.insert("team".into(), "search".into());
    assert_eq!(rig.refusal().await.category(), Category::Unsupported);
}
