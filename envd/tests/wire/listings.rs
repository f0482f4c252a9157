//! `file.list`, `file.find`, `file.search` and `directory.list`.

use serde_json::{Value, json};

use crate::rig::*;

fn items(page: &Value, key: &str) -> Vec<Value> {
    page[key].as_array().cloned().unwrap_or_default()
}

fn find(host: &mut Host, more: Value) -> String {
    let page = host.ok("file.find", with(json!({ "root": host.path(""), "pattern": "*" }), more));
    items(&page, "entries")
        .iter()
        .map(|entry| text(&entry["relative_path"]))
        .collect::<Vec<_>>()
        .join(" ")
}

fn query(host: &Host, query: &str, more: Value) -> Value {
    with(
        json!({ "root": host.path(""), "query": query, "mode": "regex", "max_line_length": 80 }),
        more,
    )
}

/// Each match as `name:line`, and whether there are more.
fn search(host: &mut Host, pattern: &str, more: Value) -> (String, bool) {
    let page = host.ok("file.search", query(host, pattern, more));
    let place = |found: &Value| {
        format!(
            "{}:{}",
            text(&found["path"]["path"]).rsplit('/').next().unwrap(),
            found["line_number"]
        )
    };
    (
        items(&page, "matches").iter().map(place).collect::<Vec<_>>().join(" "),
        page["has_more"] == true,
    )
}

#[test]
fn entries_come_in_the_byte_order_of_whole_paths() {
    let mut host = session();
    host.sh("mkdir -p m/n .dot; touch m-x m.y m0 M .dot/in $'\\xfe'; ln -s m z");
    assert_eq!(find(&mut host, json!({})), "M m m-x m.y m/n m0 z");
    assert_eq!(find(&mut host, json!({ "offset": 3, "max_results": 2 })), "m.y m/n");
    assert_eq!(
        find(&mut host, json!({ "include_hidden": true, "kinds": ["directory"] })),
        ".dot m m/n"
    );
    let page = host.ok("file.list", json!({ "path": host.path(""), "max_results": 5 }));
    assert_eq!(
        [&page["has_more"], &page["omitted_unrepresentable_entries"]],
        [&json!(true), &json!(1)]
    );
    let bad = host.fails(
        "file.find",
        json!({ "root": host.path(""), "pattern": "{a" }),
        "invalid_params",
    );
    assert_eq!([&bad["field"], &bad["safe_detail"]], ["pattern", "invalid_glob"]);
}

#[test]
fn ignore_files_apply_from_the_repository_down() {
    let mut host = session();
    host.put(".gitignore", "*\n");
    host.put("repo/.git", "");
    host.put("repo/.gitignore", b"\xef\xbb\xbf*.log\r\n\xff\n/src/gen/\n{a,b}\n");
    host.put("repo/src/.gitignore", "!keep.log\n");
    host.sh(
        "cd repo/src; mkdir gen sub; touch a keep.log drop.log gen/keep.log; mkfifo sub/.gitignore",
    );
    let root = host.path("repo/src");
    assert_eq!(
        find(&mut host, json!({ "root": root, "respect_git_ignore": true })),
        "a keep.log sub"
    );
}

#[test]
fn deep_and_wide_trees_lose_nothing() {
    let mut host = session();
    let deep = "d/".repeat(200) + "leaf";
    host.put(&deep, "needle\n".repeat(12_000));
    assert_eq!(find(&mut host, json!({ "pattern": "leaf" })), deep);
    assert_eq!(
        search(&mut host, "needle", json!({ "offset": 11_999 })),
        ("leaf:12000".into(), false)
    );
    let page = host.ok("file.search", query(&host, "needle", json!({ "max_results": u32::MAX })));
    assert!(page["has_more"] == true && items(&page, "matches").len() > 1000);
}

#[test]
fn search_pages_through_matching_lines_of_text_files() {
    let mut host = session();
    host.put("a", "hit hit\nmiss\nHIT\nhit\r\n");
    host.put("b", b"hit\n\xff");
    host.put("c", "hit\n\0");
    host.put("d", "hit");
    assert_eq!(search(&mut host, "hit", json!({})), ("a:1 a:4 d:1".into(), false));
    assert_eq!(
        search(&mut host, "hit", json!({ "offset": 1, "max_results": 1 })),
        ("a:4".into(), true)
    );
    assert_eq!(
        search(&mut host, "hit", json!({ "max_matches_per_file": 1, "max_results": 2 })),
        ("a:1 d:1".into(), false)
    );
    assert_eq!(search(&mut host, "^hit$", json!({ "case_sensitive": false })).0, "a:3 d:1");
    assert_eq!(search(&mut host, r"hit\smiss|\Amiss\z", json!({})).0, "a:2");
    assert_eq!(search(&mut host, "hit\nmiss", json!({ "mode": "literal" })).0, "");
    assert_eq!(search(&mut host, "hit", json!({ "max_file_bytes": 3 })).0, "d:1");
    host.fails(
        "file.search",
        query(&host, "hit", json!({ "max_files": 3, "max_results": 1 })),
        "quota_exceeded",
    );
    for (pattern, detail) in
        [("", "empty_pattern"), ("a)(b", "invalid_regex"), ("(?=a)", "invalid_regex")]
    {
        assert_eq!(
            host.fails("file.search", query(&host, pattern, json!({})), "invalid_params")["safe_detail"],
            detail
        );
    }
}

#[test]
fn each_match_has_its_own_context() {
    let mut host = session();
    host.put("f", "1\nx2 long\nx3\n4\n5\n6\n7\nx8");
    let page = host
        .ok("file.search", query(&host, "x", json!({ "context_lines": 1, "max_line_length": 2 })));
    let seen: Vec<_> = (items(&page, "matches").iter())
        .map(|found| {
            (
                text(&found["context"]),
                found["context_start_line"].as_u64(),
                found["preview_truncated"] == true,
            )
        })
        .collect();
    assert_eq!(
        seen,
        [
            ("1\nx2\nx3\n".into(), None, true),
            ("x2\nx3\n4\n".into(), Some(2), false),
            ("7\nx8".into(), Some(7), false)
        ]
    );
}

#[test]
fn directory_list_gives_resolved_folders() {
    let mut host = session();
    host.sh("mkdir -p real/{.a,b}; touch real/file; ln -s b real/c; ln -s loop real/loop; ln -s real alias");
    let list = json!({
        "expected_device_id": host.device["device_id"], "expected_generation": host.device["generation"],
        "path": host.local("alias"), "limit": 2,
    });
    let first = host.ok("directory.list", list.clone());
    assert_eq!(
        [&first["path"], &first["entries"][0]["name"], &first["next_offset"]],
        [&json!(host.local("real")), &json!(".a"), &json!(2)]
    );
    let last = host.ok("directory.list", with(list, json!({ "offset": 2 })));
    assert_eq!(
        (&last["entries"], &last["next_offset"]),
        (&json!([{ "name": "c", "path": host.local("real/c") }]), &Value::Null)
    );
}
