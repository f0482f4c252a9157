//! `eip checkpoint`, `eip diff` and `eip sync`.

use crate::rig::{Folder, line_from};

const PROJECT: &str = "mkdir p; cd p; echo 1 > a; echo secret > .env;";

#[test]
fn a_checkpoint_is_compared_restored_exported_and_forked() {
    let folder = Folder::new();
    let created =
        folder.ok(&format!("{PROJECT} eip checkpoint create before; echo 2 > a; rm .env"));
    assert_eq!(created, "checkpoint 1 (before): 2 entries, 9 B\n");
    assert_eq!(
        folder.ok("cd p; eip diff before --stat; eip diff -C ../p before a --json | grep -c '\"added_lines\":1'"),
        "removed  .env  +0 -1\nmodified a  +1 -1\n1 modified, 1 removed\n1\n"
    );
    assert_eq!(
        folder.ok("eip checkpoint restore before -C p --dry-run; eip checkpoint restore before -C p; cat p/a"),
        "created  .env\nmodified a\nrestored: 1 created, 1 modified\nto undo: eip checkpoint restore 2 --folder=p\n1\n"
    );
    assert_eq!(folder.ok("cd p; eip diff before 2 | git apply; cat a; ls -A"), "2\na\n");

    folder.ok("eip checkpoint export before saved -C p; eip checkpoint delete --all -C p; [ $(stat -c %a saved) = 600 ]");
    folder.fails("eip diff before -C p", 2, "has no checkpoint `before`");
    folder.ok("eip checkpoint import - again -C p < saved; eip checkpoint fork again -C p --to 'stdio:envd stdio' --into q");
    assert_eq!(folder.ok("cat q/a q/.env; eip diff again -C q"), "1\nsecret\n");
    folder.fails("eip checkpoint import p/a -C p", 2, "was not made by eip");
    folder.fails("HOME=$PWD eip checkpoint create", 2, "is the home folder");
    folder.fails(
        "eip checkpoint create 2>&1 >/dev/null | cat >&2",
        0,
        "left out: my state/eip/.checkpoints",
    );
}

#[test]
fn a_sandbox_shares_the_checkpoints_and_can_reach_neither_the_store_nor_what_is_hidden() {
    let folder = Folder::new();
    folder.ok(&format!("{PROJECT} git init -q; eip checkpoint create open; echo 2 | tee a .env"));
    let (code, patch, notes) = folder.run("cd p; eip --sandbox --hide .env diff open");
    assert!(code == 0 && patch.contains("+2") && !patch.contains("secret"), "{patch}{notes}");
    assert_eq!(
        folder
            .run("cd p; eip --sandbox --hide .env checkpoint restore open >&2; cat a .env; ls -A")
            .1,
        "1\n2\n.env\n.git\na\n"
    );
    assert_eq!(folder.ok("cd p; eip checkpoint list | wc -l"), "3\n");
    let search = "find / /proc/*/fd/*/ -name catalog.json -not -path '/usr/*' 2>/dev/null; true";
    assert_eq!(folder.ok(&format!("cd p; eip --sandbox run -c \"{search}\"")), "");
    folder.fails("cd p; eip --sandbox checkpoint list -C /tmp", 2, "in no grant");
    folder.fails(
        "mkdir q; cd q; eip --sandbox --allow-read ../p checkpoint delete open -C ../p",
        2,
        "read-only",
    );
    let keys = r#"{\"full_control\": true, \"checkpoint_directory\": \"$PWD/own\", \"execution\": {\"isolation\": \"required\"}}"#;
    let inside = format!(
        "cd q; echo \"{keys}\" > ../keys; export EIP_TARGET='stdio:envd stdio --config ../keys';"
    );
    let seen = folder
        .run(&format!("{inside} eip checkpoint create a >&2; eip run -- ls own; ls own | wc -l"));
    assert_eq!(seen.1, "1\n", "{seen:?}");
}

#[test]
fn what_cannot_be_read_is_named_and_never_removed() {
    let folder = Folder::new();
    folder.ok(&format!(
        "{PROJECT} eip checkpoint create before; mkdir closed; touch closed/f; chmod 0 closed a"
    ));
    // As root outside, it would read anything.
    let (code, _, said) = folder.run("export TMPDIR=$PWD; cd p; unshare --map-user=7 --map-group=7 eip checkpoint restore before");
    let left = folder.ok("cd p; chmod 700 closed; ls closed");
    assert!(
        said.contains("left alone: closed: it cannot be read")
            && said.contains("not restored: a: "),
        "{said}"
    );
    assert_eq!((code, &*left), (1, "f\n"));
}

#[test]
fn a_full_disk_loses_no_file() {
    let script = r#"
        mount -t tmpfs -o size=1m none p; mount -t tmpfs -o size=2m none "$XDG_STATE_HOME"; cd p
        head -c 700k /dev/urandom > a; sum=$(cksum a); eip checkpoint create before
        head -c 600k /dev/urandom > a; later=$(cksum a)
        if eip checkpoint restore before; then exit 1; fi
        [ "$(cksum a)" = "$later" ]; [ $(ls -A) = a ]
        head -c 900k /dev/urandom > a; later=$(cksum a)
        if eip checkpoint create || eip checkpoint restore before; then exit 1; fi
        [ "$(cksum a)" = "$later" ]
        rm a; eip checkpoint restore before; [ "$(cksum a)" = "$sum" ]"#;
    let folder = Folder::new();
    std::fs::write(folder.join("script"), script).unwrap();
    let (code, _, said) = folder.run("mkdir p 'my state'; unshare -Urm bash -e script");
    assert!(
        code == 0
            && said.contains("not restored: a: No space left")
            && said.contains("nearly full"),
        "{said}"
    );
}

#[test]
fn a_sync_names_a_conflict_and_fails() {
    let folder = Folder::new();
    // This daemon has a new id at each start.
    let sync = "eip --on 'stdio:envd stdio' sync";
    assert_eq!(folder.ok(&format!("({PROJECT}); {sync} p :q")), "synced: 2 created\n");
    let undone = folder.ok(&format!(
        "echo 2 > q/a; {sync} :q p | sed -n 's/to get back what it replaced: //p' | sh >/dev/null; cat p/a"
    ));
    assert_eq!(undone, "1\n");
    folder.fails(
        &format!("echo 3 > q/a; {sync} p :q"),
        1,
        "not synced: a: it has changed on both sides",
    );
    folder.fails("eip sync p q", 2, "one side must be in the environment");
    folder.fails("eip sync typo :q", 2, "No such file");
    folder.fails("mkdir p/in; eip sync p :p/in", 2, "one inside the other");
}

#[test]
fn a_tracked_file_is_synced_although_the_copy_would_ignore_it() {
    let folder = Folder::new();
    folder.ok(&format!("{PROJECT} git init -q; printf 'a\\n.env\\n' > .gitignore; git add -f a"));
    let sync = "eip sync --gitignore >/dev/null";
    let script = format!(
        "{sync} p :q; echo 2 > q/a; {sync} :q p; cat p/a; echo 3 > p/a; {sync} p :q; cat q/a; ls -A q"
    );
    assert_eq!(folder.ok(&script), "2\n3\n.gitignore\na\n");
}

#[test]
fn a_watch_keeps_syncing_either_way() {
    for (sides, source, copy) in [("p :q", "p", "q"), (":p q", "p", "q")] {
        let folder = Folder::new();
        folder.ok(PROJECT);
        let mut watch = folder.start(&format!("eip sync --watch {sides}"));
        line_from(watch.0.stdout.as_mut(), "2 created");
        folder.ok(&format!("echo new > new; mv new {source}"));
        line_from(watch.0.stdout.as_mut(), "1 created");
        assert_eq!(folder.ok(&format!("cat {copy}/new")), "new\n");
    }
}
