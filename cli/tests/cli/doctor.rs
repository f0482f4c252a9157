//! `eip doctor`.

use serde_json::Value;

use crate::rig::*;

/// The exit code, and the checks that did not pass, each as `verdict check`.
fn troubles(folder: &Folder, line: &str) -> (i32, Vec<String>) {
    let (code, stdout, _) =
        folder.run(&format!("export DOCKER_HOST=unix://$PWD/absent; {line} --json doctor"));
    assert!(!stdout.contains("-secret"), "{stdout}");
    let findings = stdout.lines().map(|line| line.parse::<Value>().unwrap());
    // Whether a sandbox works is up to the machine.
    let troubles =
        findings.filter(|it| it["verdict"] != "ok" && it["check"] != "sandbox").map(|it| {
            assert!(it["next_step"].as_str().is_some_and(|step| step.ends_with('.')), "{it}");
            format!("{} {}", it["verdict"].as_str().unwrap(), it["check"].as_str().unwrap())
        });
    (code, troubles.collect())
}

#[test]
fn only_what_the_target_needs_is_a_failure() {
    let folder = Folder::new();
    folder.ok(r#"echo '{"full_control": false}' > files.json"#);
    for (line, code, expected) in [
        ("eip", 0, &["note docker"][..]),
        ("eip --on docker:none", 1, &["failed docker", "failed target"]),
        ("EIP_GUEST_DAEMON=/bin/sh eip", 0, &["note guest daemon", "note docker"]),
        ("HTTPS_PROXY=http://me:a-secret@127.0.0.1:1 eip", 0, &["note docker", "note proxy"]),
        ("TMPDIR=$PWD/files.json eip", 1, &["note docker", "failed disk", "failed target"]),
        (
            "eip --on 'stdio:envd stdio --config files.json'",
            1,
            &["note docker", "failed its commands"],
        ),
    ] {
        let found = troubles(
            &folder,
            &format!("unset HTTPS_PROXY https_proxy ALL_PROXY all_proxy; {line}"),
        );
        assert_eq!(
            (found.0, &*Vec::from_iter(found.1.iter().map(String::as_str))),
            (code, expected),
            "{line}"
        );
    }
}
