//! Watches, tunnels, archives and guarded writes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use tar::EntryType;

use super::prelude::*;

cases! {
    "WCH-1" changes_are_reported_in_new_folders_too,
    "WCH-2" a_cursor_can_be_read_again_and_a_wait_is_woken,
    "WCH-3" an_overflow_is_reported,
    "WCH-3" watches_are_bounded,
    "TUN-1" a_tunnel_carries_both_ways_and_closes_each_on_its_own,
    "TUN-2" a_listener_gives_tunnels_until_it_is_closed,
    "ARC-1" a_folder_survives_packing_and_unpacking,
    "ARC-2" an_archive_merges_and_replaces_a_link_and_not_its_target,
    "ARC-3" no_entry_lands_outside,
    "SAV-3" a_save_can_make_folders_and_spare_what_is_not_plain_text,
    "GRD-1" a_guarded_write_yields_to_a_change,
    "SAV-1" a_save_keeps_links_and_the_mode,
    "SAV-2" a_saved_copy_takes_its_sources_mode,
}

/// Reads from cursor 0 until `last` has been created. Gives each change as `kind path`.
fn changes_until(host: &mut Host, watch: &Value, last: &str) -> Check<Vec<String>> {
    let has_last = |reply: &Value| {
        items(&reply["result"]["changes"]).iter().any(|change| change["relative_path"] == last)
    };
    let page = host.until(
        "x.watch.read",
        with(watch.clone(), json!({ "cursor": 0, "wait_ms": 100 })),
        last,
        has_last,
    )?;
    Ok(items(&page["result"]["changes"])
        .iter()
        .map(|change| format!("{} {}", text(&change["kind"]), text(&change["relative_path"])))
        .collect())
}

fn changes_are_reported_in_new_folders_too(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("old/f.txt", "")?;
    let watch =
        host.ok("x.watch.open", host.at("", json!({ "include": ["*.txt"], "exclude": ["skip"] })))?;
    host.prepare("mkdir -p a/b/c skip; : > a/b/c/deep.txt; : > skip/no.txt; : > no.log; echo x >> old/f.txt; mv old/f.txt old/g.txt")?;
    changes_until(&mut host, &watch, "a/b/c/deep.txt")?;
    host.prepare("mv a moved")?;
    changes_until(&mut host, &watch, "moved/b/c/deep.txt")?;
    host.prepare(": > moved/b/last.txt")?;
    let seen = changes_until(&mut host, &watch, "moved/b/last.txt")?;
    let has_all =
        ["created a/b/c/deep.txt", "modified old/f.txt", "removed old/f.txt", "created old/g.txt"]
            .iter()
            .all(|&change| seen.contains(&change.into()));
    host.that(
        has_all && !seen.concat().contains("no."),
        "each change that the filter lets through",
        seen.join(", "),
    )
}

fn a_cursor_can_be_read_again_and_a_wait_is_woken(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let watch = host.ok("x.watch.open", host.at("", json!({})))?;
    let read = |cursor: u64, wait_ms: u64| {
        with(watch.clone(), json!({ "cursor": cursor, "wait_ms": wait_ms }))
    };
    host.gives(
        "x.watch.read",
        read(0, 1),
        json!({ "changes": [], "next_cursor": 0, "overflowed": false }),
    )?;
    let waiting = host.send("x.watch.read", read(0, 600_000))?;
    host.ok("file.mkdir", host.at("d", json!({})))?;
    let page =
        json!({ "changes": [{ "kind": "created", "relative_path": "d" }], "next_cursor": 1 });
    host.answers(&waiting, json!({ "result": page }))?;
    host.gives("x.watch.read", read(0, 0), page)?;
    host.ok("x.watch.close", watch.clone())?;
    host.fails("x.watch.read", read(0, 0), "invalid_handle").map(drop)
}

fn an_overflow_is_reported(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let watch = host.ok("x.watch.open", host.at("", json!({})))?;
    host.prepare(
        ": > first; n=0; while [ $n -lt 20000 ]; do echo >> a; echo >> b; n=$((n + 1)); done",
    )?;
    host.until(
        "x.watch.read",
        with(watch, json!({ "cursor": 0 })),
        "`overflowed`, or every change",
        |reply| {
            reply["result"]["overflowed"] == true
                || number(&reply["result"]["next_cursor"]) > 40_000
        },
    )
    .map(drop)
}

fn watches_are_bounded(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_watches": 1 }))?;
    host.ok("x.watch.open", host.at("", json!({})))?;
    host.fails("x.watch.open", host.at("", json!({})), "busy").map(drop)
}

fn a_tunnel_carries_both_ways_and_closes_each_on_its_own(lab: &Lab) -> Check {
    let mut host = lab.limited(json!({ "max_tunnels": 1 }))?;
    host.fails("x.port.connect", json!({ "port": 1 }), "not_found_or_denied")?;
    let (listener, content) = (TcpListener::bind("127.0.0.1:0")?, noise(1_000_000));
    let port = json!({ "port": listener.local_addr()?.port() });
    // It answers only once its input has ended.
    std::thread::spawn(move || {
        let (mut socket, mut all) = (listener.accept()?.0, Vec::new());
        socket.read_to_end(&mut all).and_then(|_| socket.write_all(&all))
    });
    let tunnel = host.ok("x.port.connect", port.clone())?;
    host.fails("x.port.connect", port, "busy")?;
    host.upload(&tunnel["writer"], &content)?;
    let echoed = host.download(&tunnel["reader"])?;
    host.same_bytes(&echoed, &content)?;
    host.fails("x.port.connect", json!({ "port": 1 }), "not_found_or_denied").map(drop)
}

fn a_listener_gives_tunnels_until_it_is_closed(lab: &Lab) -> Check {
    // A daemon that takes settings was launched, and so is on this machine.
    let mut host = lab.limited(json!({ "max_tunnels": 8 }))?;
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let address = taken.local_addr()?;
    let port = json!({ "port": address.port() });
    host.fails("x.port.listen", port.clone(), "conflict")?;
    drop(taken);
    let listener = json!({ "listener": host.ok("x.port.listen", port.clone())?["listener"] });
    let accept = |wait_ms: u64| with(listener.clone(), json!({ "wait_ms": wait_ms }));
    host.gives("x.port.accept", accept(0), json!({ "connection": null }))?;
    let mut caller = TcpStream::connect(address)?;
    caller.write_all(b"from the Device").and_then(|()| caller.shutdown(Shutdown::Write))?;
    let accepted = host.gives("x.port.accept", accept(60_000), json!({ "connection": port }))?;
    host.ok("x.port.close", listener.clone())?;
    host.fails("x.port.accept", accept(0), "invalid_handle")?;
    let heard = host.download(&accepted["connection"]["reader"])?;
    host.same_bytes(&heard, b"from the Device")?;
    host.ok("x.port.listen", port).map(drop)
}

fn unpack(host: &mut Host, into: &str, archive: &[u8]) -> Check<Value> {
    let writer = host.ok("x.archive.open_writer", host.at(into, json!({})))?["writer"].take();
    host.upload(&writer, archive)?;
    host.call("file.commit_writer", commit(&writer, archive))
}

fn a_folder_survives_packing_and_unpacking(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("mkdir -p src/empty src/sub src/skip; cd src; echo text > sub/.f; : > skip/f; : > x.log; mkfifo pipe; ln -s sub/.f link; chmod 4751 sub/.f; chmod 750 sub; touch -t 200102030405 sub/.f sub")?;
    let packed = host.gives(
        "x.archive.open_reader",
        host.at("src", json!({ "exclude": ["skip", "*.log"] })),
        json!({ "skipped_entries": 1 }),
    )?;
    let archive = host.download(&packed["opened"]["reader"])?;
    host.same(archive.len(), &packed["archive_bytes"])?;
    let committed = unpack(&mut host, "copy", &archive)?;
    host.fit(&committed, json!({ "result": { "info": { "kind": "directory" } } }))?;
    host.finds(
        json!({ "root": host.path("copy"), "include_hidden": true }),
        "empty link sub sub/.f",
    )?;
    host.prints(host.script("cd copy; cat link; ls -ld link sub sub/.f | cut -c1-10; ls -ld sub sub/.f | grep -c 2001"), "text\nlrwxrwxrwx\ndrwxr-x---\n-rwxr-x--x\n2\n")
}

/// Each entry has a name, a kind and a link's target. The library would refuse some of the names.
fn archive(entries: &[(&str, EntryType, &str)]) -> Check<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(name, kind, target) in entries {
        let (mut header, content) =
            (tar::Header::new_gnu(), if kind.is_file() { "new" } else { "" });
        header.as_old_mut().name.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte);
        header.set_link_name_literal(target)?;
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_mtime(1);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes())?;
    }
    Ok(archive.into_inner()?)
}

fn an_archive_merges_and_replaces_a_link_and_not_its_target(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("mkdir -p into/full; echo old > into/f; : > into/kept; echo safe > target; ln -s ../target into/link")?;
    let entries = ["f", "link", "implied/f", "full"].map(|name| (name, EntryType::Regular, ""));
    let committed = unpack(&mut host, "into", &archive(&entries)?)?;
    host.fit(&committed, json!({ "error": { "data": { "emitted_items": 3 } } }))?;
    host.prints(host.script("cat into/f into/link target"), "newnewsafe\n")?;
    host.has_entries("into into/f into/full into/implied into/implied/f into/kept into/link target")
}

fn no_entry_lands_outside(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("outside/kept", "safe")?;
    let absolute = host.spelled("outside/f");
    for entry in [
        ("../outside/f", EntryType::Regular, ""),
        (&absolute, EntryType::Regular, ""),
        ("door/f", EntryType::Regular, ""),
        ("door", EntryType::Directory, ""),
        ("hard", EntryType::Link, "../outside/kept"),
        ("pipe", EntryType::Fifo, ""),
    ] {
        let committed = unpack(
            &mut host,
            "into",
            &archive(&[("door", EntryType::Symlink, "../outside"), entry])?,
        )?;
        host.that(
            committed["error"].is_object(),
            format_args!("an error for {entry:?}"),
            committed,
        )?;
        host.has_entries("into into/door outside outside/kept")?;
    }
    Ok(())
}

fn a_guarded_write_yields_to_a_change(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "read")?;
    let mut writers = Vec::new();
    for _ in 0..2 {
        let writer = host.ok(
            "x.file.open_writer",
            host.at("f", json!({ "expected_digest": digest(b"read") })),
        )?["writer"]
            .take();
        let content = format!("by {}", writers.len());
        host.upload(&writer, content.as_bytes())?;
        writers.push(commit(&writer, content.as_bytes()));
    }
    host.ok("file.commit_writer", writers.remove(0))?;
    host.fails("file.commit_writer", writers.remove(0), "conflict")?;
    host.holds("f", "by 0")?;
    host.has_entries("f")
}

fn a_save_keeps_links_and_the_mode(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.prepare("echo older > f; chmod 640 f; ln f twin; ln -s f link")?;
    host.ok("x.file.save", host.at("link", json!({ "text": "new" })))?;
    host.holds("twin", "new")?;
    let stale = json!({ "text": "late", "expected_digest": digest(b"older\n") });
    host.fails("x.file.save", host.at("f", stale), "conflict")?;
    host.gives("x.file.stat", host.at("link", json!({})), json!({ "permissions": 0o640 }))?;
    host.has_entries("f link twin")
}

fn a_saved_copy_takes_its_sources_mode(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    let open = host.at("f", json!({ "permissions": 0o700 }));
    let writer = host.ok("x.file.open_writer", open)?["writer"].take();
    host.upload(&writer, b"private")?;
    host.ok("file.commit_writer", commit(&writer, b"private"))?;
    host.ok("x.file.copy", json!({ "source": host.path("f"), "destination": host.path("g") }))?;
    host.holds("g", "private")?;
    host.gives("x.file.stat", host.at("g", json!({})), json!({ "permissions": 0o700 })).map(drop)
}

fn a_save_can_make_folders_and_spare_what_is_not_plain_text(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.needs("x.file.save")?;
    let save = |text| json!({ "text": text, "parents": true, "only_over_plain_text": true });
    for text in ["first", "é\n"] {
        host.ok("x.file.save", host.at("a/b/f", save(text)))?;
        host.holds("a/b/f", text)?;
    }
    for old in [r"a\r\n", r"\357\273\277a", r"caf\351"] {
        host.prepare(&format!("printf '{old}' > odd"))?;
        host.fails("x.file.save", host.at("odd", save("new")), "conflict")?;
    }
    Ok(())
}
