//! Cursors, and searches that go beyond the standard.

use super::prelude::*;

cases! {
    "CUR-1" pages_join_up_and_can_be_asked_for_again,
    "CUR-1" a_cursor_keeps_its_place_when_the_folder_changes,
    "CUR-2" what_is_passed_over_is_named_once,
    "CUR-3" all_of_gits_rules_apply_when_asked_for,
    "GREP-1" any_encoding_and_line_ending_is_searched,
    "GREP-2" lines_come_once_and_are_cut_around_the_match,
    "GREP-3" matches_are_counted_and_may_span_lines,
}

/// The `field` and the `skipped` of all pages. Each page is asked for twice, and must be the same.
fn all_pages(host: &mut Host, method: &str, params: Value, field: &str) -> Check<[Value; 2]> {
    let mut all = [Vec::new(), Vec::new()];
    let mut cursor = Value::Null;
    loop {
        let params = with(params.clone(), json!({ "cursor": cursor }));
        let mut page = host.ok(method, params.clone())?;
        let again = host.ok(method, params)?;
        // A slow daemon may end a page early, and so elsewhere the second time.
        if again["next_cursor"] == page["next_cursor"] {
            host.same(again, page.clone())?;
        }
        all[0].extend_from_slice(items(&page[field]));
        all[1].extend_from_slice(items(&page["skipped"]));
        cursor = page["next_cursor"].take();
        if cursor.is_null() {
            return Ok(all.map(Value::from));
        }
    }
}

fn names(entries: &Value) -> String {
    items(entries).iter().map(|entry| text(&entry["relative_path"])).collect::<Vec<_>>().join(" ")
}

/// Each line as `path:number:role:text`, from pages of one match each.
fn grep(host: &mut Host, more: Value) -> Check<String> {
    let params = with(json!({ "root": host.path(""), "max_results": 1 }), more);
    let [files, _] = all_pages(host, "x.file.grep", params, "files")?;
    let mut rows = Vec::new();
    for file in items(&files) {
        let name = text(&file["relative_path"]);
        rows.extend(items(&file["lines"]).iter().map(|line| {
            format!("{name}:{}:{}:{}", line["number"], text(&line["role"]), text(&line["text"]))
        }));
    }
    Ok(rows.join(" "))
}

fn pages_join_up_and_can_be_asked_for_again(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for name in ["a/b/c", "a/d", "a-b", "a0"] {
        host.put(name, "x\n-\nx\nx\n")?;
    }
    let root = host.path("");
    let find = json!({ "root": root, "pattern": "*", "offset": 1, "max_results": 2 });
    let [entries, _] = all_pages(&mut host, "x.file.find", json!({ "find": find }), "entries")?;
    host.same(names(&entries), "a-b a/b a/b/c a/d a0")?;

    let search = json!({ "root": root, "query": "x", "mode": "literal", "max_line_length": 9, "context_lines": 1, "offset": 3, "max_matches_per_file": 2 });
    let whole = host.ok("file.search", search.clone())?["matches"].take();
    let in_pairs = json!({ "search": with(search, json!({ "max_results": 2 })) });
    let [matches, _] = all_pages(&mut host, "x.file.search", in_pairs, "matches")?;
    host.same(items(&matches).len(), 5)?;
    host.same(matches, whole)?;
    host.fails("x.file.find", json!({ "find": find, "cursor": "?" }), "invalid_params").map(drop)
}

fn a_cursor_keeps_its_place_when_the_folder_changes(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare(": > b; : > c; : > d")?;
    let find = json!({ "find": { "root": host.path(""), "pattern": "*", "max_results": 2 } });
    let cursor = host.ok("x.file.find", find.clone())?["next_cursor"].take();
    host.prepare("rm b c")?;
    for _ in 0..2 {
        let page = host.ok("x.file.find", with(find.clone(), json!({ "cursor": cursor })))?;
        host.same(names(&page["entries"]), "d")?;
    }
    Ok(())
}

fn what_is_passed_over_is_named_once(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare(r#"printf 'é\0' > a; echo é > b; printf 'caf\351\n' > c; echo é > "$(printf 'd\377')"; ln -s . e; echo é > f"#)?;
    let params = json!({ "root": host.path(""), "query": "é", "max_results": 1 });
    let found = all_pages(&mut host, "x.file.grep", params, "files");
    host.prepare("rm d*")?;
    let [files, skipped] = found?;
    host.same(names(&files), "b f")?;
    host.same(names(&skipped), "a c d\u{fffd} e")?;
    let reasons = ["binary", "other_encoding", "name_not_utf8", "link_to_folder"];
    host.fit(&skipped, reasons.map(|reason| json!({ "reason": reason })).into())
}

fn all_of_gits_rules_apply_when_asked_for(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put(".git/HEAD", "ref: refs/heads/main\n")?;
    host.put(".git/info/exclude", "private\n")?;
    host.prepare("echo x > private; echo x > public; ln -s public link")?;
    let find = json!({ "root": host.path(""), "pattern": "*", "kinds": ["file"], "respect_git_ignore": true });
    let standard = host.ok("x.file.find", json!({ "find": find }))?;
    host.same(names(&standard["entries"]), "private public")?;
    let params = json!({ "find": find, "all_git_rules": true, "follow_file_links": true });
    let by_all_rules = host.ok("x.file.find", params)?;
    host.same(names(&by_all_rules["entries"]), "link public")?;
    let found = grep(&mut host, json!({ "query": "x", "respect_git_ignore": true }))?;
    host.same(found, "link:1:match:x public:1:match:x")
}

fn any_encoding_and_line_ending_is_searched(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put_bytes("bom", b"\xef\xbb\xbfhit\r\n")?;
    host.put_bytes("latin", b"\xe9\nhit\n")?;
    host.put_bytes("utf16be", b"\xfe\xff\0h\0i\0t\0\n")?;
    host.put_bytes("utf16le", b"\xff\xfeh\0i\0t\0\r\0\n\0")?;
    let found = grep(&mut host, json!({ "query": "^hit$" }))?;
    host.same(found, "bom:1:match:hit latin:2:match:hit utf16be:1:match:hit utf16le:1:match:hit")?;
    let found = grep(&mut host, json!({ "query": r"\r$|(?-u:\xe9)", "exclude": ["utf*"] }))?;
    host.same(found, "bom:1:match:hit\r latin:1:match:\u{fffd}")
}

fn lines_come_once_and_are_cut_around_the_match(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "1\n2\nx\n4\nx\n6\n7\n8\nabcdefghxijklmnop")?;
    let found = grep(&mut host, json!({ "query": "x", "context_lines": 1, "max_line_length": 4 }))?;
    let expected = "f:2:context:2 f:3:match:x f:4:context:4 f:5:match:x f:6:context:6 f:8:context:8 f:9:match:hxij";
    host.same(found, expected)
}

fn matches_are_counted_and_may_span_lines(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "x x\nx\r\ny\n")?;
    host.put("g", "y\n")?;
    let root = host.path("");
    let page = json!({ "files": [{ "relative_path": "f", "count": 3, "lines": [] }] });
    host.gives("x.file.grep", json!({ "root": root, "query": "x", "output": "counts" }), page)?;
    let params = json!({ "root": root, "query": "y", "output": "files", "max_results": 1 });
    let [files, _] = all_pages(&mut host, "x.file.grep", params, "files")?;
    host.same(names(&files), "f g")?;
    let across = json!({ "root": root, "query": r"x\ny" });
    host.fails("x.file.grep", across.clone(), "invalid_params")?;
    let lines = json!([{ "number": 2, "role": "match" }, { "number": 3, "role": "continuation" }]);
    let across = with(across, json!({ "multiline": true }));
    host.gives("x.file.grep", across, json!({ "files": [{ "lines": lines }] })).map(drop)
}
