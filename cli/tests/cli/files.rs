use crate::rig::*;

#[test]
fn cp_names_its_destination_as_cp_does() {
    let listing = Folder::new().ok("mkdir there back; echo hi > 'a tool'; chmod +x 'a tool'
         eip cp 'a tool' :there; eip cp ':there/a tool' back/; eip cp ':there/a tool' :there/twin
         echo piped | eip cp - :there/in; eip cp :there/in -; eip cp :there/in /dev/null
         eip cat there/twin there/in; test -x 'back/a tool'; ls -A there back");
    assert_eq!(listing, "piped\nhi\npiped\nback:\na tool\n\nthere:\na tool\nin\ntwin\n");
}

#[test]
fn a_failed_copy_says_why_and_changes_nothing() {
    let folder = Folder::new();
    folder.ok("echo old > f; mkdir d");
    folder.fails("eip cp :absent f", 2, "absent: No such file");
    folder.fails("eip cp absent :f", 2, "cannot read \"absent\"");
    folder.fails("eip cp d :f", 2, "is a folder");
    folder.fails("eip cp f :g/", 2, "is not a folder");
    folder.fails("eip cp f g", 2, "start its path with `:`");
    assert_eq!(folder.run("eip cat absent f").1, "old\n");
    assert_eq!(folder.ok("ls -A; eip cat /proc/sys/kernel/ostype"), "d\nf\nLinux\n");
}

#[test]
fn listings_read_like_the_tools_that_they_are_named_after() {
    let folder = Folder::new();
    folder.ok(r"mkdir src; printf '1\nfn a\nFN b\n4\n5\n6\nfn c\n' > src/x.rs; echo fn > out.rs; echo out.rs > .gitignore");
    assert_eq!(folder.ok("eip ls; eip ls -a . | head -1"), "out.rs\nsrc/\n.gitignore\n");
    assert_eq!(
        folder.ok("eip find '*.rs'; eip find -t f --no-ignore '*' ./"),
        "src/x.rs\n./out.rs\n./src/x.rs\n"
    );
    assert_eq!(folder.ok("eip grep -F 'fn '"), "src/x.rs:2:fn a\nsrc/x.rs:7:fn c\n");
    assert_eq!(folder.ok("eip grep -i -C1 ^fn src/x.rs"), folder.ok("grep -Hni -C1 ^fn src/x.rs"));
    assert_eq!(folder.run("eip grep nowhere").0, 1);
    folder.fails("eip grep '('", 2, "query: unclosed group");
    let entry: serde_json::Value = serde_json::from_str(&folder.ok("eip ls src --json")).unwrap();
    assert_eq!(entry["info"]["size_bytes"], 23);
}

#[test]
fn call_reaches_any_method() {
    let folder = Folder::new();
    assert!(
        folder
            .ok(r#"eip call file.stat '{"path":{"path":"/"}}'"#)
            .contains(r#""kind": "directory""#)
    );
    assert!(
        folder
            .ok(r#"echo '{"path":"/","limit":1}' | eip call directory.list -"#)
            .contains("next_offset")
    );
    folder.fails("eip call file.stats", 2, "did you mean `file.stat`");
    folder.fails("eip call file.stat", 2, "path: required");
    assert!(folder.ok("eip completions bash").contains("--token-file"));
}

#[test]
fn folders_are_copied_and_named_as_cp_does() {
    let folder = Folder::new();
    let script = "
        mkdir -p src/{empty,sub,out} there; echo a > src/sub/a; echo b > src/out/b; echo out > src/.gitignore; touch src/x.tmp
        ln -s sub/a src/link; chmod 751 src/sub/a src/sub; touch -d 2001-02-03 src/sub/a src/sub
        list() { (cd $1; find . -type l -printf '%p %l\\n' -o -printf '%p %m %Ts\\n' | sort); }
        eip cp -r src :new; eip cp -r src :there; eip cp -r :src/ back; eip cp -r :src/. there
        for copy in new there/src back; do diff <(list src) <(list $copy); done
        cmp there/link src/sub/a
        eip cp -r --gitignore -x '*.tmp' src :up; eip cp -r --gitignore -x '*.tmp' :src down
        diff <(list up) <(list down); ls up | xargs";
    assert_eq!(folder.ok(script), "empty link sub\n");
    folder.fails("eip cp src :other", 2, "add -r");
    folder.fails("mkfifo src/pipe; eip cp -r src :other", 2, "all was copied but 1 entry");
}

#[test]
fn watch_prints_each_change() {
    let folder = Folder::new();
    let mut watching = folder.start("eip watch -x '*.tmp'");
    line_from(watching.0.stderr.as_mut(), "watching");
    folder.ok("touch a.tmp; mkdir b");
    assert_eq!(line_from(watching.0.stdout.as_mut(), "created"), "created  b");
}
