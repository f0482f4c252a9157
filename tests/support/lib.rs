//! What the tests of every crate share: the built programs, the check of generated files, a long link and an sshd.

#![warn(missing_docs)]

mod line;
mod sshd;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;
use std::{env, fs};

pub use self::line::Line;
pub use self::sshd::Sshd;

/// The crates that each program is built from.
const SOURCES: [(&str, &[&str]); 2] =
    [("envd", &[]), ("eip", &["cli", "envd-client", "providers"])];
const IN_BOTH: [&str; 10] = [
    "checkpoints",
    "egress",
    "eip-spec",
    "envd",
    "files",
    "log",
    "serving",
    "settings",
    "tls",
    "walk",
];
/// Sources that only tests are built from.
const OF_TESTS: [&str; 2] = ["schema.rs", "reference.rs"];

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("this crate is two folders down")
}

/// The folder that holds `envd` and `eip`.
///
/// # Panics
/// If either is missing or older than its sources. Cargo builds another package's program only for
/// `cargo test --workspace`, and a test of an old one would prove nothing.
pub fn programs() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
        for (program, own) in SOURCES {
            let sources = own.iter().chain(&IN_BOTH).map(|name| root().join(name).join("src"));
            assert!(
                last_change(&folder.join(program))
                    >= sources.filter_map(|it| last_change(&it)).max(),
                "{program} is missing or out of date: run `cargo test --workspace`, with any filter"
            );
        }
        folder
    });
    &FOLDER
}

fn last_change(path: &Path) -> Option<SystemTime> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().filter_map(|entry| last_change(&entry.path())).max(),
        Err(_) if OF_TESTS.iter().any(|name| path.ends_with(name)) => None,
        // An editor's swap file is no source.
        Err(_) if path.extension().is_some_and(|it| it != "rs") => None,
        Err(_) => path.metadata().and_then(|info| info.modified()).ok(),
    }
}

/// Checks that a file of the checkout is what its definitions give. With `EIP_UPDATE=1`, it writes that.
///
/// # Panics
/// If the file differs.
#[track_caller]
pub fn ensure_fresh(path: &str, generated: &str) {
    let file = root().join(path);
    if env::var_os("EIP_UPDATE").is_some() {
        fs::write(&file, generated).unwrap();
    }
    assert!(
        fs::read_to_string(&file).is_ok_and(|committed| committed == generated),
        "{path} is stale; run `EIP_UPDATE=1 cargo test --workspace is_fresh`"
    );
}
