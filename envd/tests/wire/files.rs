//! Reading and changing files.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};

use serde_json::{Value, json};

use crate::rig::*;

fn page(host: &Host, name: &str, more: Value) -> Value {
    with(
        json!({ "path": host.path(name), "line_limit": u64::MAX, "max_line_length": u64::MAX }),
        more,
    )
}

fn write(host: &Host, name: &str, mode: &str, text: &str) -> Value {
    json!({ "path": host.path(name), "mode": mode, "text": text })
}

fn bits(host: &Host, name: &str) -> u32 {
    fs::metadata(host.local(name)).unwrap().mode() & 0o7777
}

#[test]
fn stat_describes_the_path_as_it_was_spelled() {
    let mut host = session();
    host.sh("printf abc > tool; chmod +x tool; ln -s tool link; ln -s loop loop; mkfifo pipe");
    let info = host.ok("file.stat", json!({ "path": host.path("link") }))["info"].take();
    assert_eq!(
        [&info["path"], &info["size_bytes"], &info["executable"]],
        [&host.path("link"), &json!(3), &json!(true)]
    );
    assert_eq!(
        host.ok("file.stat", json!({ "path": host.path("link"), "follow_symlinks": false }))["info"]
            ["kind"],
        "symlink"
    );
    assert_eq!(host.ok("file.stat", json!({ "path": host.path("pipe") }))["info"]["kind"], "other");
    for (name, kind) in [
        ("loop", "not_found_or_denied"),
        ("tool/x", "denied"),
        (&"n".repeat(300), "invalid_params"),
    ] {
        assert_eq!(
            host.fails("file.stat", json!({ "path": host.path(name) }), kind)["field"],
            "path"
        );
    }
    host.fails("file.read_text", page(&host, "pipe", json!({})), "denied");
}

#[test]
fn read_text_pages_by_line_and_cuts_by_code_point() {
    let mut host = session();
    host.put("notes", "zero\n\u{feff}ünö\r\ntwo\ntail");
    let result = host.ok(
        "file.read_text",
        page(&host, "notes", json!({ "line_offset": 1, "line_limit": 2, "max_line_length": 3 })),
    );
    assert_eq!(
        [&result["text"], &result["has_more"], &result["truncated_lines"]],
        [&json!("\u{feff}ün\ntwo\n"), &json!(true), &json!([2])]
    );
    assert_eq!(
        host.ok("file.read_text", page(&host, "notes", json!({ "line_offset": 3 })))["text"],
        "tail"
    );
    assert_eq!(
        host.ok("file.read_text", page(&host, "notes", json!({ "line_offset": u64::MAX })))["lines_read"],
        0
    );
    assert!(
        text(&host.ok("file.read_text", page(&host, "/proc/version", json!({})))["text"])
            .starts_with("Linux")
    );
}

#[test]
fn only_bytes_up_to_the_end_of_the_page_must_be_text() {
    let mut host = session();
    host.put("mixed", b"fine\nbad \xff\nfine\n");
    assert_eq!(
        host.ok("file.read_text", page(&host, "mixed", json!({ "line_limit": 1 })))["text"],
        "fine\n"
    );
    for reaching in [json!({ "line_limit": 2, "max_line_length": 1 }), json!({ "line_offset": 2 })]
    {
        host.fails("file.read_text", page(&host, "mixed", reaching), "unsupported");
    }
}

#[test]
fn a_page_fits_a_reply_once_it_is_escaped() {
    let mut host = session();
    host.put("escapes", ("\u{1}".repeat(999) + "\n").repeat(400));
    let first = host.ok("file.read_text", page(&host, "escapes", json!({})));
    assert!(first["has_more"] == true && first["lines_read"].as_u64() > Some(100));
    host.put("one-line", "x".repeat(2 << 20));
    host.fails("file.read_text", page(&host, "one-line", json!({})), "output_limit_exceeded");
    assert_eq!(
        host.ok("file.read_text", page(&host, "one-line", json!({ "max_line_length": 2 })))["text"],
        "xx"
    );
}

#[test]
fn each_write_mode_states_what_it_expects_to_find() {
    let mut host = session_with(json!({ "max_file_bytes": 8 }));
    host.fails("file.write_text", write(&host, "f", "replace", "a"), "not_found_or_denied");
    host.fails("file.write_text", write(&host, "f", "append", "a"), "not_found_or_denied");
    host.fails("file.write_text", write(&host, "no/f", "upsert", "a"), "not_found_or_denied");
    host.ok("file.write_text", write(&host, "f", "create", "a"));
    host.ok("file.write_text", write(&host, "f", "replace", "bb"));
    assert_eq!(host.ok("file.write_text", write(&host, "f", "append", "c"))["bytes_written"], 1);

    symlink("f", host.local("link")).unwrap();
    host.fails("file.write_text", write(&host, "link", "upsert", "x"), "denied");
    host.fails("file.write_text", write(&host, "f", "upsert", "\0"), "unsupported");
    host.fails("file.write_text", write(&host, "f", "append", "123456"), "quota_exceeded");
    host.fails("file.write_text", write(&host, "f", "upsert", "123456789"), "quota_exceeded");
    let exists = host.fails("file.write_text", write(&host, "f", "create", "x"), "conflict");
    assert_eq!([&exists["dispatch_stage"], &exists["receipt"]["outcome"]], ["completed", "failed"]);
    assert_eq!((host.get("f"), host.names()), ("bbc".into(), vec!["f".into(), "link".into()]));
}

#[test]
fn a_replacement_keeps_the_mode_and_leaves_other_links_the_old_content() {
    let mut host = session();
    host.sh("echo old > f; chmod 4640 f; ln f other; touch plain");
    host.ok("file.write_text", write(&host, "f", "replace", "new"));
    assert_eq!((bits(&host, "f"), host.get("other")), (0o640, "old\n".into()));
    host.ok(
        "file.write_text",
        with(write(&host, "f", "replace", ""), json!({ "executable": true })),
    );
    assert_eq!(bits(&host, "f"), 0o750);
    host.ok("file.write_text", write(&host, "fresh", "create", ""));
    assert_eq!(bits(&host, "fresh"), bits(&host, "plain"));
    host.ok(
        "file.copy",
        json!({ "source": host.path("f"), "destination": host.path("fresh"), "replace": true }),
    );
    assert_eq!(bits(&host, "fresh"), 0o750);
}

#[test]
fn concurrent_appends_and_patches_all_land() {
    let mut host = session();
    let lines = |word: &str| (0..20).map(|n| format!("{word} {n}\n")).collect::<String>();
    host.put("list", lines("todo"));
    host.put("log", "");
    let mut held_open = fs::File::options().append(true).open(host.local("log")).unwrap();
    let mut calls = Vec::new();
    for n in 0..20 {
        let patch = format!("@@ -{0} +{0} @@\n-todo {n}\n+done {n}\n", n + 1);
        calls.push(host.send(
            "file.patch_text",
            json!({ "path": host.path("list"), "patch_format": "unified_diff", "patch": patch }),
        ));
        calls.push(host.send("file.write_text", write(&host, "log", "append", "+")));
    }
    for call in calls {
        assert_eq!(error_type(&host.reply(&call)), "no error");
    }
    held_open.write_all(b"!").unwrap();
    assert_eq!((host.get("list"), host.get("log")), (lines("done"), "+".repeat(20) + "!"));
}

#[test]
fn a_patch_goes_through_a_link_whole_or_not_at_all() {
    let mut host = session();
    host.sh("printf 'a\\nb\\n' > target; ln -s target link");
    let patch = |diff: &str| json!({ "path": host.path("link"), "patch_format": "unified_diff", "patch": diff });
    let (stale, fresh) =
        (patch("@@ -1 +1 @@\n-a\n+A\n@@ -2 +2 @@\n-x\n+B\n"), patch("@@ -2 +2 @@\n-b\n+B\n"));
    let conflict = host.fails("file.patch_text", stale, "conflict");
    assert!(conflict["field"] == "patch" && text(&conflict["message"]).contains("hunk 2: line 2"));
    host.ok("file.patch_text", fresh);
    assert!(host.get("target") == "a\nB\n" && host.local("link").is_symlink());
}

#[test]
fn mkdir_counts_what_it_made() {
    let mut host = session();
    let deep = json!({ "path": host.path("a/b/c") });
    host.fails("file.mkdir", deep.clone(), "not_found_or_denied");
    let with_parents = with(deep, json!({ "parents": true }));
    assert_eq!(host.ok("file.mkdir", with_parents.clone())["created_directories"], 3);
    host.fails("file.mkdir", with_parents.clone(), "conflict");
    assert_eq!(
        host.ok("file.mkdir", with(with_parents, json!({ "exist_ok": true })))["created_directories"],
        0
    );
    host.put("file", "");
    host.fails("file.mkdir", json!({ "path": host.path("file"), "exist_ok": true }), "conflict");
}

#[test]
fn move_replaces_only_when_told_to() {
    let mut host = session();
    host.sh("mkdir -p new/inner old/stale; touch file new/inner/kept");
    let mut attempt = |from, to, replace| {
        let params =
            json!({ "source": host.path(from), "destination": host.path(to), "replace": replace });
        error_type(&host.call("file.move", params)).to_owned()
    };
    assert_eq!(attempt("new", "old", false), "conflict");
    assert_eq!(attempt("file", "old", true), "denied");
    assert_eq!(attempt("new", "new/inner/self", true), "denied");
    assert_eq!(attempt("new/inner", "new", true), "conflict");
    assert_eq!(attempt("new", "old", true), "no error");
    assert_eq!(
        host.sh("find . | LC_ALL=C sort | xargs"),
        ". ./file ./old ./old/inner ./old/inner/kept\n"
    );
}

#[test]
fn remove_counts_first_and_follows_no_link() {
    let mut host = session();
    host.sh("mkdir -p tree/sub outside; touch outside/kept tree/.hidden tree/sub/$'\\xff'; ln -s ../outside tree/link");
    let tree = json!({ "path": host.path("tree"), "expected_kind": "directory" });
    host.fails("file.remove", with(tree.clone(), json!({ "expected_kind": "file" })), "conflict");
    host.fails("file.remove", tree.clone(), "conflict");
    host.fails(
        "file.remove",
        with(tree.clone(), json!({ "recursive": true, "max_entries": 4 })),
        "quota_exceeded",
    );
    assert_eq!(
        host.ok("file.remove", with(tree, json!({ "recursive": true, "max_entries": 5 })))["removed_entries"],
        5
    );
    assert!(host.names() == ["outside"] && host.local("outside/kept").exists());
}

#[test]
fn a_move_that_changes_where_its_source_path_leads_deletes_only_the_replaced_tree() {
    let mut host = session();
    host.sh(
        "mkdir -p live builds/next other/next; echo kept > other/next/f; echo new > builds/next/f
        ln -s ../builds live/up; ln -s ../other builds/next/up",
    );
    let (source, destination) = (host.path("live/up/next"), host.path("live"));
    host.ok("file.move", json!({ "source": source, "destination": destination, "replace": true }));
    assert_eq!([host.get("live/f"), host.get("other/next/f")], ["new\n", "kept\n"]);
    assert_eq!(host.sh("ls -A builds"), "");
}
