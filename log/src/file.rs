//! A log file that keeps only its newest lines.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

/// Each write is one line. Past [`Self::MAX_BYTES`], the older half of the file goes.
#[derive(Debug)]
pub struct BoundedFile(File);

impl BoundedFile {
    /// Small enough to be sent in one reply.
    pub const MAX_BYTES: u64 = 256 << 10;

    /// Goes on from what an earlier process wrote.
    pub fn open(path: &Path) -> io::Result<Self> {
        File::options().read(true).append(true).create(true).open(path).map(Self)
    }

    /// In place, because it may be this process's stderr too.
    fn halve(&mut self, len: u64) -> io::Result<()> {
        let mut newer = Vec::new();
        self.0.seek(SeekFrom::Start(len.saturating_sub(Self::MAX_BYTES / 2)))?;
        self.0.read_to_end(&mut newer)?;
        let whole = newer.splitn(2, |&byte| byte == b'\n').nth(1).unwrap_or_default();
        self.0.set_len(0)?;
        self.0.write_all(whole)
    }
}

impl Write for BoundedFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let len = self.0.metadata()?.len();
        if len + line.len() as u64 > Self::MAX_BYTES {
            self.halve(len)?;
        }
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_stay_whole_across_starts() {
        let path = tempfile::NamedTempFile::new().unwrap();
        for numbers in [0..9_000, 9_000..9_500] {
            let mut file = BoundedFile::open(path.path()).unwrap();
            numbers.for_each(|it| file.write_all(format!("{it:099}\n").as_bytes()).unwrap());
        }
        let text = std::fs::read_to_string(&path).unwrap();
        assert!(
            (BoundedFile::MAX_BYTES / 3..=BoundedFile::MAX_BYTES).contains(&(text.len() as u64))
        );
        let expected = (0..9_500).rev().map(|it| format!("{it:099}"));
        assert!(text.lines().rev().zip(expected).all(|(line, expected)| line == expected));
    }
}
