//! Writing, patching, moving and removing.

use super::prelude::*;

cases! {
    "WRT-1" each_mode_states_what_it_expects_to_find,
    "WRT-1" a_write_and_a_copy_keep_every_byte,
    "WRT-2" a_reader_sees_the_old_content_or_the_new,
    "WRT-3" a_replacement_keeps_its_bits_and_a_copy_takes_them,
    "WRT-4" a_new_file_follows_the_umask_and_executable_follows_read,
    "WRT-5" concurrent_appends_and_patches_all_land,
    "PAT-1" a_patch_is_a_unified_diff,
    "PAT-2" every_hunk_applies_where_it_says_or_none_does,
    "PAT-3" a_malformed_patch_is_invalid,
    "PAT-4" a_patch_may_be_as_git_or_a_model_writes_it,
    "TREE-1" mkdir_counts_what_it_made,
    "TREE-2" a_move_replaces_only_when_told_to,
    "TREE-2" a_dangling_link_is_in_the_way_of_a_move,
    "TREE-2" a_move_through_the_replaced_folder_deletes_nothing_else,
    "TREE-3" remove_counts_first_and_follows_no_link,
}

fn a_write_and_a_copy_keep_every_byte(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let odd = "\u{feff}a\r\nb\r\u{2028}e\u{301} \t\n\n no end ";
    host.save("odd", odd)?;
    host.holds("odd", odd)?;
    let long: String = (0..40_000).map(|number| format!("{number}\r\n")).collect();
    host.put("long", &long)?;
    host.gives(
        "file.copy",
        host.pair("long", "copy", false),
        json!({ "bytes_copied": long.len() }),
    )?;
    host.prepare("cmp long copy >&2").map(drop)
}

fn each_mode_states_what_it_expects_to_find(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    for (name, mode) in [("f", "replace"), ("f", "append"), ("absent/f", "upsert")] {
        host.fails("file.write_text", host.write(name, mode, "a"), "not_found_or_denied")?;
    }
    for (mode, text) in [("create", "a"), ("upsert", "b"), ("replace", "c"), ("append", "é")] {
        host.gives(
            "file.write_text",
            host.write("f", mode, text),
            json!({ "bytes_written": text.len() }),
        )?;
    }
    host.fails("file.write_text", host.write("f", "create", "x"), "conflict")?;
    host.put("g", "old")?;
    host.fails("file.copy", host.pair("f", "g", false), "conflict")?;
    host.gives("file.copy", host.pair("f", "g", true), json!({ "bytes_copied": 3 }))?;
    host.holds("g", "cé")?;
    host.put_bytes("binary", b"\xff")?;
    host.fails("file.write_text", host.write("binary", "append", "x"), "unsupported").map(drop)
}

fn a_reader_sees_the_old_content_or_the_new(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let versions = ["a", "b"].map(|letter| (letter.repeat(99) + "\n").repeat(100));
    host.put("f", &versions[0])?;
    for version in versions.iter().cycle().take(20) {
        let writing = host.send("file.write_text", host.write("f", "replace", version))?;
        let seen = text(&host.ok("file.read_text", host.page("f", json!({})))?["text"]);
        host.that(versions.contains(&seen), "one whole version", seen)?;
        host.answers(&writing, json!({ "error": null }))?;
    }
    host.prepare("ln f twin")?;
    host.save("f", "new")?;
    host.holds("twin", &versions[1])?;
    host.fails("file.write_text", host.write("f", "create", "x"), "conflict")?;
    host.has_entries("f twin")
}

fn has_mode(host: &mut Host, name: &str, expected: &str) -> Check {
    let came = host.prepare(&format!("ls -l {name} | cut -c2-10"))?;
    host.that(
        came.trim() == expected,
        format_args!("that {name} then has the mode {expected}"),
        came.trim(),
    )
}

fn a_replacement_keeps_its_bits_and_a_copy_takes_them(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare(": > f; chmod 4750 f")?;
    host.save("f", "new")?;
    has_mode(&mut host, "f", "rwxr-x---")?;
    host.ok("file.copy", host.pair("f", "g", false))?;
    has_mode(&mut host, "g", "rwxr-x---")
}

fn a_new_file_follows_the_umask_and_executable_follows_read(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let usual = host.prepare(": > f; ls -l f | cut -c2-10; chmod 640 f")?;
    host.save("fresh", "")?;
    has_mode(&mut host, "fresh", usual.trim())?;
    for (executable, mode) in [(true, "rwxr-x---"), (false, "rw-r-----")] {
        host.ok(
            "file.write_text",
            with(host.write("f", "replace", ""), json!({ "executable": executable })),
        )?;
        has_mode(&mut host, "f", mode)?;
    }
    Ok(())
}

fn patch(host: &Host, diff: &str) -> Value {
    host.at("f", json!({ "patch_format": "unified_diff", "patch": diff }))
}

fn concurrent_appends_and_patches_all_land(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let lines = |word: &str| (0..20).map(|n| format!("{word} {n}\n")).collect::<String>();
    host.put("f", &lines("open"))?;
    host.prepare(": > log; ln log twin")?;
    let mut calls = Vec::new();
    for n in 0..20 {
        calls.push(host.send(
            "file.patch_text",
            patch(&host, &format!("@@ -{0} +{0} @@\n-open {n}\n+done {n}\n", n + 1)),
        )?);
        calls.push(host.send("file.write_text", host.write("log", "append", "+"))?);
    }
    calls.iter().try_for_each(|call| host.answers(call, json!({ "error": null })).map(drop))?;
    host.holds("f", &lines("done"))?;
    host.holds("twin", &"+".repeat(20))
}

/// Applies each diff to "a\nb\nc\n". The outcome is the new text, or the type of the error.
fn patches(lab: &Lab, cases: &[(&str, Result<&str, &str>)]) -> Check {
    let mut host = lab.session()?;
    for &(diff, outcome) in cases {
        host.put("f", "a\nb\nc\n")?;
        match outcome {
            Ok(_) => host.ok("file.patch_text", patch(&host, diff))?,
            Err(kind) => host.fails("file.patch_text", patch(&host, diff), kind)?,
        };
        host.holds("f", outcome.unwrap_or("a\nb\nc\n"))?;
    }
    Ok(())
}

fn a_patch_is_a_unified_diff(lab: &Lab) -> Check {
    patches(
        lab,
        &[
            ("--- one\n+++ other\n@@ -1,2 +1,2 @@\n a\n-b\n+B\n", Ok("a\nB\nc\n")),
            ("@@ -1,0 +2 @@\n+new\n", Ok("a\nnew\nb\nc\n")),
            ("@@ -0,0 +1 @@\n+first\n@@ -3 +3,0 @@\n-c\n", Ok("first\na\nb\n")),
            ("@@ -3 +3 @@\n-c\n+c\n\\ No newline at end of file\n", Ok("a\nb\nc")),
        ],
    )
}

fn every_hunk_applies_where_it_says_or_none_does(lab: &Lab) -> Check {
    patches(
        lab,
        &[
            ("@@ -1 +1 @@\n-a\n+A\n@@ -2 +2 @@\n-x\n+B\n", Err("conflict")),
            ("@@ -1 +1 @@\n-b\n+B\n", Err("conflict")),
            ("@@ -9 +9 @@\n-c\n+C\n", Err("conflict")),
            ("@@ -3 +3 @@\n-c\n+C\n@@ -1 +1 @@\n-a\n+A\n", Err("conflict")),
        ],
    )
}

fn a_malformed_patch_is_invalid(lab: &Lab) -> Check {
    let malformed = [
        "no hunk\n",
        "@@ -1,2 +1 @@\n-a\n+A\n",
        "@@ -1 +2 @@\n-a\n+A\n",
        "@@ -1 +1 @@\na\n",
        "@@ -1 +1 @@\n-a\n+\0\n",
    ];
    patches(lab, &malformed.map(|diff| (diff, Err("invalid_params"))))
}

fn a_patch_may_be_as_git_or_a_model_writes_it(lab: &Lab) -> Check {
    patches(
        lab,
        &[
            (
                "diff --git a/f b/f\nindex 1..2 100644\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+A\n\n",
                Ok("A\nb\nc\n"),
            ),
            ("@@ -1 +1 @@\n-a\n+A", Ok("A\nb\nc\n")),
            ("@@ -1 +1 @@\n-a\n+A\n\\ No newline at end of file\n", Err("conflict")),
        ],
    )
}

fn mkdir_counts_what_it_made(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.fails("file.mkdir", host.at("a/b/c", json!({})), "not_found_or_denied")?;
    let deep = host.at("a/b/c", json!({ "parents": true }));
    host.gives("file.mkdir", deep.clone(), json!({ "created_directories": 3 }))?;
    host.fails("file.mkdir", deep.clone(), "conflict")?;
    host.gives(
        "file.mkdir",
        with(deep, json!({ "exist_ok": true })),
        json!({ "created_directories": 0 }),
    )?;
    host.put("file", "")?;
    host.fails("file.mkdir", host.at("file", json!({ "exist_ok": true })), "conflict").map(drop)
}

fn a_dangling_link_is_in_the_way_of_a_move(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("printf one > a; ln -s nowhere b")?;
    host.fails("file.move", host.pair("a", "b", false), "conflict")?;
    host.has_entries("a b")
}

fn a_move_replaces_only_when_told_to(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    ["new/kept", "old/stale", "file"].iter().try_for_each(|name| host.put(name, ""))?;
    host.fails("file.move", host.pair("new", "old", false), "conflict")?;
    host.fails("file.move", host.pair("file", "old", true), "denied")?;
    host.fails("file.move", host.pair("old", "file", true), "denied")?;
    host.ok("file.move", host.pair("new", "old", true))?;
    host.has_entries("file old old/kept")
}

fn a_move_through_the_replaced_folder_deletes_nothing_else(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("mkdir -p live builds/next other/next; : > other/next/f; ln -s ../builds live/up; ln -s ../other builds/next/up")?;
    host.call("file.move", host.pair("live/up/next", "live", true))?;
    host.holds("other/next/f", "")
}

fn remove_counts_first_and_follows_no_link(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare(
        "mkdir -p tree/sub outside; : > outside/kept; : > tree/.hidden; ln -s ../outside tree/link",
    )?;
    let tree = |host: &Host, most: u64| {
        host.at(
            "tree",
            json!({ "expected_kind": "directory", "recursive": true, "max_entries": most }),
        )
    };
    host.fails(
        "file.remove",
        with(tree(&host, 9), json!({ "expected_kind": "file" })),
        "conflict",
    )?;
    host.fails("file.remove", tree(&host, 0), "denied")?;
    host.fails("file.remove", tree(&host, 3), "quota_exceeded")?;
    host.gives("file.remove", tree(&host, 4), json!({ "removed_entries": 4 }))?;
    host.has_entries("outside outside/kept")
}
