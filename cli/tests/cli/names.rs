//! What `eip env` says of a name, with no backend.

use crate::rig::Folder;

#[test]
fn a_refused_name_is_told_the_rule_that_it_breaks() {
    let here = Folder::new();
    for (name, rule) in [
        ("-x", "must start with a letter or a digit"),
        ("local-env", "a final `-env`"),
        (&"x".repeat(129), "at most 128 characters"),
        ("a/b", "must be letters, digits"),
    ] {
        here.fails(
            &format!("DOCKER_HOST=unix://$PWD/no.sock eip env create --image x -- {name}"),
            2,
            rule,
        );
        here.fails(&format!("eip init --image x -- {name}"), 2, rule);
    }
}

#[test]
fn info_shows_labels_and_limits() {
    let here = Folder::new();
    std::fs::create_dir_all(here.join(".eip/environments")).unwrap();
    // It is not trusted, so no engine is asked.
    let manifest =
        "provider = 'docker'\nttl_seconds = 7200\nidle_limit_seconds = 90\nlabels.run = '7'";
    std::fs::write(here.join(".eip/environments/trial.toml"), manifest).unwrap();
    let shown = here.ok("eip env info trial | grep -E '^(labels|ttl|idle)' | tr -s ' '");
    assert_eq!(shown, "labels run=7\nttl 2h\nidle limit 1m 30s\n");
    let all: serde_json::Value =
        serde_json::from_str(&here.ok("eip env info trial --json")).unwrap();
    assert_eq!(
        serde_json::json!([all["labels"], all["ttl_seconds"], all["idle_limit_seconds"]]),
        serde_json::json!([{ "run": "7" }, 7200.0, 90.0])
    );
}
