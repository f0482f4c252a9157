//! A watch follows its path.

use super::prelude::*;

cases! {
    "WCH-4" a_folder_that_is_made_again_is_followed,
    "WCH-4" a_file_is_followed_when_it_is_replaced,
}

/// Runs each script in turn, and waits for its change, spelled `kind:path`. Gives all that was reported.
fn follow(host: &mut Host, path: &str, steps: &[(&str, &str)]) -> Check<Vec<String>> {
    let watch = host.ok("x.watch.open", host.at(path, json!({})))?;
    let changes = |reply: &Value| -> Vec<_> {
        let spell = |it: &Value| format!("{}:{}", text(&it["kind"]), text(&it["relative_path"]));
        items(&reply["result"]["changes"]).iter().map(spell).collect()
    };
    let mut cursor = json!(0);
    let mut all = Vec::new();
    for &(script, expected) in steps {
        host.prepare(script)?;
        let read = with(watch.clone(), json!({ "cursor": cursor, "wait_ms": 100 }));
        let has_it = |reply: &Value| changes(reply).iter().any(|change| change == expected);
        let reply = host.until("x.watch.read", read, expected, has_it)?;
        all.extend(changes(&reply));
        cursor = reply["result"]["next_cursor"].clone();
    }
    Ok(all)
}

fn a_folder_that_is_made_again_is_followed(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("build/out/a", "")?;
    let steps = [
        ("rm -r build/out", "removed:"),
        ("mkdir -p build/out/sub; : > build/out/sub/b", "created:sub/b"),
        ("rm -r build; mkdir -p build/out; : > build/out/c", "created:c"),
        ("mv build old", "removed:"),
        (": > old/out/elsewhere; mkdir -p build/out; : > build/out/d", "created:d"),
        ("echo x >> build/out/d", "modified:d"),
    ];
    let all = follow(&mut host, "build/out", &steps)?.join(" ");
    host.that(!all.contains("elsewhere"), "nothing from a folder that was moved away", all)
}

fn a_file_is_followed_when_it_is_replaced(lab: &Lab) -> Check {
    let mut host = lab.session()?;
    host.put("f", "")?;
    let steps = [
        ("echo 1 >> f", "modified:"),
        ("echo 2 > g; mv g f", "created:"),
        ("echo 3 >> f", "modified:"),
        ("rm f", "removed:"),
        (": > f", "created:"),
    ];
    let all = follow(&mut host, "f", &steps)?;
    host.that(all.iter().all(|change| change.ends_with(':')), "the file alone", all.join(" "))
}
