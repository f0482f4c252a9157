//! The files that jobs work on, made when they are first needed.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use eip_testing::Sshd;

pub(crate) const BIG_BYTES: usize = 96 << 20;

pub(crate) struct Fixture {
    folder: tempfile::TempDir,
    pub(crate) tree: PathBuf,
    pub(crate) image: Option<String>,
    pub(crate) python: Option<PathBuf>,
    pub(crate) swe_rex: Option<PathBuf>,
    big: OnceCell<Vec<u8>>,
    sshd: OnceCell<Sshd>,
}

/// The stdout of a program that must succeed.
pub(crate) fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

impl Fixture {
    pub(crate) fn new(
        tree: Option<PathBuf>,
        image: Option<String>,
        python: Option<PathBuf>,
        swe_rex: Option<PathBuf>,
    ) -> Self {
        let library = || {
            output(
                Command::new("python3")
                    .args(["-c", "import sysconfig; print(sysconfig.get_path('stdlib'))"]),
            )
            .trim()
            .into()
        };
        let tree: PathBuf = tree.unwrap_or_else(library);
        Self {
            folder: tempfile::tempdir().unwrap(),
            tree: tree.canonicalize().unwrap(),
            image,
            python,
            swe_rex,
            big: OnceCell::new(),
            sshd: OnceCell::new(),
        }
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// It is synced, so that no job waits for the disk on its account.
    pub(crate) fn made(&self, name: &str, make: impl FnOnce(&Path)) -> PathBuf {
        let path = self.join(name);
        if !path.exists() {
            make(&path);
            output(Command::new("sync").arg("-f").arg(&path));
        }
        path
    }

    pub(crate) fn big(&self) -> (PathBuf, &[u8]) {
        let bytes = self.big.get_or_init(|| {
            (0..BIG_BYTES).map(|at| (at ^ at >> 8 ^ at >> 16).to_le_bytes()[0]).collect()
        });
        (self.made("big", |path| fs::write(path, bytes).unwrap()), bytes)
    }

    pub(crate) fn sshd(&self) -> &Sshd {
        self.sshd.get_or_init(|| Sshd::new(&self.join("sshd"), ""))
    }

    /// The `eip` beside `daemon`, which keeps its files here.
    pub(crate) fn eip(&self, daemon: &Path) -> Command {
        let mut eip = Command::new(daemon.with_file_name("eip"));
        eip.env("XDG_CONFIG_HOME", self.join("config")).env("XDG_STATE_HOME", self.join("state"));
        eip
    }

    pub(crate) fn line(number: usize) -> String {
        format!("{number:07} a line of about the length that a log or a program has\n")
    }

    pub(crate) fn million_lines(&self) -> PathBuf {
        self.made("lines", |path| {
            fs::write(path, (0..1_000_000).map(Self::line).collect::<String>()).unwrap()
        })
    }

    /// A hundred small files to a folder. The last of each holds a needle, in its name and its text.
    pub(crate) fn forest(&self, files: usize) -> PathBuf {
        self.made(&format!("forest-{files}"), |path| {
            for number in 0..files {
                let (folder, word) = (
                    path.join(format!("{}/{}", number / 10_000, number / 100)),
                    if number % 100 == 99 { "needle" } else { "straw" },
                );
                fs::create_dir_all(&folder).unwrap();
                fs::write(
                    folder.join(format!("{word}-{number}.txt")),
                    format!("{}{word} {number}\n", Self::line(number).repeat(10)),
                )
                .unwrap();
            }
        })
    }
}
