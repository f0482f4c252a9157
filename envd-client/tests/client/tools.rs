//! The tools that a model calls.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use eip_envd::Config;
use envd_client::tools::{Tool, Toolbox};
use serde_json::{Value, json};

use crate::rig::*;

struct Agent {
    toolbox: Toolbox,
    rig: Rig,
}

impl Agent {
    async fn new(script: &str) -> Self {
        let rig =
            Rig::with(Carrier::Pipe, Config::full_control(), Duration::from_millis(200)).await;
        rig.session.set_env("TMPDIR", rig.local("").to_str().unwrap());
        assert!(rig.session.shell(script).status().await.unwrap().success());
        Self { toolbox: Toolbox::open(rig.session.clone(), ".", Tool::ALL).await.unwrap(), rig }
    }

    /// The reply, with `@` for the working directory, and `!` before an error.
    async fn call(&self, tool: &str, arguments: Value) -> String {
        let reply = self.toolbox.call(tool, arguments).await;
        let here = self.rig.session.descriptor().working_directory.as_str();
        format!("{}{}", if reply.is_error { "!" } else { "" }, reply.text.replace(here, "@"))
    }

    /// An expected text that ends in `…` is a beginning.
    async fn expect(&self, tool: &str, cases: impl IntoIterator<Item = (Value, &str)>) {
        for (arguments, expected) in cases {
            let reply = self.call(tool, arguments.clone()).await;
            let holds = expected
                .strip_suffix('…')
                .map_or(reply == expected, |start| reply.starts_with(start));
            assert!(holds, "{tool} {arguments}:\n{reply:.600}\nexpected:\n{expected}");
        }
    }
}

fn block(old: &str, new: &str) -> String {
    format!("<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n")
}

#[tokio::test]
async fn read_keeps_to_its_budgets() {
    let agent = Agent::new(
        r"seq 2500 > n; printf 'a\r\n\377b\n' > odd; printf 'a\0' > bin; touch empty; mkfifo pipe
        printf '%060000d\nend' 0 > long; for n in 1 2 3; do printf '%020000d\n' 0; done > wide",
    )
    .await;
    let cases = [
        (
            json!({ "path": "n", "offset": 3, "limit": 2 }),
            "3\n4\n\n[Showing lines 3-4. Use offset=5 to continue.]",
        ),
        (json!({ "path": "n", "offset": 2500, "limit": null }), "2500"),
        (json!({ "path": "n", "offset": 2501 }), "!offset exceeds file length"),
        (json!({ "path": "n", "offset": 0 }), "!invalid arguments: offset…"),
        (json!({ "path": "odd" }), "a\n\u{fffd}b"),
        (json!({ "path": "empty" }), ""),
        (json!({ "path": "long" }), "[Line 1 is longer than…"),
        (json!({ "path": "long", "offset": 2 }), "end"),
        (json!({ "path": "bin" }), "!file is binary: `@/bin`"),
        (json!({ "path": "pipe" }), "!path is not a regular file: `@/pipe`"),
        (json!({ "path": "." }), "!path is a directory: `@`"),
        (json!({ "path": "absent" }), "!file not found: `@/absent`"),
    ];
    agent.expect("read", cases).await;
    for (path, note) in
        [("n", "1-2000. Use offset=2001"), ("wide", "1-2 (51200 byte limit). Use offset=3")]
    {
        assert!(
            agent
                .call("read", json!({ "path": path }))
                .await
                .ends_with(&format!("[Showing lines {note} to continue.]"))
        );
    }
}

#[tokio::test]
async fn find_and_grep_choose_files_as_ripgrep_does() {
    let agent = Agent::new(
        r"mkdir .git sub; echo built > .gitignore; echo hit > built; echo hit > .git/x; printf 'hit\0' > bin
        printf 'one\nhit hit\ntwo\nthree\nfour\nHIT\n' > sub/a.py; echo hit > .b.TXT; touch -d @5 old.txt",
    )
    .await;
    let cases = [
        (json!({ "pattern": "*.txt" }), "Search directory: @\n.b.TXT\nold.txt"),
        (json!({ "pattern": "*.py" }), "Search directory: @\nNo files matched."),
        (json!({ "pattern": "**/*.{py,c}" }), "Search directory: @\nsub/a.py"),
        (
            json!({ "pattern": "*.txt", "limit": 1 }),
            "Search directory: @\n.b.TXT\n2 files matched; returned first 1…",
        ),
    ];
    agent.expect("find", cases).await;
    let cases = [
        (json!({ "pattern": "hit" }), "Search path: .\n.b.TXT:1:hit\nsub/a.py:2:hit hit"),
        (
            json!({ "pattern": "hit", "outputMode": "count", "ignore_case": true, "type": "py" }),
            "Search path: .\nsub/a.py:3",
        ),
        (
            json!({ "pattern": "hit", "outputMode": "files_with_matches", "glob": "!*.py" }),
            "Search path: .\n.b.TXT",
        ),
        (
            json!({ "pattern": "one|HIT", "context": 1, "path": "sub" }),
            "Search path: sub\nsub/a.py:1:one\nsub/a.py:2:hit hit\n--\nsub/a.py:5:four\nsub/a.py:6:HIT",
        ),
        (
            json!({ "pattern": "two.three", "multiline": true }),
            "Search path: .\nsub/a.py:3:two\nthree",
        ),
        (
            json!({ "pattern": "hit", "limit": 1 }),
            "Search path: .\n.b.TXT:1:hit\n\n[Showing first 1 matches; more remain.]",
        ),
        (json!({ "pattern": "h.t", "literal": true }), "Search path: .\nNo matches."),
        (
            json!({ "pattern": "two", "path": "sub", "glob": "sub/*.py", "limit": 2.0 }),
            "Search path: sub\nsub/a.py:3:two",
        ),
        (json!({ "pattern": r"two\nthree" }), "!the pattern has a newline…"),
        (json!({ "pattern": "(" }), "!invalid regex…"),
        (json!({ "pattern": "x", "type": "klingon" }), "!unknown file type…"),
        (json!({ "pattern": "x", "path": "bin" }), "!file is binary…"),
    ];
    agent.expect("grep", cases).await;
}

#[tokio::test]
async fn patch_changes_only_what_it_matched() {
    let agent = Agent::new(
        "printf '\u{feff}a — b  \\r\\nsay “hi”  \\r\\nend\\nend' > f; chmod 751 f; ln -s f link",
    )
    .await;
    let cases = [
        (
            json!({ "path": "link", "edits": block("say \"hi\"", "x\ny") }),
            "Applied 1 edit to @/link.",
        ),
        (
            json!({ "path": "f", "edits": block("x", "z") + &block("end", "") }),
            "!The search of edit 2 matches 2 times…",
        ),
    ];
    agent.expect("patch", cases).await;
    agent
        .expect(
            "write",
            [(json!({ "path": "f/x", "content": "" }), "!parent is not a directory: `@/f/x`")],
        )
        .await;
    assert_eq!(agent.rig.get("f"), "\u{feff}a — b  \r\nx\r\ny  \r\nend\nend");
    assert_eq!(
        std::fs::metadata(agent.rig.local("f")).unwrap().permissions().mode() & 0o777,
        0o751
    );
    assert!(agent.rig.local("link").is_symlink());
}

#[tokio::test]
async fn patches_from_two_hosts_all_land() {
    let agent = Agent::new("for n in 0 1 2 3 4 5 6 7; do echo old$n; done > f").await;
    let patches = (0..8).map(async |n| {
        let other = Toolbox::open(agent.rig.session.clone(), ".", &[Tool::Patch]).await.unwrap();
        other.call("patch", json!({ "path": "f", "edits": block(&format!("old{n}"), "new") })).await
    });
    assert!(futures_util::future::join_all(patches).await.iter().all(|reply| !reply.is_error));
    assert_eq!(agent.rig.get("f"), "new\n".repeat(8));
}

#[tokio::test]
async fn bash_keeps_the_tail_and_a_log() {
    let agent = Agent::new("true").await;
    let cases = [
        (json!({ "command": "true" }), "(no output)"),
        (
            json!({ "command": "echo a; echo b >&2; cat; exit 3" }),
            "!a\nb\n\n[Command exited with code 3]",
        ),
        (
            json!({ "command": "sleep 600", "timeout": 0.05 }),
            "!(no output)\n\n[Command timed out after 0.05 seconds]",
        ),
        (json!({ "command": "true", "timeout": -1 }), "!a time must be…"),
    ];
    agent.expect("bash", cases).await;
    let flood = agent.call("bash", json!({ "command": "seq 100000" })).await;
    assert!(flood.starts_with("98001\n"), "{flood:.100}");
    let log = flood.rsplit_once("Full output: @/").unwrap().1.trim_end_matches(']');
    agent.expect("read", [(json!({ "path": log, "offset": 77, "limit": 1 }), "77\n…")]).await;
    assert_eq!(agent.rig.get(log).lines().count(), 100_000);
}

#[tokio::test]
async fn a_dropped_call_ends_its_command() {
    let (agent, tether) = (Agent::new("true").await, Tether::new().await);
    for tool in ["bash", "shell"] {
        let died = tokio::select! {
            reply = agent.call(tool, json!({ "command": tether.script() })) => panic!("{reply}"),
            died = tether.started() => died,
        };
        died.await;
    }
    assert_eq!(agent.toolbox.needs_recovery(), None);
}

#[tokio::test]
async fn an_unknown_outcome_blocks_every_later_call() {
    let (agent, tether) = (Agent::new("true").await, Tether::new().await);
    let cut = async {
        drop(tether.started().await);
        agent.rig.relay.go_down();
        agent.rig.relay.cut();
    };
    let (reply, ()) = tokio::join!(agent.call("bash", json!({ "command": tether.script() })), cut);
    assert!(reply.starts_with("!The environment needs recovery"), "{reply}");
    assert!(agent.call("read", json!({ "path": "f" })).await.contains(&tether.script()));
}

#[tokio::test]
async fn the_further_tools_keep_state() {
    let agent = Agent::new("mkdir sub").await;
    agent
        .expect(
            "shell",
            [
                (json!({ "command": "cd sub; a=1" }), "(no output)"),
                (json!({ "command": "echo $a; pwd" }), "1\n@/sub"),
            ],
        )
        .await;
    for (tool, arguments, expected) in [
        (
            "job_start",
            json!({ "command": "read name; echo hi $name", "terminal": true }),
            "Started job 1.",
        ),
        ("job_input", json!({ "id": 1, "text": "you\r" }), "Sent 4 bytes."),
        (
            "job_output",
            json!({ "id": 1, "wait": 60 }),
            "you\r\nhi you\n\n[Command exited with code 0]",
        ),
        ("job_screen", json!({ "id": 1 }), "you\nhi you\n\n[Cursor at row 3, column 1]…"),
        ("job_start", json!({ "command": "sleep 600" }), "Started job 2."),
        ("job_kill", json!({ "id": 2 }), "Job 2 is over…"),
        ("job_kill", json!({ "id": 3 }), "!there is no job 3"),
    ] {
        agent.expect(tool, [(arguments, expected)]).await;
    }
}

#[tokio::test]
async fn the_check_says_what_the_guest_lacks() {
    let rig = Rig::with(Carrier::Pipe, Config::from_json(json!({})).unwrap(), Duration::ZERO).await;
    let refusal = Toolbox::open(rig.session.clone(), ".", Tool::STANDARD).await.unwrap_err();
    assert!(refusal.to_string().contains("`bash` needs a shell"), "{refusal}");
    assert!(Toolbox::open(rig.session.clone(), "absent", &[Tool::Read]).await.is_err());
    Toolbox::open(rig.session.clone(), ".", &[Tool::Read]).await.unwrap();
}
