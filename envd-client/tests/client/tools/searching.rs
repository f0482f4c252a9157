//! `find` and `grep`.

use serde_json::json;

use super::Agent;

#[tokio::test]
async fn find_and_grep_choose_files_as_ripgrep_does() {
    let agent = Agent::new(
        r"mkdir .git sub; echo built > .gitignore; echo hit > built; echo hit > .git/x; printf 'hit\0' > bin
        printf 'one\nhit hit\ntwo\nthree\nfour\nHIT\n' > sub/a.py; echo hit > .b.TXT; touch -d @5 old.txt",
    )
    .await;
    let cases = [
        (json!({ "pattern": "*.txt" }), "Search directory: @\n.b.TXT\nold.txt"),
        (json!({ "pattern": "*.py" }), "Search directory: @\nNo files matched."),
        (json!({ "pattern": "**/*.{py,c}" }), "Search directory: @\nsub/a.py"),
        (
            json!({ "pattern": "*.txt", "limit": 1 }),
            "Search directory: @\n.b.TXT\n2 files matched; returned first 1…",
        ),
    ];
    agent.expect("find", cases).await;
    let cases = [
        (
            json!({ "pattern": "hit" }),
            "Search path: .\n.b.TXT:1:hit\nsub/a.py:2:hit hit\n\n[Skipped 1 binary file: bin.]",
        ),
        (
            json!({ "pattern": "hit", "outputMode": "count", "ignore_case": true, "type": "py" }),
            "Search path: .\nsub/a.py:3",
        ),
        (
            json!({ "pattern": "hit", "outputMode": "files_with_matches", "glob": "!*.py" }),
            "Search path: .\n.b.TXT\n\n[Skipped 1 binary file: bin.]",
        ),
        (
            json!({ "pattern": "one|HIT", "context": 1, "path": "sub" }),
            "Search path: sub\nsub/a.py:1:one\nsub/a.py:2:hit hit\n--\nsub/a.py:5:four\nsub/a.py:6:HIT",
        ),
        (
            json!({ "pattern": "two.three", "multiline": true }),
            "Search path: .\nsub/a.py:3:two\nthree\n\n[Skipped 1 binary file: bin.]",
        ),
        (
            json!({ "pattern": "hit", "limit": 1 }),
            "Search path: .\n.b.TXT:1:hit\n\n[Showing first 1 matches; more remain.]\n[Skipped 1 binary file: bin.]",
        ),
        (
            json!({ "pattern": "h.t", "literal": true }),
            "Search path: .\nNo matches.\n\n[Skipped 1 binary file: bin.]",
        ),
        (
            json!({ "pattern": "two", "path": "sub", "glob": "sub/*.py", "limit": 2.0 }),
            "Search path: sub\nsub/a.py:3:two",
        ),
        (json!({ "pattern": r"two\nthree" }), "!the pattern has a newline…"),
        (json!({ "pattern": "(" }), "!invalid regex…"),
        (json!({ "pattern": "x", "type": "klingon" }), "!unknown file type…"),
        (json!({ "pattern": "x", "path": "bin" }), "!file is binary…"),
    ];
    agent.expect("grep", cases).await;
}

#[tokio::test]
async fn grep_searches_files_as_they_are_really_saved_and_names_the_rest() {
    let agent = Agent::new(
        r"printf '\357\273\277hit\r\n' > bom; printf 'caf\351\nhit\n' > latin; printf '\377\376h\0i\0t\0\r\0\n\0' > wide
        mkdir d; echo hit > d/f; ln -s d/f link; ln -s d door; for n in 1 2 3 4; do printf 'hit\0' > $n.png; done",
    )
    .await;
    let cases = [
        (
            json!({ "pattern": "^hit$" }),
            "Search path: .\nbom:1:hit\nd/f:1:hit\nlatin:2:hit\nlink:1:hit\nwide:1:hit\n\n\
             [Skipped 4 binary files: 1.png, 2.png, 3.png and 1 more.]\n\
             [Did not follow 1 link to a folder: door.]",
        ),
        (json!({ "pattern": "hit", "path": "wide" }), "Search path: wide\nwide:1:hit"),
        (json!({ "pattern": "hit", "path": "link" }), "Search path: link\nlink:1:hit"),
        (
            json!({ "pattern": "café", "glob": "lat*" }),
            "Search path: .\nNo matches.\n\n[Only ASCII can match in 1 file that is not UTF-8: latin.]",
        ),
    ];
    agent.expect("grep", cases).await;
    agent.expect("find", [(json!({ "pattern": "li*" }), "Search directory: @\nlink")]).await;
}

#[tokio::test]
async fn grep_reaches_the_end_of_a_large_file_and_of_a_long_line() {
    let agent =
        Agent::new("{ head -c 70000000 /dev/zero | tr '\\0' x; echo 'needle()'; } > big").await;
    let expected = format!(
        "Search path: .\nbig:1:…{}needle()\n\n[Long lines are cut to 500 characters…",
        "x".repeat(125)
    );
    agent.expect("grep", [(json!({ "pattern": "needle" }), &*expected)]).await;
}

#[tokio::test]
async fn a_glob_may_start_anywhere() {
    let agent = Agent::new("mkdir -p app/lib docs; echo hit | tee app/lib/a.md docs/b.md").await;
    let absolute = format!("{}/docs/*.md", agent.rig.session.descriptor().working_directory);
    for (path, glob, listed, searched) in [
        ("app", "../docs/*.md", "@/docs\nb.md", "docs\ndocs/b.md"),
        ("app", &absolute, "@/docs\nb.md", "docs\ndocs/b.md"),
        (".", &absolute, "@\ndocs/b.md", ".\ndocs/b.md"),
        (".", "./docs/*.md", "@\ndocs/b.md", ".\ndocs/b.md"),
        ("app", "/lib/*.md", "@/app\nlib/a.md", "app\napp/lib/a.md"),
    ] {
        let found = agent.call("find", json!({ "path": path, "pattern": glob })).await;
        assert_eq!(found, format!("Search directory: {listed}"), "{glob}");
        let found =
            agent.call("grep", json!({ "path": path, "glob": glob, "pattern": "hit" })).await;
        assert_eq!(found, format!("Search path: {searched}:1:hit"), "{glob}");
    }
    let refusal = agent.call("find", json!({ "pattern": "*/../b.md" })).await;
    assert!(refusal.starts_with('!') && refusal.contains("`..` must come before"), "{refusal}");
}
