//! Creating, comparing, restoring and moving checkpoints.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use eip_spec::types::PatchKind;

use crate::rig::*;

#[test]
fn what_git_would_lose_comes_back_after_the_whole_folder_is_removed() {
    let rig = Rig::new(&format!(
        r"{GIT} git init -q; echo .env > .gitignore; echo '* text=auto' > .gitattributes
        printf 'a\r\n' > crlf; echo secret > .env; chmod 600 .env; mkdir empty; ln -s /nowhere link
        git init -q vendor/lib; (cd vendor/lib; echo x > f; git add f; git commit -qm one)
        mkdir -p cache/mod; echo y > cache/mod/f; chmod -R a-w cache; head -c 5000000 /dev/urandom > large"
    ));
    let before = rig.tree();
    rig.sh("chmod 710 .");
    assert_eq!(rig.create("before").left_out, []);
    rig.sh("chmod -R u+w .; rm -rf $PWD");
    rig.restore("before");
    assert!(rig.tree() == before && rig.sh("stat -c %a .") == "710\n");
}

#[test]
fn a_restore_drops_no_commit_unless_asked_and_mends_a_wrecked_repository() {
    let rig = Rig::new(&format!("{GIT} git init -q; echo 1 > f; git add f; git commit -qm one"));
    rig.create("before");
    rig.sh(&format!("{GIT} echo 2 > f; git commit -qam two; git init -q cloned"));
    let report = rig.restore("before");
    assert_eq!(
        (&*changes(&report), &*paths(&report.passed_over)),
        ("~f", ".git cloned/.git cloned")
    );
    assert_eq!(rig.sh("cat f; git log --format=%s"), "1\ntwo\none\n");

    rig.restore_with("before", |restore| restore.selection.git = true);
    assert_eq!(rig.sh("ls; git log --format=%s"), "f\none\n");
    rig.sh("rm -r .git/objects");
    rig.restore("before");
    assert_eq!(rig.sh("git log --format=%s"), "one\n");
}

#[test]
fn a_restore_removes_nothing_that_was_left_out_whatever_the_ignore_files_say_today() {
    let rig = Rig::new(
        "printf 'built\n*.log\n' > .gitignore; mkdir built; echo 1 | tee built/a kept own.tmp; seq 99 > large; mkfifo pipe",
    );
    let saved = rig.create_with(|create| {
        create.sieve.exclude = vec!["*.tmp".into()];
        (create.sieve.respect_git_ignore, create.sieve.max_file_bytes) = (true, Some(100));
    });
    assert_eq!(paths(&saved.unwrap().left_out), "pipe built large own.tmp");
    rig.sh("printf 'kept\n*.log\n' > .gitignore; seq 99 > kept; echo 2 | tee built/a large own.tmp new.tmp new.log new");
    assert_eq!(changes(&rig.restore(1)), "~.gitignore ~kept -new");
    assert_eq!(rig.sh("cat kept built/a large own.tmp new.tmp new.log"), "1\n2\n2\n2\n2\n2\n");
    rig.restore(2);
    assert_eq!(rig.sh("tail -1 kept; cat new"), "99\n2\n");
}

#[test]
fn a_restore_takes_chosen_paths_and_a_dry_run_changes_nothing() {
    let rig = Rig::new("mkdir -p a/b; touch -d 2001-01-01 a/b/c a/b/d a/e f");
    rig.create("before");
    rig.sh("rm -r a f");
    let restore = |dry_run| {
        changes(&rig.restore_with("before", |it| {
            (it.selection.paths, it.dry_run) = (vec!["./a/b/c".into()], dry_run)
        }))
    };
    assert_eq!(
        (&*restore(true), rig.tree().len(), rig.workspace().list().unwrap().len()),
        ("+a +a/b +a/b/c", 0, 1)
    );
    assert_eq!((&*restore(false), rig.tree().len()), ("+a +a/b +a/b/c", 3));
    // Or `make` would keep what it built from the later version.
    assert_eq!(rig.sh("find a/b/c -newermt 2020-01-01"), "a/b/c\n");
    for (path, kind) in [("typo", ErrorKind::NotFound), ("../work", ErrorKind::InvalidInput)] {
        let mut restore = eip_spec::types::XCheckpointRestore::new(unused(), "before".into());
        restore.selection.paths.push(path.into());
        assert_eq!(rig.workspace().restore(&restore).unwrap_err().kind(), kind);
    }
}

#[test]
fn a_restore_follows_no_link() {
    let rig = Rig::new("mkdir d ../outside; echo in > d/f; echo in > g; echo out > ../outside/f");
    rig.create("before");
    rig.sh("rm -r d g; ln -s ../outside d; ln -s ../outside/f g");
    rig.restore_with("before", |it| it.selection.paths = vec!["d/f".into()]);
    rig.restore("before");
    assert_eq!(rig.sh("cat d/f g ../outside/f"), "in\nin\nout\n");
}

#[test]
fn with_until_only_one_step_is_taken_back() {
    let rig = Rig::new("echo 1 | tee a b c");
    rig.create("before");
    rig.sh("echo 2 | tee a b made");
    rig.create("after");
    rig.sh("echo 3 | tee b c own");
    let report = rig.restore_with("before", |it| it.until = Some("after".into()));
    assert_eq!((&*changes(&report), &*paths(&report.failed)), ("~a -made", "b"));
    assert_eq!(rig.sh("cat a b c own"), "1\n3\n3\n3\n");
}

#[test]
fn an_edit_that_keeps_the_size_and_the_time_is_seen() {
    let rig = Rig::new("echo 0 > f; touch -d 2001-01-01 f; ln f same");
    for round in 1..=9 {
        let id = rig.create_with(|_| {}).unwrap().checkpoint.id.to_string();
        let file = File::create(rig.folder.join("f")).unwrap();
        std::io::Write::write_all(&mut &file, format!("{round}\n").as_bytes()).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(changes(&rig.diff(&id, None).0), "~f ~same");
    }
    assert_eq!(changes(&rig.restore(1)), "~f ~same");
}

#[test]
fn a_small_edit_stores_little_and_no_change_makes_no_checkpoint() {
    let rig = Rig::new("mkdir d; for n in $(seq 3000); do echo $n > d/$n; done");
    // The second learns the stamps of the files that were too new for the first.
    let ids = [(); 2].map(|()| rig.create_with(|_| {}).unwrap().checkpoint.id);
    rig.sh("echo more >> d/77");
    let saved = rig.create_with(|_| {}).unwrap();
    assert_eq!((ids, saved.checkpoint.id), ([1, 1], 2));
    assert!(saved.stored_bytes < 64 << 10, "{}", saved.stored_bytes);
}

#[test]
fn old_checkpoints_without_a_name_make_room_and_named_ones_never_do() {
    let mut rig = Rig::new("head -c 100000 /dev/urandom > f");
    rig.budget = 560_000;
    let first = rig.tree();
    rig.create("first");
    let fresh = |name: Option<u32>| {
        rig.sh("head -c 100000 /dev/urandom > f");
        rig.create_with(|it| it.name = name.map(|number| format!("n{number}")))
    };
    let evicted: u64 = (0..20).map(|_| fresh(None).unwrap().evicted).sum();
    assert!(evicted >= 16 && rig.stored_bytes() <= rig.budget);
    rig.restore(20);
    rig.restore("first");
    assert!(rig.tree() == first);

    let refusal = (0..6).find_map(|number| fresh(Some(number)).err()).unwrap();
    assert_eq!(refusal.kind(), ErrorKind::QuotaExceeded);
    assert!(
        rig.stored_bytes() <= rig.budget && rig.export("first").is_ok() && rig.export("n3").is_ok()
    );
    rig.sh("mkdir built; truncate -s 1G built/image");
    let refusal = rig.create_with(|it| it.name = Some("vast".into())).unwrap_err();
    assert!(refusal.to_string().contains("\"built\" with 1.0 GiB"));
}

#[test]
fn one_vast_file_stops_neither_a_restore_nor_a_checkpoint_without_a_name() {
    let rig = Rig::new("echo 1 > a");
    rig.create("before");
    rig.sh("rm a; truncate -s 1T junk");
    assert_eq!(paths(&rig.create_with(|_| {}).unwrap().left_out), "junk");
    let report = rig.restore("before");
    assert_eq!((&*changes(&report), &*paths(&report.passed_over)), ("+a", "junk"));
}

#[test]
fn a_sieve_takes_nothing_out_of_a_repository_unless_it_says_so() {
    let rig = Rig::new("mkdir -p build .git/refs/build .git/lfs; seq 99 > .git/pack");
    let saved = rig.create_with(|it| {
        (it.sieve.exclude, it.sieve.max_file_bytes) =
            (vec!["build".into(), ".git/lfs".into()], Some(9));
    });
    assert_eq!(paths(&saved.unwrap().left_out), ".git/lfs build");
}

#[test]
fn a_name_is_not_taken_twice_and_a_delete_leaves_no_trace() {
    let rig = Rig::new("echo hunter2 > .env; echo kept > f");
    rig.create("a");
    assert_eq!(
        rig.create_with(|it| it.name = Some("a".into())).unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );
    assert_eq!(
        rig.create_with(|it| it.name = Some("7".into())).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    rig.sh("rm .env");
    rig.create("b");
    assert!(rig.workspace().delete(&["a".into(), "typo".into()]).is_err());
    rig.sh("grep -rq hunter2 $STORES");
    rig.workspace().delete(&["a".into()]).unwrap();
    rig.sh("! grep -rq hunter2 $STORES; rm f");
    assert_eq!(changes(&rig.restore("b")), "+f");
}

#[test]
fn a_patch_is_as_git_writes_it_and_names_what_it_cannot_hold() {
    let rig = Rig::new("seq 9 > 'a b'; echo x > private");
    rig.create("before");
    rig.sh("seq 8 > 'a b'; printf nine >> 'a b'; chmod 600 private; mkdir empty");
    let (report, patch) = rig.diff("before", Some(PatchKind::Whole));
    let expected = "diff --git a/a b b/a b\n--- a/a b\t\n+++ b/a b\t\n@@ -6,4 +6,4 @@\n 6\n 7\n 8\n-9\n+nine\n\\ No newline at end of file\n";
    let patch = String::from_utf8(patch).unwrap();
    assert_eq!(
        patch.split_inclusive('\n').filter(|it| !it.starts_with("index ")).collect::<String>(),
        expected
    );
    assert_eq!(paths(&report.passed_over), "empty private");
    assert_eq!(
        (report.changes[0].added_lines, report.changes[0].removed_lines),
        (Some(1), Some(1))
    );
}

#[test]
fn a_fork_has_the_same_times_and_needs_an_empty_folder() {
    let rig = Rig::new(
        "mkdir d; echo 1 > d/f; head -c 5000000 /dev/urandom > large; touch -d 2001-01-01 d/f d",
    );
    rig.create("start");
    let (empty, used) = (Rig::new(""), Rig::new("touch own"));
    empty.workspace().import(rig.export("start").unwrap(), None, true).unwrap();
    let times = |rig: &Rig| ["d", "d/f"].map(|it| rig.folder.join(it).metadata().unwrap().mtime());
    assert!(empty.tree() == rig.tree() && times(&empty) == times(&rig));
    assert_eq!(changes(&empty.diff("start", None).0), "");
    empty.sh("rm -r $PWD");
    assert_eq!(
        empty.workspace().import(rig.export("start").unwrap(), None, true).unwrap().checkpoint.name,
        None
    );
    let refusal = used.workspace().import(rig.export("start").unwrap(), None, true).unwrap_err();
    assert_eq!(
        (refusal.kind(), used.workspace().list().unwrap()),
        (ErrorKind::DirectoryNotEmpty, vec![])
    );
}

#[test]
fn a_store_and_an_export_of_format_1_open() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    let expected = "1\n600\nd/f\n";
    let show = "cat d/f; stat -c %a d/f; readlink link";
    let rig = Rig::new("");
    rig.workspace().import(File::open(samples.join("export")).unwrap(), None, true).unwrap();
    assert_eq!(rig.sh(show), expected);

    rig.sh(&format!("rm -r ./* $STORES/*/*; cp {samples:?}/store/* $STORES/*/"));
    rig.restore("first");
    assert_eq!(rig.sh(show), expected);
    // It remembers that a sync put `d/f` in the other folder.
    let other = Rig::new("mkdir d; echo 1 > d/f; chmod 600 d/f");
    other.create("any");
    other
        .sh(&format!("rm $STORES/*/*; cp {samples:?}/partner.json $(echo $STORES/*)/catalog.json"));
    rig.sh("rm d/f");
    assert_eq!(changes(&rig.sync(eip_checkpoints::Direction::Push, &other, |_| {})), "-d/f +link");

    rig.sh(
        "sed -i 's/\"checkpoints_version\":1/\"checkpoints_version\":2/' $STORES/*/catalog.json",
    );
    assert!(
        rig.workspace()
            .list()
            .unwrap_err()
            .to_string()
            .contains("format 2, which needs a later eip")
    );
}
