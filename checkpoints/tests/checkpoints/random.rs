//! Random trees, and random edits of them.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use eip_checkpoints::Direction::{Pull, Push};
use eip_spec::types::PatchKind;
use proptest::prelude::*;

use crate::rig::*;

/// They sort around the slash, or need quoting.
const NAMES: [&[u8]; 7] = [b"a", b"a-b", b"a0", b"b c", b"\xff\"\n", "é".as_bytes(), b".d"];
const LINES: [&[u8]; 7] = [b"x\n", b"y\n", b"z\r\n", b"\n", b"end", b"\0\xfe", b"-- a\n"];

#[derive(Clone, Debug)]
enum Edit {
    Write(Vec<u8>),
    Folder,
    Link(&'static str),
    Mode(u32),
    Remove,
}

type Edits = Vec<(PathBuf, Edit)>;

fn edits(most: usize) -> impl Strategy<Value = Edits> {
    let name = prop::sample::select(&NAMES[..]).prop_map(OsStr::from_bytes);
    let text = prop::collection::vec(prop::sample::select(&LINES[..]), 0..12);
    let edit = prop_oneof![
        5 => text.prop_map(|lines| Edit::Write(lines.concat())),
        1 => Just(Edit::Folder),
        1 => prop::sample::select(&["a", "..", "/nowhere"][..]).prop_map(Edit::Link),
        2 => prop::sample::select(&[0o700, 0o755, 0o750, 0o777][..]).prop_map(Edit::Mode),
        2 => Just(Edit::Remove),
    ];
    prop::collection::vec(
        (prop::collection::vec(name, 1..4).prop_map(PathBuf::from_iter), edit),
        0..most,
    )
}

fn remove(path: &Path) {
    _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

fn make(rig: &Rig, edits: &Edits) {
    for (relative, edit) in edits {
        let mut path = rig.folder.clone();
        for name in relative {
            if !path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                remove(&path);
                fs::create_dir(&path).unwrap();
            }
            path.push(name);
        }
        let is_file = path.symlink_metadata().is_ok_and(|it| it.is_file());
        if !matches!((edit, is_file), (Edit::Mode(_), _) | (Edit::Write(_), true)) {
            remove(&path);
        }
        match edit {
            Edit::Write(bytes) => fs::write(path, bytes).unwrap(),
            Edit::Folder => fs::create_dir(path).unwrap(),
            Edit::Link(target) => symlink(target, path).unwrap(),
            Edit::Mode(mode) if !path.is_symlink() => {
                _ = fs::set_permissions(path, Permissions::from_mode(*mode))
            }
            Edit::Mode(_) | Edit::Remove => {}
        }
    }
}

/// All that Git keeps of a tree.
fn as_git_sees(tree: Tree) -> Tree {
    let files = tree.into_iter().filter(|(_, (mode, _))| mode & 0o170_000 != 0o040_000);
    files.map(|(path, (mode, bytes))| (path, (mode & 0o170_100, bytes))).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_restore_and_then_its_undo_give_back_every_byte_and_mode(first in edits(30), then in edits(15)) {
        let rig = Rig::new("");
        make(&rig, &first);
        let before = rig.tree();
        rig.create("before");
        make(&rig, &then);
        let after = rig.tree();
        let undo = rig.restore("before").undo;
        prop_assert_eq!(rig.tree(), before);
        undo.map(|undo| rig.restore(undo));
        prop_assert_eq!(rig.tree(), after);
    }

    #[test]
    fn git_applies_a_patch(first in edits(30), then in edits(15)) {
        let rig = Rig::new("");
        make(&rig, &first);
        rig.create("before");
        make(&rig, &then);
        let after = as_git_sees(rig.tree());
        fs::write(rig.folder.with_file_name("patch"), rig.diff("before", Some(PatchKind::Whole)).1).unwrap();
        rig.restore("before");
        // Git cannot put a file where empty folders are.
        rig.sh("find . -mindepth 1 -type d -empty -delete; git apply --allow-empty ../patch");
        prop_assert_eq!(as_git_sees(rig.tree()), after);
    }

    #[test]
    fn syncs_lose_no_edit_of_either_side(first in edits(30), here in edits(8), there in edits(8)) {
        let (host, guest) = (Rig::new("touch keep"), Rig::new(""));
        make(&host, &first);
        host.sync(Push, &guest, |_| {});
        let agreed = host.tree();
        prop_assert_eq!(&guest.tree(), &agreed);
        make(&host, &here);
        make(&guest, &there);
        let edited = [&host, &guest].map(Rig::tree);
        let reports = [Push, Pull, Push].map(|way| host.sync(way, &guest, |rules| rules.deletes = true));
        for (rig, edited) in [&host, &guest].into_iter().zip(edited) {
            let now = rig.tree();
            let bytes = |tree: &Tree, path: &PathBuf| tree.get(path).map(|(mode, bytes)| (mode >> 12, bytes.clone()));
            for path in edited.keys().filter(|path| bytes(&edited, path) != bytes(&agreed, path)) {
                prop_assert_eq!(bytes(&now, path), bytes(&edited, path));
            }
        }
        if reports.iter().all(|it| it.failed.is_empty()) && reports[2].passed_over.is_empty() {
            prop_assert_eq!(host.tree(), guest.tree());
        }
    }
}
