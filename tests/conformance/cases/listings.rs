//! Listing, finding and searching.

use super::prelude::*;

cases! {
    "LIST-1" a_listing_is_in_byte_order_and_comes_in_pages,
    "LIST-1" entries_come_in_the_byte_order_of_whole_paths,
    "LIST-2" what_is_in_a_hidden_folder_is_hidden,
    "LIST-2" hidden_names_are_left_out_and_unusable_ones_counted,
    "LIST-3" globs_match_names_or_whole_paths,
    "LIST-3" a_wildcard_is_a_character_and_not_a_byte,
    "LIST-4" ignore_files_apply_as_in_git,
    "LIST-5" ignore_files_apply_from_the_repository_down,
    "LIST-6" a_deep_tree_is_walked_to_its_end,
    "LIST-7" directory_list_gives_resolved_folders,
    "SRCH-1" a_match_is_a_line_and_pages_count_matches,
    "SRCH-2" a_query_is_a_regular_expression_or_plain_text,
    "SRCH-3" each_match_has_its_own_context,
    "SRCH-4" what_is_not_text_or_too_large_has_no_matches,
    "SRCH-5" the_root_may_be_one_file,
}

fn put_all(host: &mut Host, names: &str) -> Check {
    names.split(' ').try_for_each(|name| host.put(name, ""))
}

fn entries_come_in_the_byte_order_of_whole_paths(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    put_all(&mut host, "m0 m/n m.y m-x M")?;
    host.finds(json!({}), "M m m-x m.y m/n m0")?;
    host.finds(json!({ "kinds": ["file"], "offset": 2, "max_results": 2 }), "m.y m/n")
}

fn lists(host: &mut Host, more: Value, names: &str, has_more: bool) -> Check {
    let entries: Vec<_> = names.split(' ').map(|name| json!({ "relative_path": name })).collect();
    host.gives("file.list", host.at("", more), json!({ "entries": entries, "has_more": has_more }))
        .map(drop)
}

fn a_listing_is_in_byte_order_and_comes_in_pages(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    put_all(&mut host, "m0 é m/n m.y z m-x M")?;
    lists(&mut host, json!({}), "M m m-x m.y m0 z é", false)?;
    lists(&mut host, json!({ "max_results": 2 }), "M m", true)?;
    lists(&mut host, json!({ "offset": 5, "max_results": 2 }), "z é", false)
}

fn what_is_in_a_hidden_folder_is_hidden(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    put_all(&mut host, ".dot/in seen")?;
    host.finds(json!({ "pattern": ".dot/*" }), "")?;
    host.finds(json!({ "root": host.path(".dot") }), "in")?;
    host.finds(json!({ "include_hidden": true }), ".dot .dot/in seen")
}

fn hidden_names_are_left_out_and_unusable_ones_counted(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    put_all(&mut host, ".dot seen")?;
    lists(&mut host, json!({}), "seen", false)?;
    lists(&mut host, json!({ "include_hidden": true }), ".dot seen", false)?;
    host.prepare(r#": > "$(printf '\376')""#)?;
    let listed = host.gives(
        "file.list",
        host.at("", json!({})),
        json!({ "entries": [{}], "omitted_unrepresentable_entries": 1 }),
    );
    host.prepare("rm ?").and(listed).map(drop)
}

fn globs_match_names_or_whole_paths(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    put_all(&mut host, "a.rs B.RS é.rs src/a.rs src/deep/c.py")?;
    for (pattern, expected) in [
        ("*.rs", "a.rs src/a.rs é.rs"),
        ("/?.RS", "B.RS"),
        ("src/*", "src/a.rs src/deep"),
        ("src/**", "src/a.rs src/deep src/deep/c.py"),
        ("src/**/*.{rs,py}", "src/a.rs src/deep/c.py"),
        ("/[!a-c].R*", "B.RS"),
    ] {
        host.finds(json!({ "pattern": pattern }), expected)?;
    }
    for pattern in ["{a", "{a}", "{a,}", "{a,{b,c}}", "a\\*", "[a", &"{a,b}".repeat(9)] {
        host.refuses(
            "file.find",
            json!({ "root": host.path(""), "pattern": pattern }),
            json!({ "error_type": "invalid_params", "safe_detail": "invalid_glob" }),
        )?;
    }
    Ok(())
}

fn a_wildcard_is_a_character_and_not_a_byte(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("é", "")?;
    ["?", "[!a]"].iter().try_for_each(|pattern| host.finds(json!({ "pattern": pattern }), "é"))
}

fn ignore_files_apply_as_in_git(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    put_all(&mut host, ".git/HEAD a.log out/keep.log src/keep.log src/out")?;
    host.put(".gitignore", "*.log\nout/\n")?;
    host.put("src/.gitignore", "!keep.log\n")?;
    host.put("out/kept", "")?;
    host.finds(
        json!({ "respect_git_ignore": true, "include_hidden": true }),
        ".gitignore src src/.gitignore src/keep.log src/out",
    )?;
    host.finds(
        json!({ "respect_git_ignore": true, "root": host.path("out"), "pattern": "kept" }),
        "kept",
    )
}

fn ignore_files_apply_from_the_repository_down(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    put_all(&mut host, "repo/.git repo/src/a repo/src/drop.log repo/src/gen/f repo/src/sub/f")?;
    host.put(".gitignore", "*\n")?;
    host.put_bytes("repo/.gitignore", b"\xef\xbb\xbf*.log\r\n\xff\n/src/gen/\n{a,b}\n")?;
    host.prepare("mkfifo repo/src/sub/.gitignore")?;
    host.finds(json!({ "root": host.path("repo/src"), "respect_git_ignore": true }), "a sub sub/f")
}

fn a_deep_tree_is_walked_to_its_end(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let deep = "d/".repeat(200) + "leaf";
    host.put(&deep, "")?;
    let found = host.finds(json!({ "pattern": "leaf" }), &deep);
    host.prepare("rm -r d").and(found)
}

fn directory_list_gives_resolved_folders(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("mkdir -p real/.a real/b; : > real/file; ln -s b real/c; ln -s real alias")?;
    let ids = json!({ "expected_device_id": host.device["device_id"], "expected_generation": host.device["generation"] });
    let list = with(ids, json!({ "path": host.spelled("alias"), "limit": 2 }));
    host.gives("directory.list", list.clone(), json!({ "path": host.spelled("real"), "entries": [{ "name": ".a" }, { "name": "b" }], "next_offset": 2 }))?;
    host.gives(
        "directory.list",
        with(list, json!({ "offset": 2 })),
        json!({ "entries": [{ "name": "c" }], "next_offset": null }),
    )
    .map(drop)
}

fn query(host: &Host, query: &str, more: Value) -> Value {
    with(
        json!({ "root": host.path(""), "query": query, "mode": "regex", "max_line_length": 80 }),
        more,
    )
}

/// `expected` has each match as `name:line`, and ends with `…` if there are more.
fn searches(host: &mut Host, pattern: &str, more: Value, expected: &str) -> Check {
    let page = host.ok("file.search", query(host, pattern, more))?;
    let place = |found: &Value| {
        format!(
            "{}:{}",
            text(&found["path"]["path"]).rsplit('/').next().unwrap_or_default(),
            found["line_number"]
        )
    };
    let places: Vec<_> = items(&page["matches"])
        .iter()
        .map(place)
        .chain((page["has_more"] == true).then(|| "…".into()))
        .collect();
    host.same(places.join(" "), expected)
}

fn a_match_is_a_line_and_pages_count_matches(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("b", "hit")?;
    host.put("a", "hit hit\nmiss\nhit\r\n")?;
    searches(&mut host, "hit", json!({}), "a:1 a:3 b:1")?;
    searches(&mut host, "hit", json!({ "offset": 1, "max_results": 1 }), "a:3 …")?;
    searches(&mut host, "hit", json!({ "offset": 1, "max_matches_per_file": 1 }), "b:1")?;
    searches(&mut host, r"hit\smiss|\Amiss\z", json!({}), "a:2")
}

fn a_query_is_a_regular_expression_or_plain_text(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "a.c\nabc\nÄΣ\n")?;
    searches(&mut host, "a.c", json!({ "mode": "literal" }), "f:1")?;
    searches(&mut host, r"^\p{Ll}{3}$", json!({}), "f:2")?;
    searches(&mut host, "äς", json!({ "case_sensitive": false }), "f:3")?;
    for (pattern, detail) in [
        ("", "empty_pattern"),
        ("a)(b", "invalid_regex"),
        ("(?=a)", "invalid_regex"),
        (&"a".repeat(16_385), "pattern_too_large"),
    ] {
        host.refuses(
            "file.search",
            query(&host, pattern, json!({})),
            json!({ "error_type": "invalid_params", "safe_detail": detail }),
        )?;
    }
    Ok(())
}

fn each_match_has_its_own_context(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "1\nx2\nx3\n4\n5\n6\nx7")?;
    let matches = json!([{ "context": "1\nx2\nx3\n" }, { "context": "x2\nx3\n4\n", "context_start_line": 2 }, { "context": "6\nx7", "context_start_line": 6 }]);
    host.gives(
        "file.search",
        query(&host, "x", json!({ "context_lines": 1 })),
        json!({ "matches": matches }),
    )
    .map(drop)
}

fn what_is_not_text_or_too_large_has_no_matches(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (name, content) in
        [("a", &b"hit\n\xff"[..]), ("b", b"hit\n\0"), ("c", b"hit, at length"), ("d", b"hit")]
    {
        host.put_bytes(name, content)?;
    }
    searches(&mut host, "hit", json!({}), "c:1 d:1")?;
    searches(&mut host, "hit", json!({ "max_file_bytes": 9 }), "d:1")?;
    host.fails("file.search", query(&host, "hit", json!({ "max_files": 3 })), "quota_exceeded")
        .map(drop)
}

fn the_root_may_be_one_file(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put(".hidden.txt", "hit")?;
    let root = host.path(".hidden.txt");
    searches(&mut host, "hit", json!({ "root": root }), ".hidden.txt:1")?;
    searches(&mut host, "hit", json!({ "root": root, "include_pattern": "*.rs" }), "")
}
