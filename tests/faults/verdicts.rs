//! What `eip-conformance` makes of a run as a whole, and what it reports.

use std::fs::{self, read_to_string};

use serde_json::json;
use tokio::process::Command;

use crate::conformance::{tool, with_outcome};
use crate::example::{changed, sound, with_fault};
use crate::rig::*;
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite =>
        what_did_not_run_is_no_pass,
        levels_narrow_and_exclusions_remove,
        known_failures_must_go_on_failing,
        a_setting_that_is_not_taken_leaves_its_profile_unmet,
        a_missing_tool_is_the_guests,
        reports_cover_a_daemon_that_does_not_start,
        a_daemons_text_stays_text,
        a_saved_exchange_has_no_token,
    );
}

async fn ends(tool: &mut Command, code: i32, words: &str) -> std::process::Output {
    let output = tool.output().await.unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && said.contains(words),
        "{}: {said}",
        output.status
    );
    output
}

async fn what_did_not_run_is_no_pass() {
    let scratch = Scratch::new(json!({}));
    for (arguments, code, words) in [
        ("RUN", 1, "no case ran"),
        ("RUN WRT-2", 1, "no case of RUN ran"),
        ("WRT-2 --require commands", 1, "the required profile commands is not met"),
        ("WRT-2 WRITE", 2, r#""WRITE" matches no rule"#),
        ("TTY must", 2, r#"nothing of "TTY" is left"#),
        ("WRT-2", 0, "holds in the cases that were chosen"),
    ] {
        ends(sound(&scratch).await.args(arguments.split(' ')), code, words).await;
    }
}

async fn levels_narrow_and_exclusions_remove() {
    let output = tool().args("--list ERR must --exclude ERR-1".split(' ')).output().await.unwrap();
    let listed = String::from_utf8(output.stdout).unwrap();
    let rules = ["ERR-1", "ERR-2", "ERR-3", "ERR-4", "MSG-1"];
    let is_listed = rules.map(|rule| listed.contains(&format!(r#""rule":"{rule}""#)));
    assert_eq!(is_listed, [false, true, true, false, false]);
}

async fn known_failures_must_go_on_failing() {
    let scratch = Scratch::new(json!({}));
    let list = scratch.join("known.txt");
    for (text, is_faulty, code, words) in [
        ("# None.\n", true, 1, "broken: WRT-2"),
        ("WRT-2 # It writes in place.\n", true, 0, "failed as known"),
        ("\u{feff}\r\n  wrt-2\r\n", true, 0, "failed as known"),
        ("WRT-2\n", false, 1, "WRT-2 now passes"),
        ("\nWRT-99\n", false, 2, "line 2"),
    ] {
        fs::write(&list, text).unwrap();
        let mut tool = match is_faulty {
            true => with_fault(&scratch, "write_is_not_atomic").await,
            false => sound(&scratch).await,
        };
        ends(tool.args(["WRT-2", "--expect-failures"]).arg(&list), code, words).await;
    }
}

async fn a_setting_that_is_not_taken_leaves_its_profile_unmet() {
    let scratch = Scratch::new(json!({}));
    let mut tool = changed(&scratch, "table[key] = value", "pass").await;
    let output = ends(tool.args(["SES-6", "MSG-3"]), 1, "nothing could check SES-6").await;
    let skipped = &with_outcome(&output, "skipped")[0];
    assert!(skipped["reason"].as_str().unwrap().contains("was not taken"), "{skipped}");
    assert_eq!(skipped["settings"][0]["idle_timeout_ms"], 2000);
    ends(tool.args(["--require", "core"]), 1, "broken: SES-6").await;
}

async fn a_missing_tool_is_the_guests() {
    let scratch = Scratch::new(json!({}));
    let mut tool = tool();
    tool.args(["--carrier", "stdio", "--timeout", "20", "RUN-2", "--daemon"]).arg(envd());
    let output = tool.env("PATH", scratch.join("work")).output().await.unwrap();
    let is_excused =
        |case: &serde_json::Value| case["reason"].as_str().unwrap().contains("the guest has no");
    assert!(with_outcome(&output, "skipped").iter().any(is_excused), "{output:?}");
    assert!(with_outcome(&output, "failed").is_empty(), "{output:?}");
}

async fn reports_cover_a_daemon_that_does_not_start() {
    let scratch = Scratch::new(json!({}));
    let mut tool = sound(&scratch).await;
    tool.args(["--daemon", "/bin/false", "MSG-1", "--junit"]).arg(scratch.join("r.xml"));
    ends(tool.arg("--html").arg(scratch.join("r.html")), 2, "/bin/false: no Session").await;
    for report in ["r.xml", "r.html"].map(|name| read_to_string(scratch.join(name)).unwrap()) {
        let parts = ["daemon.py", "MSG-1", "/bin/false", "no Session"];
        assert!(parts.iter().all(|part| report.contains(part)), "{report}");
    }
}

async fn a_daemons_text_stays_text() {
    let scratch = Scratch::new(json!({}));
    let markup = r#"raise SystemExit("<script>\x1b[2J")"#;
    let mut tool = changed(&scratch, "staged.replace(path)", markup).await;
    tool.args(["WRT-2", "--junit"])
        .arg(scratch.join("r.xml"))
        .arg("--html")
        .arg(scratch.join("r.html"));
    ends(&mut tool, 1, "broken: WRT-2").await;
    for report in ["r.xml", "r.html"].map(|name| read_to_string(scratch.join(name)).unwrap()) {
        assert!(report.contains("&lt;script&gt;"), "{report}");
        assert!(!report.contains("<script") && !report.contains('\x1b'), "{report}");
    }
}

async fn a_saved_exchange_has_no_token() {
    let scratch = Scratch::new(json!({}));
    // Each reply then has the token, in the folder's name. Each command prints it, and fails its case.
    let folder = scratch.join(TOKEN);
    fs::create_dir(&folder).unwrap();
    let shell = scratch.program("shell", &format!("#!/bin/sh\necho it is {TOKEN}")).await;
    scratch.configure(json!({ "default_shell": shell }));
    let (_daemon, address) = scratch.serve("exec").await;
    let mut tool = tool();
    tool.args(["--url", &format!("http://{address}"), "RUN-2", "--scratch"]).arg(&folder);
    tool.arg("--token-file")
        .arg(scratch.join("token"))
        .arg("--exchanges")
        .arg(scratch.join("saved"));
    let output = ends(&mut tool, 1, "broken: RUN-2").await;
    let failure = &with_outcome(&output, "failed")[0]["failure"];
    assert!(failure.to_string().contains("it is <token>"), "{failure}");
    let saved = read_to_string(failure["exchange"].as_str().unwrap()).unwrap();
    assert!(saved.contains("session.open") && saved.contains("<token>"), "{saved}");
    assert!(!saved.contains(TOKEN) && !String::from_utf8_lossy(&output.stdout).contains(TOKEN));
}
