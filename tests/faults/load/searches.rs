//! What listings and searches cost.

use std::fs;

use envd_client::spec::types::{
    FileFind, FileList, FileSearch, GrepOutput, SearchMode, XFileFind, XFileGrep,
};
use futures_util::TryStreamExt;
use serde_json::json;

use crate::rig::{Daemon, Scratch, eventually, sh};
use crate::{Suite, cases};

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite =>
        a_line_of_any_length_is_searched_in_bounded_memory,
        a_huge_folder_is_listed_in_order_and_in_bounded_memory,
        all_the_pages_of_a_search_read_a_file_twice_at_most,
        abandoned_cursors_are_given_back,
    );
}

fn bytes_read(daemon: &Daemon) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{}/io", daemon.pid)).unwrap();
    counters.lines().find_map(|line| line.strip_prefix("rchar: ")).unwrap().parse().unwrap()
}

async fn a_line_of_any_length_is_searched_in_bounded_memory() {
    let scratch = Scratch::new(json!({}));
    fs::write(scratch.join("work/f"), "x".repeat(80 << 20) + "needle\nneedle\n").unwrap();
    let (daemon, session) = scratch.stdio("exec").await;
    let root = session.resolve("f").unwrap();
    let grown = daemon.growth(async {
        let search = FileSearch::new(root.clone(), "needle".into(), SearchMode::Literal, 3);
        let page = session.call(FileSearch { max_file_bytes: 1 << 30, ..search }).await.unwrap();
        assert_eq!(Vec::from_iter(page.matches.iter().map(|found| &found.preview)), ["xxx", "nee"]);

        let mut grep = XFileGrep::new(root, "needle".into());
        grep.max_line_length = 8;
        let found = session.grep(grep.clone()).all().await.unwrap();
        assert_eq!(found[0].lines[0].text, "xxneedle");
        grep.query = r"e\nn".into();
        grep.multiline = true;
        grep.output = GrepOutput::Counts;
        assert_eq!(session.grep(grep).all().await.unwrap()[0].count, Some(1));
    });
    let grown = grown.await;
    assert!(grown < 24, "{grown} MiB");
}

async fn a_huge_folder_is_listed_in_order_and_in_bounded_memory() {
    const COUNT: usize = 100_000;
    let name = |number: usize| format!("{number:0250}");
    let scratch = Scratch::new(json!({}));
    // A link is quicker to make than a file, but one file can have only so many.
    for number in 0..COUNT {
        let path = scratch.join(&format!("work/{}", name(number)));
        let first = scratch.join(&format!("work/{}", name(number / 1000 * 1000)));
        if path == first { fs::write(path, "") } else { fs::hard_link(first, path) }.unwrap();
    }
    let (daemon, session) = scratch.stdio("exec").await;
    let list = FileList::new(session.resolve(".").unwrap());
    let grown = daemon.growth(async {
        let page = session.call(FileList { offset: 77_777, ..list.clone() }).await.unwrap();
        assert_eq!(page.entries[0].relative_path, name(77_777));
        let in_order = session.list(list).try_fold(0, async |number, entry| {
            assert_eq!(entry.relative_path, name(number));
            Ok(number + 1)
        });
        assert_eq!(in_order.await.unwrap(), COUNT);
    });
    let grown = grown.await;
    assert!(grown < 20, "{grown} MiB, for 25 MB of names");
}

async fn all_the_pages_of_a_search_read_a_file_twice_at_most() {
    const LINES: usize = 50_000;
    let scratch = Scratch::new(json!({}));
    let text = "a line that matches\n".repeat(LINES);
    fs::write(scratch.join("work/f"), &text).unwrap();
    let (daemon, session) = scratch.stdio("exec").await;
    let root = session.resolve(".").unwrap();
    let before = bytes_read(&daemon);
    let search = FileSearch::new(root.clone(), "match".into(), SearchMode::Literal, 80);
    assert_eq!(session.search(search).all().await.unwrap().len(), LINES);
    let parts = session.grep(XFileGrep::new(root, "match".into())).all().await.unwrap();
    assert!(parts.iter().flat_map(|part| &part.lines).map(|line| line.number).eq(1..=LINES as u64));
    let read = bytes_read(&daemon) - before;
    assert!(parts.len() > 5 && read < 4 * text.len() as u64, "{read} bytes for two searches");
}

async fn abandoned_cursors_are_given_back() {
    let scratch = Scratch::new(json!({}));
    let (daemon, first) = scratch.stdio("exec").await;
    sh(&first, "seq 100 > f; touch g h").await;
    let before = daemon.descriptors();
    let session = first.device().open_session().await.unwrap();
    let root = session.resolve(".").unwrap();
    let mut find =
        XFileFind::new(FileFind { max_results: 1, ..FileFind::new(root.clone(), "*".into()) });
    find.cursor = session.call(find.clone()).await.unwrap().next_cursor;
    for _ in 0..50 {
        let mut grep = XFileGrep::new(root.clone(), "1".into());
        grep.max_results = 1;
        assert!(session.call(grep).await.unwrap().next_cursor.is_some());
    }
    // Each walk that is kept has the file open.
    eventually(|| daemon.descriptors(), |&now| now == before + 4).await;
    assert_eq!(session.call(find).await.unwrap().entries[0].relative_path, "g");
    session.close().await.unwrap();
    eventually(|| daemon.descriptors(), |&now| now == before).await;
}
