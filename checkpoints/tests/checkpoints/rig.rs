//! A scratch folder with a store, and short ways to call it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use eip_checkpoints::{Direction, Overseer, SyncRules, Workspace};
use eip_files::Caller;
use eip_spec::types::*;

pub(crate) struct Anyone;

impl Caller for Anyone {
    fn proceed(&self) -> io::Result<()> {
        Ok(())
    }

    fn spare_file(&self) -> io::Result<File> {
        tempfile::tempfile()
    }
}

impl Overseer for Anyone {}

pub(crate) struct Rig {
    pub(crate) folder: PathBuf,
    pub(crate) stores: PathBuf,
    pub(crate) budget: u64,
    scratch: tempfile::TempDir,
}

/// Each path's mode, and its bytes or its target.
pub(crate) type Tree = BTreeMap<PathBuf, (u32, Vec<u8>)>;

impl Rig {
    /// The script fills the folder.
    pub(crate) fn new(script: &str) -> Self {
        // Thousands of syncs are quick there.
        let scratch = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let [folder, stores] =
            ["work", "stores"].map(|it| scratch.path().canonicalize().unwrap().join(it));
        fs::create_dir(&folder).unwrap();
        let rig = Self { folder, stores, budget: Workspace::BUDGET, scratch };
        rig.sh(script);
        rig
    }

    pub(crate) fn workspace(&self) -> Workspace<'static> {
        self.overseen_by(&Anyone)
    }

    pub(crate) fn overseen_by<'a>(&self, overseer: &'a dyn Overseer) -> Workspace<'a> {
        Workspace::new(self.folder.clone(), self.stores.clone(), self.budget, overseer)
    }

    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("bash");
        shell.args(["-ec", script]).current_dir(&self.folder).env("HOME", self.scratch.path());
        let ran = shell.env("STORES", &self.stores).output().unwrap();
        assert!(ran.status.success(), "{script}: {}", String::from_utf8_lossy(&ran.stderr));
        String::from_utf8(ran.stdout).unwrap()
    }

    pub(crate) fn create_with(
        &self,
        change: impl FnOnce(&mut XCheckpointCreate),
    ) -> io::Result<XCheckpointSaved> {
        self.workspace().create(&changed(XCheckpointCreate::new(unused()), change))
    }

    #[track_caller]
    pub(crate) fn create(&self, name: &str) -> XCheckpointSaved {
        self.create_with(|create| create.name = Some(name.into())).unwrap()
    }

    #[track_caller]
    pub(crate) fn restore_with(
        &self,
        name: impl ToString,
        change: impl FnOnce(&mut XCheckpointRestore),
    ) -> ChangeReport {
        self.workspace()
            .restore(&changed(XCheckpointRestore::new(unused(), name.to_string()), change))
            .unwrap()
    }

    /// It must do all.
    #[track_caller]
    pub(crate) fn restore(&self, name: impl ToString) -> ChangeReport {
        let report = self.restore_with(name, |_| {});
        assert_eq!(report.failed, []);
        report
    }

    #[track_caller]
    pub(crate) fn diff(&self, from: &str, kind: Option<PatchKind>) -> (ChangeReport, Vec<u8>) {
        let diff = changed(XCheckpointDiff::new(unused(), from.into()), |diff| diff.patch = kind);
        let mut patch = Vec::new();
        (self.workspace().diff(&diff, &mut patch).unwrap(), patch)
    }

    pub(crate) fn export(&self, name: &str) -> io::Result<File> {
        spooled(|out| self.workspace().export(name, out))
    }

    pub(crate) fn tree(&self) -> Tree {
        let mut tree = Tree::new();
        read_into(&mut tree, &self.folder, "".as_ref());
        tree
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        self.sh("cat $STORES/*/*.pack /dev/null 2>/dev/null | wc -c").trim().parse().unwrap()
    }

    /// As the host.
    #[track_caller]
    pub(crate) fn sync(
        &self,
        direction: Direction,
        other: &Self,
        change: impl FnOnce(&mut SyncRules),
    ) -> ChangeReport {
        sync(
            &self.workspace(),
            direction,
            &other.workspace(),
            &changed(SyncRules::default(), change),
        )
        .unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        _ = Command::new("chmod").args(["-R", "u+rwx"]).arg(self.scratch.path()).status();
    }
}

pub(crate) fn sync(
    host: &Workspace,
    direction: Direction,
    other: &Workspace,
    rules: &SyncRules,
) -> io::Result<ChangeReport> {
    let described = spooled(|out| other.describe(&rules.sieve, &host.known()?, out))?;
    let plan = host.plan(&host.survey(&rules.sieve)?, described, direction, rules)?;
    let done = match direction {
        Direction::Push => other.obey(spooled(|out| host.pack_order(&plan, out))?)?,
        Direction::Pull => {
            let gathered = plan.wanted().map(|wanted| spooled(|out| other.gather(&wanted, out)));
            host.carry_out(&plan, gathered.transpose()?)?
        }
    };
    host.settle(plan, done)
}

pub(crate) fn spooled(write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    write(&mut file).and_then(|()| file.rewind()).map(|()| file)
}

fn read_into(tree: &mut Tree, root: &Path, relative: &Path) {
    for entry in fs::read_dir(root.join(relative)).unwrap().map(Result::unwrap) {
        let (path, metadata) = (relative.join(entry.file_name()), entry.metadata().unwrap());
        let bytes = match metadata.file_type() {
            kind if kind.is_file() => fs::read(entry.path()).unwrap(),
            kind if kind.is_symlink() => {
                fs::read_link(entry.path()).unwrap().into_os_string().into_vec()
            }
            _ => Vec::new(),
        };
        if metadata.is_dir() {
            read_into(tree, root, &path);
        }
        tree.insert(path, (metadata.mode(), bytes));
    }
}

pub(crate) fn changed<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

/// A workspace knows its folder already.
pub(crate) fn unused() -> FilePath {
    "/".parse().unwrap()
}

pub(crate) fn paths(entries: &[SkippedEntry]) -> String {
    Vec::from_iter(entries.iter().map(|it| &*it.relative_path)).join(" ")
}

/// As in `+new ~changed -gone`.
pub(crate) fn changes(report: &ChangeReport) -> String {
    let spell = |it: &PathChange| match it.kind {
        ChangeKind::Created => format!("+{}", it.relative_path),
        ChangeKind::Removed => format!("-{}", it.relative_path),
        _ => format!("~{}", it.relative_path),
    };
    Vec::from_iter(report.changes.iter().map(spell)).join(" ")
}

pub(crate) const GIT: &str =
    "git() { command git -c user.name=a -c user.email=a@example.com \"$@\"; };";
