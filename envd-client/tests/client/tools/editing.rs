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

#[tokio::test]
async fn a_file_that_is_read_and_changed_keeps_its_encoding_and_endings() {
    let wide =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    type Encode<'a> = &'a dyn Fn(&str) -> Vec<u8>;
    let encodings: [Encode; 7] = [
        &|text| text.replace('\n', "\r\r\n").into(),
        &|text| text.replace('\n', "\r\n").into(),
        &|text| text.replacen('\n', "\r\n", 1).into(),
        &|text| format!("\u{feff}{text}").into(),
        &|text| wide(&format!("\u{feff}{}", text.replace('\n', "\r\n")), u16::to_le_bytes),
        &|text| wide(&format!("\u{feff}{text}"), u16::to_be_bytes),
        &|text| text.chars().map(|next| u8::try_from(next).unwrap()).collect(),
    ];
    let agent = Agent::new("true").await;
    let file = agent.rig.local("f");
    for encode in encodings {
        std::fs::write(&file, encode("top\ncafé = 1\nend\nlast\n")).unwrap();
        let read = agent.call("read", json!({ "path": "f" })).await;
        assert_eq!(read.replace('\u{fffd}', "é"), "top\ncafé = 1\nend\nlast");

        let line = read.lines().nth(1).unwrap();
        let edits = block(&format!("{line}\nend"), &format!("{}\nend", line.replace('1', "2")));
        agent.expect("patch", [(json!({ "path": "f", "edits": edits }), "Applied…")]).await;
        assert_eq!(std::fs::read(&file).unwrap(), encode("top\ncafé = 2\nend\nlast\n"));

        let content = read.replace('1', "3") + "\n";
        agent.expect("write", [(json!({ "path": "f", "content": content }), "Wrote…")]).await;
        assert_eq!(std::fs::read(&file).unwrap(), encode("top\ncafé = 3\nend\nlast\n"));
    }
    let mixing = json!({ "path": "f", "edits": block("end", "thé") });
    agent.expect("patch", [(mixing, "!The file is not UTF-8, and its encoding is unknown…")]).await;
    let whole = json!({ "path": "f", "content": "thé" });
    let said = "Wrote 4 bytes to @/f. It was in another encoding, and is now UTF-8.";
    agent.expect("write", [(whole, said)]).await;
}

#[tokio::test]
async fn write_makes_folders_and_keeps_links() {
    let agent = Agent::new("printf 'a\\r\\n' > f; ln f twin; ln -s f link; ln -s gone lost").await;
    let cases = [
        ("link", "Wrote 3 bytes to @/link. It keeps its CRLF line endings."),
        ("new/er/f", "Wrote 2 bytes to @/new/er/f."),
        ("new", "!path is a directory: `@/new`"),
        ("lost", "!@/lost: is a link that leads to no file"),
    ];
    let cases = cases.map(|(path, reply)| (json!({ "path": path, "content": "b\n" }), reply));
    agent.expect("write", cases).await;
    assert_eq!(agent.rig.get("twin"), "b\r\n");
    agent.call("patch", json!({ "path": "twin", "edits": block("b", "c") })).await;
    assert_eq!(agent.rig.get("link"), "c\r\n");
}

#[tokio::test]
async fn a_name_that_only_looks_the_same_is_offered() {
    let agent = Agent::new("mkdir 'cafe\u{301}'; touch 'cafe\u{301}/9.41\u{202f}AM' README").await;
    let near = "!file not found: `@/café/9.41 AM`. Did you mean `@/cafe\u{301}/9.41\u{202f}AM`? \
                In JSON, that is \"@/cafe\\u0301/9.41\\u202fAM\".";
    let cases = [
        ("café/9.41 AM", near),
        ("readme", "!file not found: `@/readme`. Did you mean `@/README`?"),
        ("café/other", "!file not found: `@/café/other`"),
    ];
    agent.expect("read", cases.map(|(path, reply)| (json!({ "path": path }), reply))).await;
}

#[tokio::test]
async fn one_cut_fails_no_patch() {
    let agent = Agent::new("true").await;
    // The second is too long to be read or saved in one call.
    let long = "padding\n".repeat(10_000);
    for (padding, reading) in [("", "file.read_text"), (&long, "file.close_reader")] {
        for moment in ["old-text", reading, "new-text", "\"info\""] {
            std::fs::write(agent.rig.local("f"), format!("old-text\n{padding}")).unwrap();
            agent.rig.relay.cut_at(moment);
            let patch = json!({ "path": "f", "edits": block("old-text", "new-text") });
            agent.expect("patch", [(patch, "Applied 1 edit to @/f.")]).await;
            assert!(
                agent.rig.relay.has_cut() && agent.rig.get("f") == format!("new-text\n{padding}")
            );
        }
    }
}

#[tokio::test]
async fn no_tool_takes_the_parent_of_a_link_for_that_of_its_target() {
    let agent =
        Agent::new("mkdir -p store/package; ln -s store/package link; echo near > notes").await;
    let refusal = "!\"@/link\" is a link, so `..` leads to the parent of its target…";
    for (tool, arguments) in [
        ("read", json!({ "path": "link/../notes" })),
        ("write", json!({ "path": "link/../notes", "content": "lost" })),
        ("grep", json!({ "path": "link/..", "pattern": "near" })),
        ("find", json!({ "pattern": "link/../*" })),
    ] {
        agent.expect(tool, [(arguments, refusal)]).await;
    }
    assert_eq!(agent.rig.get("notes"), "near\n");
}
