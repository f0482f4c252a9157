//! Damage, hostile input, hidden files, and a process that dies at any step.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use eip_checkpoints::{Direction, Overseer, SyncRules, Workspace};
use eip_files::Caller;
use eip_spec::types::*;

use crate::rig::*;

const DAMAGE: &str = "sed -i s/precious/preciouz/ $STORES/*/*.pack";

#[test]
fn a_damaged_object_is_refused_by_name_and_the_rest_comes_back() {
    let rig = Rig::new("echo precious > a; echo other > b");
    rig.create("before");
    rig.sh(&format!("echo now | tee a b; {DAMAGE}"));
    let report = rig.restore_with("before", |_| {});
    assert_eq!(
        report.failed,
        [SkippedEntry::new("a".into(), "its saved content is damaged".into())]
    );
    assert_eq!(rig.sh("cat a b"), "now\nother\n");
    assert_eq!(
        rig.export("before").unwrap_err().to_string(),
        "\"a\": its saved content is damaged"
    );
}

#[test]
fn an_undo_does_not_rest_on_a_copy_that_is_damaged_or_gone() {
    for mishap in [DAMAGE, "rm $STORES/*/2.pack"] {
        let rig = Rig::new("");
        rig.create("empty");
        rig.sh("echo precious > a; touch -d 2001-01-01 a");
        rig.create("full");
        rig.sh(mishap);
        rig.restore(rig.restore("empty").undo.unwrap());
        assert_eq!(rig.sh("cat a"), "precious\n");
    }
}

fn bytes_of(mut file: File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map(|_| bytes).unwrap()
}

#[test]
fn an_export_that_is_cut_or_changed_anywhere_is_refused_or_harmless() {
    let rig = Rig::new("mkdir d; echo content > d/f");
    rig.create("a");
    let (whole, other) = (bytes_of(rig.export("a").unwrap()), Rig::new(""));
    for at in 0..whole.len() {
        let import = |bytes: &[u8]| {
            other.workspace().import(
                spooled(|it| it.write_all(bytes)).unwrap(),
                Some(&format!("n{at}")),
                false,
            )
        };
        assert!(import(&whole[..at]).is_err());
        // Only its note, its time and the like are under no hash.
        if let Ok(saved) = import(&changed(whole.clone(), |bytes| bytes[at] ^= 1)) {
            other.restore(saved.checkpoint.id);
            assert!(other.tree() == rig.tree());
        }
    }
}

#[test]
fn an_order_with_a_name_that_leads_outside_is_refused_by_name() {
    let (host, guest, rules) = (Rig::new("echo x > zzzz"), Rig::new(""), SyncRules::default());
    let (workspace, sieve) = (host.workspace(), &rules.sieve);
    let described = spooled(|out| guest.workspace().describe(sieve, &[], out)).unwrap();
    let plan = workspace
        .plan(&workspace.survey(sieve).unwrap(), described, Direction::Push, &rules)
        .unwrap();
    let mut order = bytes_of(spooled(|out| workspace.pack_order(&plan, out)).unwrap());
    let at = order.windows(4).position(|it| it == b"zzzz").unwrap();
    order[at..at + 4].copy_from_slice(b"../x");
    let refusal = guest.workspace().obey(spooled(|it| it.write_all(&order)).unwrap()).unwrap_err();
    assert_eq!(refusal.to_string(), "\"../x\" is refused: it could lead outside the folder");
}

struct Hiding(PathBuf);

impl Caller for Hiding {
    fn proceed(&self) -> io::Result<()> {
        Ok(())
    }

    fn spare_file(&self) -> io::Result<File> {
        tempfile::tempfile()
    }
}

impl Overseer for Hiding {
    fn hidden(&self) -> Vec<PathBuf> {
        vec![self.0.clone()]
    }
}

#[test]
fn what_is_hidden_now_is_in_no_diff_or_export_of_an_earlier_checkpoint() {
    let rig = Rig::new("mkdir keys; echo hunter2 > keys/a");
    rig.create("open");
    rig.sh("echo hunter3 > keys/a");
    rig.create("later");
    let hiding = Hiding(rig.folder.join("keys"));
    let (workspace, mut seen) = (rig.overseen_by(&hiding), Vec::new());
    for to in [None, Some("later".into())] {
        let diff = changed(XCheckpointDiff::new(unused(), "open".into()), |it| {
            (it.to, it.patch) = (to, Some(PatchKind::Whole))
        });
        assert_eq!(paths(&workspace.diff(&diff, &mut seen).unwrap().passed_over), "keys");
    }
    workspace.export("open", &mut seen).unwrap();
    assert!(!String::from_utf8_lossy(&seen).contains("hunter"));
    workspace.restore(&XCheckpointRestore::new(unused(), "open".into())).unwrap();
    assert_eq!(rig.sh("cat keys/a"), "hunter3\n");
}

/// Kills this process after some steps.
struct Fuse(AtomicU32);

impl Caller for Fuse {
    fn proceed(&self) -> io::Result<()> {
        if self.0.fetch_sub(1, Relaxed) == 0 {
            rustix::process::kill_process(
                rustix::process::getpid(),
                rustix::process::Signal::KILL,
            )?;
        }
        Ok(())
    }

    fn spare_file(&self) -> io::Result<File> {
        tempfile::tempfile()
    }
}

impl Overseer for Fuse {}

#[test]
fn a_restore_that_is_killed_at_any_step_loses_nothing() {
    if let Ok(steps) = std::env::var("FUSE") {
        let (fuse, here) =
            (Fuse(steps.parse::<u32>().unwrap().into()), std::env::current_dir().unwrap());
        let workspace =
            Workspace::new(here.clone(), here.with_file_name("stores"), u64::MAX, &fuse);
        return drop(
            workspace.restore(&XCheckpointRestore::new(unused(), "before".into())).unwrap(),
        );
    }
    for steps in 0.. {
        let rig =
            Rig::new("mkdir -p d .git/{objects,refs}; echo 1 | tee d/a e f .git/{HEAD,refs/a}");
        let before = rig.tree();
        rig.create("before");
        rig.sh("rm -r .git d e; mkdir e; echo 2 | tee d e/a f new");
        let wrecked = rig.tree();
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.arg("killed_at_any_step").env("FUSE", steps.to_string()).current_dir(&rig.folder);
        let status = again.stdout(Stdio::null()).status().unwrap();

        rig.restore("before");
        assert!(rig.tree() == before, "after {steps} steps");
        rig.restore_with(2, |it| it.selection.git = true);
        assert!(rig.tree() == wrecked, "after {steps} steps");
        if status.signal().is_none() {
            assert!(status.success() && steps > 20);
            break;
        }
    }
}
