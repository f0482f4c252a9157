//! Listings and searches.

use envd_client::spec::types::{FileList, GrepOutput, XFileGrep};

use crate::rig::{Carrier, Rig};

#[tokio::test]
async fn a_listing_is_whole_though_the_reply_of_a_page_is_lost() {
    let names: Vec<_> = (1000..1300).map(|number| format!("f{number}")).collect();
    // On a WebSocket the daemon masks its replies, so the relay could not find the page.
    for carrier in [Carrier::Pipe, Carrier::Http] {
        let rig = Rig::new(carrier).await;
        names.iter().for_each(|name| std::fs::write(rig.local(name), "").unwrap());
        rig.relay.cut_at("f1150");
        let entries =
            rig.session.list(FileList::new(rig.session.resolve(".").unwrap())).all().await;
        assert!(entries.unwrap().iter().map(|entry| &entry.relative_path).eq(&names));
        assert!(rig.relay.has_cut());
    }
}

#[tokio::test]
async fn a_daemon_without_the_extension_gives_the_same_lines_and_owns_up_to_the_rest() {
    let new = Rig::new(Carrier::Pipe).await;
    let old = Rig::lacking(["x.file.grep", "x.file.gone"]).await;
    let run = async |rig: &Rig, (query, multiline, output, context_lines): (&str, _, _, _)| {
        std::fs::write(rig.local("a"), "1\nx x\n3\nx\r\ny\n6\n7\n8\nx\n").unwrap();
        std::fs::write(rig.local("b"), "x\n").unwrap();
        let mut grep = XFileGrep::new(rig.session.resolve(".").unwrap(), query.into());
        grep.multiline = multiline;
        grep.output = output;
        grep.context_lines = context_lines;
        let mut pages = rig.session.grep(grep);
        let mut rows = Vec::new();
        while let Some(file) = pages.next().await.unwrap() {
            rows.extend(file.lines.is_empty().then(|| format!("{file:?}")));
            rows.extend(file.lines.iter().map(|line| format!("{} {line:?}", file.relative_path)));
        }
        (rows, pages.skips().sentences(str::to_owned).concat())
    };
    for case in [
        ("x$", false, GrepOutput::Lines, 0),
        ("x", false, GrepOutput::Lines, 2),
        ("y", false, GrepOutput::Lines, 30),
        ("x", false, GrepOutput::Files, 0),
        ("x", false, GrepOutput::Counts, 0),
        (r"x\ny", true, GrepOutput::Lines, 1),
    ] {
        let (expected, nothing) = run(&new, case).await;
        let (rows, note) = run(&old, case).await;
        assert_eq!(rows, expected, "{case:?}");
        assert!(!rows.is_empty() && nothing.is_empty() && note.contains("only UTF-8"), "{note}");
    }
}
