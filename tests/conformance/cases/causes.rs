//! The exact causes of errors.

use super::prelude::*;

cases! {
    "WHY-1" looking_names_the_cause,
    "WHY-1" changing_names_the_cause,
    "WHY-1" a_file_over_the_limit_is_too_large,
    "WHY-2" a_start_names_the_cause,
}

const TREE: &str = "mkdir -p d/sub; echo text > f; mkfifo pipe; ln -s loop loop; ln -s f link";

fn because(host: &mut Host, method: &str, params: Value, cause: &str) -> Check {
    host.refuses(method, params, json!({ "safe_detail": cause })).map(drop)
}

fn looking_names_the_cause(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.file.save")?;
    host.prepare(TREE)?;
    let long = "n".repeat(300);
    let anywhere = [
        ("absent", "not_found"),
        ("f/below", "not_a_directory"),
        ("loop", "too_many_links"),
        (&long, "name_too_long"),
    ];
    let of_files = [("d", "is_a_directory"), ("pipe", "not_a_regular_file")];
    let mut calls = Vec::new();
    for (name, cause) in anywhere {
        let search = json!({ "root": host.path(name), "query": "a", "mode": "literal", "max_line_length": 80 });
        calls.push(("file.stat", host.at(name, json!({})), cause));
        calls.push(("file.search", search, cause));
    }
    for (name, cause) in anywhere.into_iter().chain(of_files) {
        calls.push(("file.read_text", host.page(name, json!({})), cause));
        calls.push(("file.open_reader", host.at(name, json!({})), cause));
        calls.push(("file.copy", host.pair(name, "copy", false), cause));
    }
    for (name, cause) in anywhere.into_iter().chain([("f", "not_a_directory")]) {
        calls.push(("file.list", host.at(name, json!({})), cause));
        calls.push(("file.find", json!({ "root": host.path(name), "pattern": "*" }), cause));
        calls.push(("x.archive.open_reader", host.at(name, json!({})), cause));
    }
    calls
        .into_iter()
        .try_for_each(|(method, params, cause)| because(&mut host, method, params, cause))
}

fn changing_names_the_cause(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.file.save")?;
    host.prepare(TREE)?;
    let save = |name| host.at(name, json!({ "text": "new" }));
    let remove = |name, kind: &str| host.at(name, json!({ "expected_kind": kind }));
    for (method, params, cause) in [
        ("x.file.save", save("absent/f"), "not_found"),
        ("x.file.save", save("d"), "is_a_directory"),
        ("x.file.save", save("f/below"), "not_a_directory"),
        ("x.file.save", save("loop"), "too_many_links"),
        ("x.file.save", save("pipe"), "not_a_regular_file"),
        ("x.file.open_writer", host.at("d", json!({})), "is_a_directory"),
        ("file.open_writer", host.at("f", json!({ "mode": "create" })), "already_exists"),
        ("file.write_text", host.write("link", "upsert", ""), "not_a_regular_file"),
        ("file.write_text", host.write("absent", "append", ""), "not_found"),
        ("file.mkdir", host.at("f", json!({ "exist_ok": true })), "already_exists"),
        ("file.mkdir", host.at("f/a/b", json!({ "parents": true })), "not_a_directory"),
        ("file.remove", remove("absent", "file"), "not_found"),
        ("file.remove", remove("d", "file"), "is_a_directory"),
        ("file.remove", remove("f", "directory"), "not_a_directory"),
        ("file.remove", remove("d", "directory"), "directory_not_empty"),
        ("file.move", host.pair("f", "link", false), "already_exists"),
        ("file.move", host.pair("f", "d", true), "is_a_directory"),
        ("file.copy", host.pair("f", "d", true), "is_a_directory"),
    ] {
        because(&mut host, method, params, cause)?;
    }
    let empty = [0; 1024];
    let writer = host.ok("x.archive.open_writer", host.at("f/below", json!({})))?["writer"].take();
    host.upload(&writer, &empty)?;
    because(&mut host, "file.commit_writer", commit(&writer, &empty), "not_a_directory")
}

fn a_file_over_the_limit_is_too_large(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_file_bytes": 4 }))?;
    let save = host.at("f", json!({ "text": "12345" }));
    because(&mut host, "x.file.save", save, "too_large")
}

fn a_start_names_the_cause(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare(": > plain; echo '#!/no/such/shell' > orphan; chmod +x orphan")?;
    let program = |name| argv(&host.spelled(name), &[]);
    let from = |cwd| with(program("absent"), json!({ "request": { "cwd": host.path(cwd) } }));
    let orphan = program("orphan");
    for (params, field, cause) in [
        (argv("no-such-tool", &[]), Some("executable_spec"), "not_found"),
        (program("absent"), Some("executable_spec"), "not_found"),
        (program("plain"), Some("executable_spec"), "permission_denied"),
        (orphan.clone(), None, "not_found"),
        (from("absent"), Some("cwd"), "not_found"),
        (from("plain"), Some("cwd"), "not_a_directory"),
    ] {
        let pattern = json!({ "field": field, "safe_detail": cause, "retry_hint": "never" });
        host.refuses("x.process.start", params, pattern)?;
    }
    host.refuses("process.start", orphan, json!({ "safe_detail": null })).map(drop)
}
