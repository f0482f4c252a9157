//! `read`, `patch` and `write`.

use std::os::unix::fs::PermissionsExt;

use envd_client::tools::{Tool, Toolbox};
use serde_json::json;

use super::Agent;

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
