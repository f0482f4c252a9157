//! Checkpoints, and the Device's half of a sync.

use sha2::{Digest, Sha256};

use super::prelude::*;

cases! {
    "CKP-1" a_large_parcel_goes_by_transfers,
    "CKP-2" a_checkpoint_names_what_it_leaves_out,
    "CKP-3" a_name_is_taken_once,
    "CKP-4" a_diff_lists_changes_and_spells_them_out,
    "CKP-5" a_restore_can_be_undone,
    "CKP-6" a_restore_spares_git_and_later_work,
    "CKP-7" a_fork_needs_a_sound_export_and_an_empty_folder,
    "CKP-8" an_order_replaces_only_what_it_expects,
}

/// Gives a Session whose folder `w` is filled by `script`, and saved as `first`.
fn saved(lab: &Lab, script: &str) -> Check<Host> {
    let mut host = lab.session()?;
    host.prepare(&format!("mkdir w; cd w; {script}"))?;
    host.ok("x.checkpoint.create", host.at("w", json!({ "name": "first" })))?;
    Ok(host)
}

/// Checkpoints outlast the case's folder.
fn clear(host: &mut Host, folder: &str) -> Check {
    let list = host.ok("x.checkpoint.list", host.at(folder, json!({})))?;
    let ids = Vec::from_iter(items(&list["checkpoints"]).iter().map(|it| it["id"].to_string()));
    host.ok("x.checkpoint.delete", host.at(folder, json!({ "checkpoints": ids })))?;
    host.gives("x.checkpoint.list", host.at(folder, json!({})), json!({ "checkpoints": [] }))
        .map(drop)
}

fn unwrap(host: &mut Host, parcel: &Value) -> Check<Vec<u8>> {
    if parcel["name"].is_null() {
        return Ok(bytes(&parcel["data"]));
    }
    let reader = host.ok("x.parcel.open_reader", json!({ "name": parcel["name"] }))?;
    host.download(&reader["reader"])
}

/// Calls a method on `w`. Gives its report, and the changes as `kind:path`.
fn report(host: &mut Host, method: &str, params: Value) -> Check<(Value, String)> {
    let result = host.ok(method, host.at("w", params))?;
    let report: Value =
        serde_json::from_slice(&unwrap(host, &result["report"])?).unwrap_or_default();
    let spell = |it: &Value| format!("{}:{}", text(&it["kind"]), text(&it["relative_path"]));
    let changes = Vec::from_iter(items(&report["changes"]).iter().map(spell)).join(" ");
    Ok((report, changes))
}

fn has(host: &mut Host, script: &str, expected: &str) -> Check {
    let printed = host.prepare(script)?;
    host.that(printed.trim() == expected, expected, printed)
}

fn a_large_parcel_goes_by_transfers(lab: &Lab) -> Check {
    let mut host = saved(lab, "seq 200000 > f")?;
    let pack =
        host.ok("x.checkpoint.export", host.at("w", json!({ "checkpoint": "first" })))?["pack"]
            .take();
    let export = unwrap(&mut host, &pack)?;
    let name = json!({ "name": pack["name"] });
    host.ok("x.parcel.release", name.clone())?;
    host.fails("x.parcel.open_reader", name, "invalid_handle")?;

    let writer = host.ok("x.parcel.open_writer", json!({ "name": "sent" }))?["writer"].take();
    host.upload(&writer, &export)?;
    host.ok("file.commit_writer", commit(&writer, &export))?;
    let import = host.at("w", json!({ "bundle": { "name": "sent" }, "name": "second" }));
    host.gives("x.checkpoint.import", import.clone(), json!({ "checkpoint": { "entries": 1 } }))?;
    host.fails("x.checkpoint.import", import, "invalid_handle")?;
    clear(&mut host, "w")
}

fn a_checkpoint_names_what_it_leaves_out(lab: &Lab) -> Check {
    let mut host =
        saved(lab, "echo '*' > .gitignore; mkdir empty big; : > big/f; ln -s nowhere link")?;
    let create = host.at("w", json!({ "sieve": { "exclude": ["big"] } }));
    let expected = json!({ "checkpoint": { "entries": 3, "left_out": 1 }, "left_out": [{ "relative_path": "big" }] });
    host.gives("x.checkpoint.create", create, expected)?;
    clear(&mut host, "w")
}

fn a_name_is_taken_once(lab: &Lab) -> Check {
    let mut host = saved(lab, ": > f")?;
    host.fails("x.checkpoint.create", host.at("w", json!({ "name": "first" })), "conflict")?;
    host.fails("x.checkpoint.create", host.at("w", json!({ "name": "12" })), "invalid_params")?;
    host.fails("x.checkpoint.create", json!({ "path": { "path": "/" } }), "invalid_params")?;
    host.fails(
        "x.checkpoint.diff",
        host.at("w", json!({ "from": "other" })),
        "not_found_or_denied",
    )?;
    let second =
        host.ok("x.checkpoint.create", host.at("w", json!({ "name": "first", "replace": true })))?;
    host.gives(
        "x.checkpoint.create",
        host.at("w", json!({})),
        json!({ "checkpoint": second["checkpoint"] }),
    )?;
    clear(&mut host, "w")
}

fn a_diff_lists_changes_and_spells_them_out(lab: &Lab) -> Check {
    let mut host = saved(lab, "echo old > a; : > b; : > same")?;
    host.prepare("cd w; echo new > a; rm b; mkdir c; touch same")?;
    let (_, changes) = report(&mut host, "x.checkpoint.diff", json!({ "from": "first" }))?;
    host.that(changes == "modified:a removed:b created:c", "three changes", changes)?;
    let diff =
        host.ok("x.checkpoint.diff", host.at("w", json!({ "from": "first", "patch": "whole" })))?;
    let patch = String::from_utf8_lossy(&unwrap(&mut host, &diff["patch"])?).into_owned();
    let is_git_s = patch.starts_with("diff --git a/a b/a\n") && patch.contains("\n-old\n+new\n");
    host.that(is_git_s, "a patch as Git writes it", patch)?;
    clear(&mut host, "w")
}

fn a_restore_can_be_undone(lab: &Lab) -> Check {
    let mut host = saved(lab, "mkdir d ../outside; echo old > d/f")?;
    host.prepare("cd w; rm -r d; ln -s ../outside d; echo new > g")?;
    report(&mut host, "x.checkpoint.restore", json!({ "checkpoint": "first", "dry_run": true }))?;
    has(&mut host, "cat w/g", "new")?;
    let (done, _) = report(&mut host, "x.checkpoint.restore", json!({ "checkpoint": "first" }))?;
    has(&mut host, "echo $(ls w; cat w/d/f; ls outside); rm -r w", "d old")?;
    report(&mut host, "x.checkpoint.restore", json!({ "checkpoint": done["undo"].to_string() }))?;
    has(&mut host, "echo $(cat w/g; readlink w/d)", "new ../outside")?;
    clear(&mut host, "w")
}

fn a_restore_spares_git_and_later_work(lab: &Lab) -> Check {
    let mut host = saved(lab, "mkdir -p .git/objects .git/refs; echo 1 | tee .git/HEAD a b")?;
    host.prepare("cd w; echo 2 | tee .git/HEAD a b")?;
    host.ok("x.checkpoint.create", host.at("w", json!({ "name": "second" })))?;
    host.prepare("cd w; echo 3 | tee b c")?;
    let (done, _) = report(
        &mut host,
        "x.checkpoint.restore",
        json!({ "checkpoint": "first", "until": "second" }),
    )?;
    host.fit(&done, json!({ "passed_over": [{ "relative_path": ".git" }], "failed": [{ "relative_path": "b" }] }))?;
    has(&mut host, "cd w; echo $(cat .git/HEAD a b c)", "2 1 3 3")?;
    clear(&mut host, "w")
}

fn a_fork_needs_a_sound_export_and_an_empty_folder(lab: &Lab) -> Check {
    let mut host = saved(lab, "echo content > f")?;
    let export = host.ok("x.checkpoint.export", host.at("w", json!({ "checkpoint": "first" })))?;
    let export = unwrap(&mut host, &export["pack"])?;
    let fork =
        |bytes: &[u8]| json!({ "bundle": { "data": data(bytes) }, "fork": true, "name": "forked" });
    host.fails("x.checkpoint.import", host.at("w", fork(&export)), "conflict")?;
    host.fails("x.checkpoint.import", host.at("new", fork(&export[1..])), "integrity_mismatch")?;
    host.ok("x.checkpoint.import", host.at("new", fork(&export)))?;
    has(&mut host, "cat new/f", "content")?;
    clear(&mut host, "new").and(clear(&mut host, "w"))
}

/// A pack whose order turns one short file, of mode 600, from `before` into `after`.
fn order(path: &str, before: &str, after: &str) -> Value {
    let with_len = |bytes: &[u8]| [&[u8::try_from(bytes.len()).unwrap_or(0)], bytes].concat();
    let hash = |text: &str| with_len(&Sha256::digest(text));
    let len = |text: &str| with_len(text.as_bytes())[0];
    // Some, a file, 0o600 as a varint, the length, the hash, and the time 0.
    let version = |text| [&[1, 1, 0x80, 3, len(text)], &*hash(text), &[0]].concat();
    let label =
        [vec![1], with_len(path.as_bytes()), version(before), version(after), vec![0; 4]].concat();
    let table = [vec![1], hash(after), vec![len(after)], with_len(&label)].concat();
    let pack =
        [after.as_bytes(), &table, &(table.len() as u64).to_le_bytes(), b"eip pack\x01"].concat();
    json!({ "order": { "data": data(pack) } })
}

fn an_order_replaces_only_what_it_expects(lab: &Lab) -> Check {
    let mut host = saved(lab, "printf old | tee f ../f; chmod 600 f ../f")?;
    host.fails("x.sync.apply", host.at("w", order("../f", "old", "new")), "integrity_mismatch")?;
    let (stale, _) = report(&mut host, "x.sync.apply", order("f", "older", "new"))?;
    host.fit(&stale, json!({ "changes": [], "failed": [{ "relative_path": "f" }] }))?;
    let (done, _) = report(&mut host, "x.sync.apply", order("f", "old", "new"))?;
    has(&mut host, "cat f w/f", "oldnew")?;
    report(&mut host, "x.checkpoint.restore", json!({ "checkpoint": done["undo"].to_string() }))?;
    has(&mut host, "cat w/f", "old")?;
    clear(&mut host, "w")
}
