//! Syncing two folders.

use eip_checkpoints::Direction::{Pull, Push};
use eip_spec::types::ChangeReport;

use crate::rig::*;

/// What was changed, passed over and refused.
fn told(report: ChangeReport) -> [String; 3] {
    [changes(&report), paths(&report.passed_over), paths(&report.failed)]
}

fn pushed(script: &str) -> (Rig, Rig) {
    let (host, guest) = (Rig::new(script), Rig::new(""));
    host.sync(Push, &guest, |_| {});
    assert!(host.tree() == guest.tree());
    (host, guest)
}

#[test]
fn a_change_on_both_sides_is_left_alone_whichever_way_and_however_often() {
    let (host, guest) = pushed("echo 0 | tee both here there");
    host.sh("echo h | tee both here");
    guest.sh("echo g | tee both there");
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["~here", "there", "both"]);
    assert_eq!(told(host.sync(Pull, &guest, |_| {})), ["~there", "", "both"]);
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["", "", "both"]);
    assert_eq!([&host, &guest].map(|it| it.sh("cat both here there")), ["h\nh\ng\n", "g\nh\ng\n"]);

    let forced = host.sync(Push, &guest, |rules| rules.forces = true);
    assert_eq!(guest.sh("cat both; echo later > new"), "h\n");
    assert_eq!(changes(&guest.restore(forced.undo.unwrap())), "~both");
    assert_eq!(guest.sh("cat both new"), "g\nlater\n");
}

#[test]
fn a_first_sync_overwrites_nothing() {
    let (host, guest) = (
        Rig::new("echo h > differs; echo = > same"),
        Rig::new("echo g | tee differs own; echo = > same; chmod 666 same"),
    );
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["~same", "", "differs"]);
    host.sh("rm same");
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["", "same", "differs"]);
    assert_eq!(guest.sh("cat differs own same"), "g\ng\n=\n");
}

#[test]
fn only_what_a_sync_put_there_is_deleted() {
    let (host, guest) = pushed("mkdir d; touch d/pushed gone mine");
    host.sh("rm -r d gone");
    guest.sh("touch d/built made; rm mine");
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["-d/pushed -gone", "mine d", ""]);
    assert_eq!(
        told(host.sync(Pull, &guest, |_| {})),
        ["+d +d/built +made", "mine", ""].map(|it| it.replace("mine", "d mine"))
    );
    guest.sh("rm made");
    assert_eq!(told(host.sync(Pull, &guest, |_| {})), ["-made", "mine", ""]);
    assert_eq!(told(host.sync(Pull, &guest, |rules| rules.deletes = true)), ["-mine", "", ""]);
}

#[test]
fn a_destination_that_was_made_anew_is_filled_again() {
    let (host, guest) = pushed("touch -d 2001-01-01 a");
    guest.sh("rm -r $PWD");
    assert_eq!(changes(&host.sync(Push, &guest, |_| {})), "+a");
    assert_eq!(guest.sh("find a ! -newermt 2020-01-01; rm -r $PWD"), "a\n");
    let missing = sync(&host.workspace(), Pull, &guest.workspace(), &Default::default());
    assert!(missing.unwrap_err().to_string().contains("has no folder"));
}

#[test]
fn what_is_excluded_for_a_while_is_neither_deleted_nor_forgotten() {
    let (host, guest) = pushed("mkdir d; echo 1 > d/f");
    host.sh("echo 2 > d/f");
    assert_eq!(
        told(host.sync(Push, &guest, |rules| rules.sieve.exclude = vec!["d".into()])),
        ["", "", ""]
    );
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["~d/f", "", ""]);
}

#[test]
fn a_repository_goes_whole_or_not_at_all_and_comes_back_only_when_asked() {
    let (host, guest) =
        pushed(&format!("{GIT} git init -q; echo 1 > f; git add f; git commit -qm one"));
    let commit = |rig: &Rig, name| rig.sh(&format!("{GIT} git commit -q --allow-empty -m {name}"));
    guest.sh("git status");
    commit(&host, "two");
    assert_eq!(host.sync(Push, &guest, |_| {}).failed, []);
    commit(&guest, "three");
    guest.sh("echo evil > .git/hooks/pre-commit; mkdir -p sub/.GIT; echo evil > sub/.GIT/config");
    assert_eq!(told(host.sync(Pull, &guest, |_| {})), ["+sub", ".git sub/.GIT", ""]);
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["", ".git", ""]);
    host.sync(Pull, &guest, |rules| rules.pulls_git = true);
    assert_eq!(host.sh("git log --format=%s"), "three\ntwo\none\n");
    commit(&host, "here");
    commit(&guest, "there");
    assert_eq!(told(host.sync(Push, &guest, |_| {})), ["", "", ".git"]);
}

#[test]
fn a_pull_writes_through_no_link() {
    let (host, guest) =
        (Rig::new("mkdir ../outside; ln -s ../outside d"), Rig::new("mkdir d; touch d/f"));
    assert_eq!(told(host.sync(Pull, &guest, |_| {})), ["", "", "d d/f"]);
    host.sync(Pull, &guest, |rules| rules.forces = true);
    assert_eq!(host.sh("ls ../outside d/f"), "d/f\n\n../outside:\n");
}

#[test]
fn a_file_that_changes_after_the_plan_is_left_alone() {
    let (host, guest) = pushed("echo 0 | tee a b");
    host.sh("echo 1 | tee a c; rm b");
    let (rules, workspace) = (eip_checkpoints::SyncRules::default(), host.workspace());
    let described = spooled(|out| guest.workspace().describe(&rules.sieve, &[], out)).unwrap();
    let plan =
        workspace.plan(&workspace.survey(&rules.sieve).unwrap(), described, Push, &rules).unwrap();
    guest.sh("echo g | tee a b c");
    let done =
        guest.workspace().obey(spooled(|out| workspace.pack_order(&plan, out)).unwrap()).unwrap();
    assert_eq!(told(workspace.settle(plan, done).unwrap()), ["", "", "a b c"]);
    assert_eq!(guest.sh("cat a b c"), "g\ng\ng\n");
}
