//! The logs of both programs.

use std::io::Read;

use serde_json::Value;

use crate::rig::*;

/// Uses the target with a secret in each place that no log may show.
const WORK: &str = r#"echo content-secret | eip cp - :file
    eip --var KEY=value-secret run -n echo argument-secret > /dev/null
    ! eip grep 'pattern-secret(' 2> /dev/null
    ! eip call file.stat '{"path": "param-secret"}' &> /dev/null"#;

#[test]
fn the_daemon_logs_each_call_and_refusal_and_no_secret() {
    let folder = Folder::new();
    folder.ok("echo token-secret > token");
    let mut envd = folder
        .start("env RUST_LOG=trace envd serve --listen 127.0.0.1:0 --token-file token 2> log");
    let line = line_from(envd.0.stdout.as_mut(), "eip --on");
    let url = line.split(' ').nth(2).unwrap();
    folder.fails(&format!("EIP_TOKEN=wrong-secret eip --on {url} info"), 2, "refused the token");
    folder.ok(&format!("export EIP_TARGET={url} EIP_TOKEN=token-secret; {WORK}"));
    folder.ok(&format!("kill {}", envd.0.id()));
    envd.0.wait().unwrap();

    let log = folder.ok("cat log");
    assert!(!log.contains("-secret"), "{log}");
    let records: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
    let refusal = records.iter().find(|record| record["message"] == "refused").unwrap();
    assert_eq!(refusal["reason"], "the token is missing or wrong");
    let is_start = |record: &&Value| record["spans"][1]["method"] == "x.process.start";
    let start = records.iter().filter(is_start).find(|record| record["outcome"] == "ok").unwrap();
    assert!(start["ms"].is_number() && start["spans"][0]["carrier"] == "http", "{start}");
}

#[test]
fn by_default_a_call_is_not_logged() {
    let folder = Folder::new();
    let mut envd = folder.start("env -u RUST_LOG envd serve --listen 127.0.0.1:0");
    folder.ok(&line_from(envd.0.stdout.as_mut(), "eip --on"));
    folder.ok(&format!("kill {}", envd.0.id()));
    let mut log = String::new();
    envd.0.stderr.as_mut().unwrap().read_to_string(&mut log).unwrap();
    assert_eq!(log, "");
}

#[test]
fn verbose_shows_each_call_of_eip_and_no_secret() {
    let folder = Folder::new();
    let log = folder
        .ok(&format!("eip() {{ command eip -v \"$@\" 2>> log; }}; {WORK}; grep -v '^eip: ' log"));
    assert!(log.contains(r#"called method="x.process.start""#), "{log}");
    assert!(!log.lines().any(|line| line.contains("DEBUG") && line.contains("-secret")), "{log}");
    folder.fails("eip grep -v pattern", 2, "unexpected argument '-v'");
    let json = folder.ok("eip -v --log-format json run true 2>&1");
    assert!(json.lines().count() > 4 && json.lines().all(|line| line.parse::<Value>().is_ok()));
}

#[test]
fn a_resident_daemons_log_can_be_fetched() {
    let folder = Folder::new();
    let log = folder.ok(&format!(
        r#"echo '{{"disconnect_grace_ms": 1000}}' > short.json
        export EIP_TARGET='stdio:envd attach --dir . --config short.json'; {WORK}; eip logs --daemon"#
    ));
    assert!(log.contains("a command has ended") && !log.contains("-secret"), "{log}");
    folder.fails("eip logs --daemon", 2, "keeps no log file");
}
