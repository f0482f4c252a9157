//! `eip grep` and `eip find`, and what Git leaves out.

use crate::rig::Folder;

#[test]
fn grep_searches_files_as_they_are_saved() {
    let folder = Folder::new();
    folder.ok(
        r"mkdir w; printf 'x x\r\ny\r\n' > w/a; printf '\377\376x\0\n\0' > w/b; printf 'x\0' > w/c",
    );
    assert_eq!(
        folder.ok("eip grep 'x$' w 2>&1"),
        "w/a:1:x x\nw/b:1:x\neip: Skipped 1 binary file: w/c.\n"
    );
    assert_eq!(folder.ok("eip grep ^x w -g '![ac]' 2>&1"), "w/b:1:x\n");
    assert_eq!(folder.ok("seq -s '' 99 > w/d; eip grep -M8 50 w/d"), "w/d:1:[…] 49505152 […]\n");
    folder.fails(r"eip grep 'x\ny' w", 2, "multiline");
}

#[test]
fn json_gives_each_match_its_own_context() {
    let folder = Folder::new();
    let lines = folder.ok(r"printf 'x\nx\n3\n4\n5\nx\n' > f; eip grep --json -C1 x f");
    let context = |line: &str| {
        let found: serde_json::Value = serde_json::from_str(line).unwrap();
        format!("{} {}", found["line_number"], found["context"].as_str().unwrap())
    };
    assert_eq!(Vec::from_iter(lines.lines().map(context)), ["1 x\nx\n", "2 x\nx\n3\n", "6 5\nx\n"]);
}

#[test]
fn a_glob_may_start_anywhere() {
    let folder = Folder::new();
    folder.ok("mkdir app docs; echo x > docs/a.md; cd app; eip find $OLDPWD/docs/'*.md' | grep -x $OLDPWD/docs/a.md");
    let found = folder.ok("cd app; eip find '../docs/*.md'; eip grep x -g '../docs/*.md'");
    assert_eq!(found, "../docs/a.md\n../docs/a.md:1:x\n");
}

#[test]
fn copies_and_searches_leave_out_what_git_would() {
    let folder = Folder::new();
    let script = r#"set -e; export HOME=$PWD
        echo '*' > .gitignore; mkdir -p "$XDG_CONFIG_HOME/git"; echo mine > "$XDG_CONFIG_HOME/git/ignore"
        git init -q app; cd app; printf '{a,b}\n*.log\n' > .gitignore; echo ours >> .git/info/exclude
        echo x | tee a mine ours kept.log other.log > /dev/null; git add -f kept.log; cd ..
        eip cp -r --gitignore :app down
        ls down | xargs; cd app; eip find | xargs; eip grep x | cut -d: -f1 | xargs"#;
    assert_eq!(folder.ok(script), "a kept.log\n".repeat(3));
}
