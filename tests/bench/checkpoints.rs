//! Checkpoints and sync, on copies of the tree, beside the floor, hidden Git, restic and rsync.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::fixture::{Fixture, output};
use crate::subject::{Subject, prepare};
use crate::{Job, repeated, timed};

macro_rules! jobs {
    ($($copies:literal $size:literal,)*) => {
        pub(crate) const JOBS: &[Job] = &[$(
            Job::new(concat!("checkpoint", $size, ": the first"), first::<$copies>)
                .floor(hash::<$copies>)
                .at_most(2.5, "reading and hashing")
                .ours(),
            Job::new(concat!("checkpoint", $size, ": the first, beside Git"), first::<$copies>)
                .floor(|it| rival::<$copies>(it, GIT, 0))
                .at_most(0.33, "Git")
                .ours(),
            Job::new(concat!("checkpoint", $size, ": the first, beside restic"), first::<$copies>)
                .floor(|it| rival::<$copies>(it, RESTIC, 0))
                .ours(),
            Job::new(
                concat!("checkpoint", $size, ": nothing changed"),
                |it, daemon| again::<$copies>(it, daemon, 0).0,
            )
                .floor(stat::<$copies>)
                .at_most(1.3, "walk and stat")
                .ours(),
            Job::new(
                concat!("checkpoint", $size, ": one edit"),
                |it, daemon| again::<$copies>(it, daemon, 1).0,
            )
                .floor(stat::<$copies>)
                .at_most(1.3, "walk and stat")
                .ours(),
            Job::new(
                concat!("checkpoint", $size, ": one edit, beside Git"),
                |it, daemon| again::<$copies>(it, daemon, 1).0,
            )
                .floor(|it| rival::<$copies>(it, GIT, 3))
                .ours(),
            Job::new(
                concat!("checkpoint", $size, ": one edit, beside restic"),
                |it, daemon| again::<$copies>(it, daemon, 1).0,
            )
                .floor(|it| rival::<$copies>(it, RESTIC, 1))
                .ours(),
            Job::new(
                concat!("checkpoint", $size, ": stored for one edit"),
                |it, daemon| again::<$copies>(it, daemon, 1).1,
            )
                .unit("KiB")
                .ours(),
            Job::new(concat!("checkpoint", $size, ": restore ten files"), restore::<$copies>)
                .floor(stat::<$copies>)
                .at_most(2.0, "walk and stat")
                .ours(),
            Job::new(
                concat!("`eip sync`", $size, ": nothing changed"),
                |it, daemon| sync::<$copies>(it, Some(daemon), 0),
            )
                .floor(|it| sync::<$copies>(it, None, 0))
                .at_most(1.0, "rsync")
                .ours(),
            Job::new(
                concat!("`eip sync`", $size, ": one edit"),
                |it, daemon| sync::<$copies>(it, Some(daemon), 1),
            )
                .floor(|it| sync::<$copies>(it, None, 1))
                .at_most(1.0, "rsync")
                .ours(),
        )*];
    };
}

jobs! {
    1 "",
    10 " of ten trees",
}

/// What makes a store in `$0`, and what saves the current folder there.
type Rival = [&'static str; 2];

const GIT: Rival =
    ["git init -q --bare $0", "export GIT_DIR=$0 GIT_WORK_TREE=.; git add -Af; git write-tree"];
const RESTIC: Rival = ["restic -q -r $0 init", "restic -q -r $0 --cache-dir $0/cache backup ."];

fn each_entry(folder: &Path, visit: &mut impl FnMut(&fs::DirEntry)) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        visit(&entry);
        if entry.file_type().unwrap().is_dir() {
            each_entry(&entry.path(), visit);
        }
    }
}

fn append(file: &Path, text: &str) {
    File::options()
        .append(true)
        .create(true)
        .open(file)
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
}

/// No file of one copy is in another, so that no store can share them.
fn tree<const COPIES: usize>(fixture: &Fixture) -> PathBuf {
    fixture.made(&format!("trees-{COPIES}"), |path| {
        fs::create_dir(path).unwrap();
        for number in 0..COPIES {
            let copy = path.join(number.to_string());
            output(Command::new("cp").arg("-a").arg(&fixture.tree).arg(&copy));
            each_entry(&copy, &mut |entry| {
                if entry.file_type().unwrap().is_file() {
                    append(&entry.path(), &number.to_string());
                }
            });
        }
        edit(path, 10);
        // Git and we read a file again while it is too new for its time to be trusted.
        std::thread::sleep(Duration::from_secs(2));
    })
}

fn edit(tree: &Path, files: usize) {
    (0..files)
        .for_each(|number| append(&tree.join(format!("0/edited-{number}")), "one more line\n"));
}

fn stat<const COPIES: usize>(fixture: &Fixture) -> f64 {
    let tree = tree::<COPIES>(fixture);
    repeated(5, || each_entry(&tree, &mut |entry| _ = entry.metadata().unwrap()))
}

fn hash<const COPIES: usize>(fixture: &Fixture) -> f64 {
    let tree = tree::<COPIES>(fixture);
    let mut read = |entry: &fs::DirEntry| {
        if entry.file_type().unwrap().is_file() {
            let mut file =
                io::BufReader::with_capacity(256 << 10, File::open(entry.path()).unwrap());
            io::copy(&mut file, &mut Sha256::new()).unwrap();
        }
    };
    timed(|| each_entry(&tree, &mut read))
}

fn keeping(daemon: &Path, stores: &Path) -> Subject {
    Subject::over_stdio(prepare(daemon, &[("CHECKPOINT_DIRECTORY", stores.to_str().unwrap())])())
}

fn create(subject: &mut Subject, tree: &Path) -> Value {
    let saved = subject.call("x.checkpoint.create", json!({ "path": { "path": tree } }));
    assert!(
        saved["checkpoint"]["entries"].as_u64() > Some(10) && saved["checkpoint"]["left_out"] == 0,
        "{saved}"
    );
    saved
}

fn first<const COPIES: usize>(fixture: &Fixture, daemon: &Path) -> f64 {
    let (tree, stores) = (tree::<COPIES>(fixture), tempfile::tempdir().unwrap());
    let mut subject = keeping(daemon, stores.path());
    timed(|| create(&mut subject, &tree))
}

/// Gives the time, and the KiB that are stored.
fn again<const COPIES: usize>(fixture: &Fixture, daemon: &Path, edits: usize) -> (f64, f64) {
    let (tree, mut subject) = (tree::<COPIES>(fixture), keeping(daemon, &fixture.join("stores")));
    let (mut last, mut stored) = (create(&mut subject, &tree), 0.0);
    let time = repeated(9, || {
        edit(&tree, edits);
        let saved = create(&mut subject, &tree);
        assert_eq!(saved["checkpoint"]["id"] == last["checkpoint"]["id"], edits == 0);
        stored = saved["stored_bytes"].as_f64().unwrap() / 1024.0;
        last = saved;
    });
    (time, stored)
}

fn restore<const COPIES: usize>(fixture: &Fixture, daemon: &Path) -> f64 {
    let (tree, mut subject) = (tree::<COPIES>(fixture), keeping(daemon, &fixture.join("stores")));
    let id = create(&mut subject, &tree)["checkpoint"]["id"].to_string();
    let sample = || fs::read(tree.join("0/edited-9")).unwrap();
    let before = sample();
    repeated(9, || {
        edit(&tree, 10);
        subject.call("x.checkpoint.restore", json!({ "path": { "path": tree }, "checkpoint": id }));
        assert_eq!(sample(), before);
    })
}

/// With no `repeats` it times the first save, and else one after an edit. The first store is kept for that.
fn rival<const COPIES: usize>(fixture: &Fixture, [init, save]: Rival, repeats: usize) -> f64 {
    let tree = tree::<COPIES>(fixture);
    let store = fixture.join(&format!("{}-{COPIES}", &init[..3]));
    let run = |script: &str| {
        output(
            Command::new("sh")
                .args(["-ec", script])
                .arg(&store)
                .current_dir(&tree)
                .env("RESTIC_PASSWORD", "bench"),
        )
    };
    let mut time = f64::NAN;
    if repeats == 0 || !store.exists() {
        run(&format!("rm -rf $0; {init}"));
        time = timed(|| run(save));
        run("sync");
    }
    if repeats > 0 {
        time = repeated(repeats, || (edit(&tree, 1), run(save)));
    }
    time
}

/// From start to exit, on this machine. Without a daemon it is `rsync -a`.
fn sync<const COPIES: usize>(fixture: &Fixture, daemon: Option<&Path>, edits: usize) -> f64 {
    let (tree, copy) =
        (tree::<COPIES>(fixture), fixture.join(&format!("synced-{COPIES}-{}", daemon.is_some())));
    let mut command = Command::new(daemon.map_or("rsync".into(), |it| it.with_file_name("eip")));
    match daemon {
        Some(_) => command.arg("sync").arg(&tree).arg(format!(":{}", copy.display())),
        None => command.arg("-a").arg(tree.join("")).arg(&copy),
    };
    output(command.env("XDG_STATE_HOME", fixture.join("state")));
    output(&mut Command::new("sync"));
    let time = repeated(5, || (edit(&tree, edits), output(&mut command)));
    assert_eq!(
        fs::read(tree.join("0/edited-0")).unwrap(),
        fs::read(copy.join("0/edited-0")).unwrap()
    );
    time
}
