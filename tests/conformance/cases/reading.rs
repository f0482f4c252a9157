//! Paths, errors, and reading text.

use super::prelude::*;

cases! {
    "FILE-1" stat_describes_the_path_as_it_was_spelled,
    "FILE-1" stat_and_a_listing_give_the_size_and_the_time,
    "FILE-2" a_patch_follows_a_link_and_a_walk_only_its_root,
    "FILE-2" each_method_follows_a_link_or_acts_on_it,
    "FILE-3" an_error_tells_what_kind_of_thing_went_wrong,
    "FILE-3" a_file_over_the_limit_is_refused,
    "FILE-4" a_lasting_failure_is_not_an_outage,
    "FILE-5" a_page_ends_where_the_reply_is_full,
    "READ-1" text_is_paged_by_line,
    "READ-2" a_line_is_cut_by_code_point,
    "READ-3" only_what_is_up_to_the_end_of_the_page_must_be_text,
    "READ-3" a_file_that_states_no_size_is_read,
}

fn stat_and_a_listing_give_the_size_and_the_time(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("printf 12345 > f; TZ=UTC0 touch -t 200102030405.06 f")?;
    let stat = host.ok("file.stat", host.at("f", json!({})))?;
    let listing = host.ok("file.list", host.at("", json!({})))?;
    for info in [&stat["info"], &listing["entries"][0]["info"]] {
        host.fit(info, json!({ "kind": "file", "size_bytes": 5 }))?;
        let is_then = text(&info["modified_at"]).starts_with("2001-02-03T04:05:06");
        host.that(is_then, "the time 2001-02-03T04:05:06Z", info)?;
    }
    Ok(())
}

fn stat_describes_the_path_as_it_was_spelled(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("printf abc > tool; chmod +x tool; ln -s tool link; mkfifo pipe")?;
    for (name, info) in [
        (
            "link",
            json!({ "path": host.path("link"), "kind": "file", "size_bytes": 3, "executable": true }),
        ),
        ("", json!({ "kind": "directory", "size_bytes": null, "executable": null })),
        ("pipe", json!({ "kind": "other", "size_bytes": null })),
    ] {
        host.gives("file.stat", host.at(name, json!({})), json!({ "info": info }))?;
    }
    host.fails("file.read_text", host.page("pipe", json!({})), "denied")?;
    if host.offers("file.open_reader")? {
        host.fails("file.open_reader", host.at("pipe", json!({})), "denied")?;
    }
    Ok(())
}

fn each_method_follows_a_link_or_acts_on_it(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("mkdir real; echo a > real/f; ln -s real door; ln -s real/f link")?;
    host.reads("door/f", "a\n")?;
    host.reads("link", "a\n")?;
    host.gives(
        "file.list",
        host.at("door", json!({})),
        json!({ "entries": [{ "relative_path": "f" }] }),
    )?;
    host.fails("file.write_text", host.write("link", "upsert", "c"), "denied")?;
    host.fails("file.copy", host.pair("real/f", "link", true), "denied")?;
    host.gives(
        "file.move",
        host.pair("link", "moved", false),
        json!({ "destination": { "kind": "symlink" } }),
    )?;
    host.ok("file.remove", host.at("moved", json!({ "expected_kind": "symlink" })))?;
    host.holds("real/f", "a\n")?;
    host.has_entries("door real real/f")
}

fn a_patch_follows_a_link_and_a_walk_only_its_root(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("mkdir real; echo a > real/f; ln -s real door; ln -s real/f link")?;
    host.finds(json!({ "root": host.path("door") }), "f")?;
    host.finds(json!({}), "door link real real/f")?;
    let patch = json!({ "patch_format": "unified_diff", "patch": "@@ -1 +1 @@\n-a\n+b\n" });
    host.ok("file.patch_text", host.at("link", patch))?;
    host.holds("real/f", "b\n")?;
    host.prepare("test -L link").map(drop)
}

fn an_error_tells_what_kind_of_thing_went_wrong(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put_bytes("binary", b"\xff\n")?;
    host.fails("file.stat", host.at("absent", json!({})), "not_found_or_denied")?;
    host.fails("file.read_text", host.page("", json!({})), "denied")?;
    host.fails("file.list", host.at("binary", json!({})), "denied")?;
    host.fails("file.mkdir", host.at("binary", json!({})), "conflict")?;
    host.fails("file.read_text", host.page("binary", json!({})), "unsupported")?;
    host.fails("file.write_text", host.write("f", "create", "\0"), "unsupported").map(drop)
}

fn a_file_over_the_limit_is_refused(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_file_bytes": 8 }))?;
    host.save("f", "12345678")?;
    host.fails("file.write_text", host.write("f", "upsert", "123456789"), "quota_exceeded")?;
    host.fails("file.write_text", host.write("f", "append", "9"), "quota_exceeded")?;
    host.holds("f", "12345678")
}

fn a_lasting_failure_is_not_an_outage(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("ln -s loop loop; mkdir full; : > full/f")?;
    host.fails("file.stat", host.at("loop", json!({})), "not_found_or_denied")?;
    host.fails("file.stat", host.at(&"n".repeat(300), json!({})), "invalid_params")?;
    host.fails("file.remove", host.at("full", json!({ "expected_kind": "directory" })), "conflict")
        .map(drop)
}

fn a_page_ends_where_the_reply_is_full(lab: &Lab) -> Check {
    let mut host =
        lab.limited(json!({ "max_response_bytes": 65_536, "max_output_preview_bytes": 8192 }))?;
    host.put("escapes", &("\u{1}".repeat(99) + "\n").repeat(900))?;
    let page =
        host.gives("file.read_text", host.page("escapes", json!({})), json!({ "has_more": true }))?;
    host.that(
        number(&page["lines_read"]) > 0 && host.largest_message <= 65_536,
        "some lines, within the limit",
        &page,
    )?;
    host.put("line", &"x".repeat(70_000))?;
    host.fails(
        "file.read_text",
        host.page("line", json!({ "max_line_length": 70_000 })),
        "output_limit_exceeded",
    )
    .map(drop)
}

fn text_is_paged_by_line(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "\u{feff}zero\r\none\ntail")?;
    for (offset, limit, text, lines, has_more) in [
        (0, 1, "\u{feff}zero\r\n", 1, true),
        (1, 9, "one\ntail", 2, false),
        (3, 1, "", 0, false),
        (u64::MAX, 1, "", 0, false),
    ] {
        let page = json!({ "text": text, "lines_read": lines, "has_more": has_more });
        host.gives(
            "file.read_text",
            host.page("f", json!({ "line_offset": offset, "line_limit": limit })),
            page,
        )?;
    }
    Ok(())
}

fn a_line_is_cut_by_code_point(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "skipped\nü🌿öx\nfit\n")?;
    let page = json!({ "text": "ü🌿ö\nfit\n", "truncated_lines": [2] });
    host.gives(
        "file.read_text",
        host.page("f", json!({ "line_offset": 1, "max_line_length": 3 })),
        page,
    )
    .map(drop)
}

fn only_what_is_up_to_the_end_of_the_page_must_be_text(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put_bytes("mixed", b"fine\nbad \xff\nfine\n")?;
    host.gives(
        "file.read_text",
        host.page("mixed", json!({ "line_limit": 1 })),
        json!({ "text": "fine\n" }),
    )?;
    for reaching in [json!({ "line_limit": 2, "max_line_length": 1 }), json!({ "line_offset": 2 })]
    {
        host.fails("file.read_text", host.page("mixed", reaching), "unsupported")?;
    }
    Ok(())
}

fn a_file_that_states_no_size_is_read(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let version = json!({ "path": { "path": "/proc/version" } });
    skip_unless(
        host.call("file.stat", version.clone())?["result"].is_object(),
        "the Device has no /proc/version",
    )?;
    host.gives("file.read_text", host.page("", version), json!({ "lines_read": 1 })).map(drop)
}
