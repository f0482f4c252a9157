//! The audit log's file: appending to it, following its rotation, and holding what it cannot take yet.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// How much waits in memory while the file cannot be written.
const MAX_HELD_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub(super) struct Trail {
    path: PathBuf,
    file: File,
    held: VecDeque<String>,
    held_bytes: usize,
    /// How much of the first line that is held is in the file already.
    written: usize,
    /// Lines for which there was no room since the last one that was held.
    lost: u64,
    has_failed: bool,
}

impl Trail {
    pub(super) fn open(path: PathBuf) -> io::Result<Self> {
        let file = open(&path)?;
        Ok(Self {
            path,
            file,
            held: VecDeque::new(),
            held_bytes: 0,
            written: 0,
            lost: 0,
            has_failed: false,
        })
    }

    /// Tells whether the file now has every line.
    pub(super) fn append(&mut self, line: String) -> bool {
        if (self.held_bytes > MAX_HELD_BYTES || self.lost > 0) && !self.flush() {
            self.lost += 1;
            return false;
        }
        self.hold(line);
        self.flush()
    }

    /// Likewise.
    pub(super) fn flush(&mut self) -> bool {
        let written = self.write_held();
        match (&written, std::mem::replace(&mut self.has_failed, written.is_err())) {
            (Err(cause), false) => {
                let cause = eip_settings::in_words(cause);
                tracing::error!(path = ?self.path, cause, "cannot write the audit log");
            }
            (Ok(()), true) => tracing::info!("the audit log is written again"),
            _ => {}
        }
        written.is_ok()
    }

    pub(super) fn unwritten(&self) -> u64 {
        self.held.len() as u64 + self.lost
    }

    fn hold(&mut self, line: String) {
        self.held_bytes += line.len();
        self.held.push_back(line);
    }

    fn write_held(&mut self) -> io::Result<()> {
        let identity = |info: fs::Metadata| (info.dev(), info.ino());
        if fs::metadata(&self.path).map(identity).ok() != Some(identity(self.file.metadata()?)) {
            (self.file, self.written) = (open(&self.path)?, 0);
        }
        while let Some(line) = self.held.front() {
            match self.file.write(&line.as_bytes()[self.written..])? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                len => self.written += len,
            }
            if self.written == line.len() {
                (self.held_bytes, self.written) = (self.held_bytes - line.len(), 0);
                self.held.pop_front();
            }
            if self.held.is_empty() && self.lost > 0 {
                let lines = std::mem::take(&mut self.lost);
                self.hold(super::Entry::default().with("lines", lines).line("lost"));
            }
        }
        Ok(())
    }
}

/// A pipe that nobody reads must fail, and not stop the daemon.
fn open(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let mut file =
        options.append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)?;
    // A full disk may have left a part of a line, which must not spoil the next one.
    let mut last = [b'\n'];
    if let Some(end) = file.metadata()?.len().checked_sub(1)
        && File::open(path).and_then(|file| file.read_exact_at(&mut last, end)).is_ok()
        && last != [b'\n']
    {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_was_cut_spoils_no_other() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "cut").unwrap();
        for line in ["a\n", "b\n"] {
            assert!(Trail::open(file.path().into()).unwrap().append(line.into()));
        }
        assert_eq!(fs::read_to_string(&file).unwrap(), "cut\na\nb\n");
    }

    #[test]
    fn lines_wait_for_the_file_and_those_past_the_bound_are_counted() {
        let scratch = tempfile::tempdir().unwrap();
        let (folder, moved) = (scratch.path().join("log"), scratch.path().join("moved"));
        fs::create_dir(&folder).unwrap();
        let mut trail = Trail::open(folder.join("audit")).unwrap();
        fs::rename(&folder, moved).unwrap();
        let long = "x".repeat(MAX_HELD_BYTES) + "\n";
        assert!([&long, "a\n", "b\n"].iter().all(|line| !trail.append((*line).into())));
        fs::create_dir(&folder).unwrap();
        assert!(trail.append("c\n".into()));
        let text = fs::read_to_string(folder.join("audit")).unwrap();
        let rest = text.strip_prefix(&long).unwrap();
        assert!(rest.contains(r#""lines":2"#) && rest.ends_with("}\nc\n"), "{rest}");
    }
}
