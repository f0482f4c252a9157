//! The specification's example daemon: as it is, and with each fault of `faults.json`.

use std::fs::read_to_string;

use serde_json::{Value, json};
use tokio::process::Command;

use crate::conformance::{assert_passed, tool, with_outcome};
use crate::rig::Scratch;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite => it_meets_core_and_files, random_calls_fit_the_model, a_random_failure_is_shrunk);
    for fault in faults() {
        let name = format!("example::{}_is_caught", fault["name"].as_str().unwrap());
        suite.add(name, true, async move || is_caught(fault).await);
    }
}

fn file(name: &str) -> String {
    read_to_string(eip_testing::root().join("eip-spec/examples").join(name)).unwrap()
}

fn faults() -> Vec<Value> {
    serde_json::from_str(&file("faults.json")).unwrap()
}

/// The tool, aimed at the example with `old` replaced by `new`.
pub(crate) async fn changed(scratch: &Scratch, old: &str, new: &str) -> Command {
    let source = file("daemon.py");
    assert!(source.contains(old), "{old}");
    let source =
        source.replacen(old, new, 1).replacen("/usr/bin/env python3", "/usr/bin/python3", 1);
    // It reads the schema from beside its own folder.
    _ = std::os::unix::fs::symlink(eip_testing::root().join("eip-spec/spec"), scratch.join("spec"));
    let mut tool = tool();
    tool.arg("--daemon").arg(scratch.program("work/daemon.py", &source).await);
    tool.args(["--carrier", "stdio", "--timeout", "30", "--exchanges"])
        .arg(scratch.join("exchanges"));
    tool
}

pub(crate) async fn sound(scratch: &Scratch) -> Command {
    changed(scratch, "", "").await
}

pub(crate) async fn with_fault(scratch: &Scratch, name: &str) -> Command {
    let fault = faults().into_iter().find(|fault| fault["name"] == name).unwrap();
    changed(scratch, fault["old"].as_str().unwrap(), fault["new"].as_str().unwrap()).await
}

async fn it_meets_core_and_files() {
    let scratch = Scratch::new(json!({}));
    let output = sound(&scratch).await.args(["--require", "core,files"]).output().await.unwrap();
    assert_passed(&output, 55);
    let summary = String::from_utf8_lossy(&output.stderr);
    for line in ["core         met", "files        met", "commands     not offered"] {
        assert!(summary.contains(line), "{summary}");
    }
}

async fn is_caught(fault: Value) {
    let scratch = Scratch::new(json!({}));
    let mut tool = with_fault(&scratch, fault["name"].as_str().unwrap()).await;
    let output = tool.args(["--strict", fault["rule"].as_str().unwrap()]).output().await.unwrap();
    assert!(!with_outcome(&output, "failed").is_empty(), "{output:?}");
    assert_eq!(output.status.code(), Some(1));
}

async fn random_calls_fit_the_model() {
    let scratch = Scratch::new(json!({}));
    assert_passed(&sound(&scratch).await.args(["--random", "5"]).output().await.unwrap(), 5);
}

async fn a_random_failure_is_shrunk() {
    let scratch = Scratch::new(json!({}));
    let mut tool = with_fault(&scratch, "replay_runs_again").await;
    let output = tool.args(["--random", "4"]).output().await.unwrap();
    let failed = with_outcome(&output, "failed");
    let calls: Vec<_> = failed[0]["failure"]["sent"].as_str().unwrap().split("; ").collect();
    assert!(calls.len() <= 3 && calls.last() == Some(&"Repeat"), "{calls:?}");
}
