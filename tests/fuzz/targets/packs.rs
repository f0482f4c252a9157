//! A pack from a peer: an export, the order of a push, or a folder's description.
#![no_main]

use std::fs::File;
use std::io::{self, Write};

use eip_checkpoints::{Direction, Overseer, SyncRules, Workspace};

struct Anyone;

impl eip_files::Caller for Anyone {
    fn proceed(&self) -> io::Result<()> {
        Ok(())
    }

    fn spare_file(&self) -> io::Result<File> {
        tempfile::tempfile()
    }
}

impl Overseer for Anyone {}

libfuzzer_sys::fuzz_target!(|table: &[u8]| {
    let scratch = tempfile::tempdir().unwrap();
    let real = scratch.path().canonicalize().unwrap();
    let workspace = Workspace::new(real.join("work"), real.join("stores"), 1 << 20, &Anyone);
    let rules = SyncRules::default();
    // With a footer, more of the input reaches the table.
    let framed = [table, &(table.len() as u64).to_le_bytes(), b"eip pack\x01"].concat();
    for bytes in [table, &framed] {
        let pack =
            || tempfile::tempfile().and_then(|mut it| it.write_all(bytes).map(|()| it)).unwrap();
        _ = workspace.import(pack(), None, false);
        _ = workspace.obey(pack());
        _ = workspace.gather(bytes, &mut io::sink());
        _ = workspace
            .survey(&rules.sieve)
            .and_then(|it| workspace.plan(&it, pack(), Direction::Pull, &rules));
    }
    let is_ours = |name: std::ffi::OsString| name == "work" || name == "stores";
    assert!(real.read_dir().unwrap().all(|entry| is_ours(entry.unwrap().file_name())));
});
