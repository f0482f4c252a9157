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
        (json!({ "pattern": "hit" }), "Search path: .\n.b.TXT:1:hit\nsub/a.py:2:hit hit"),
        (
            json!({ "pattern": "hit", "outputMode": "count", "ignore_case": true, "type": "py" }),
            "Search path: .\nsub/a.py:3",
        ),
        (
            json!({ "pattern": "hit", "outputMode": "files_with_matches", "glob": "!*.py" }),
            "Search path: .\n.b.TXT",
        ),
        (
            json!({ "pattern": "one|HIT", "context": 1, "path": "sub" }),
            "Search path: sub\nsub/a.py:1:one\nsub/a.py:2:hit hit\n--\nsub/a.py:5:four\nsub/a.py:6:HIT",
        ),
        (
            json!({ "pattern": "two.three", "multiline": true }),
            "Search path: .\nsub/a.py:3:two\nthree",
        ),
        (
            json!({ "pattern": "hit", "limit": 1 }),
            "Search path: .\n.b.TXT:1:hit\n\n[Showing first 1 matches; more remain.]",
        ),
        (json!({ "pattern": "h.t", "literal": true }), "Search path: .\nNo matches."),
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
