//! The change of one file, in the form that `git apply` takes.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use eip_spec::types::PatchKind;
use sha1::{Digest, Sha1};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

const CONTEXT_LINES: usize = 3;
/// After this, a file's diff is still right, but no longer the shortest.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) const LINK_MODE: u32 = 0o120_000;

/// All that Git keeps of a file's permission bits.
pub(crate) fn git_mode(bits: u32) -> u32 {
    if bits & 0o100 == 0 { 0o100_644 } else { 0o100_755 }
}

/// A file, or the target of a link, as Git sees it.
#[derive(PartialEq)]
pub(crate) struct Blob {
    pub(crate) mode: u32,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) struct FileDiff<'a> {
    old: Option<&'a Blob>,
    new: Option<&'a Blob>,
    /// Absent if either is binary.
    lines: Option<Lines<'a>>,
}

struct Lines<'a> {
    old: Vec<&'a [u8]>,
    new: Vec<&'a [u8]>,
    edits: Vec<DiffOp>,
}

fn bytes(blob: Option<&Blob>) -> &[u8] {
    blob.map_or(&[], |blob| &blob.bytes)
}

impl<'a> FileDiff<'a> {
    /// To Git, a file that becomes a link is one that goes, and one that comes.
    pub(crate) fn between(old: Option<&'a Blob>, new: Option<&'a Blob>) -> Vec<Self> {
        match old.zip(new) {
            Some((one, other)) if (one.mode == LINK_MODE) != (other.mode == LINK_MODE) => {
                vec![Self::new(old, None), Self::new(None, new)]
            }
            _ => vec![Self::new(old, new)],
        }
    }

    fn new(old: Option<&'a Blob>, new: Option<&'a Blob>) -> Self {
        let is_text = !bytes(old).contains(&0) && !bytes(new).contains(&0);
        let lines = is_text.then(|| {
            let [old, new] = [old, new]
                .map(|it| Vec::from_iter(bytes(it).split_inclusive(|&byte| byte == b'\n')));
            let deadline = Some(Instant::now() + PATIENCE);
            let edits = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
            Lines { old, new, edits }
        });
        Self { old, new, lines }
    }

    /// How many lines are added, and how many are removed.
    pub(crate) fn counts(&self) -> Option<[u64; 2]> {
        let edits = self.lines.as_ref()?.edits.iter().filter(|edit| edit.tag() != DiffTag::Equal);
        Some(edits.fold([0, 0], |[added, removed], edit| {
            [added + edit.new_range().len() as u64, removed + edit.old_range().len() as u64]
        }))
    }

    pub(crate) fn write(
        &self,
        path: &[u8],
        kind: PatchKind,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let [a, b] = ["a/", "b/"].map(|side| quote(&[side.as_bytes(), path].concat()));
        writeln!(out, "diff --git {a} {b}")?;
        let mut same_mode = String::new();
        match (self.old.map(|it| it.mode), self.new.map(|it| it.mode)) {
            (Some(old), Some(new)) if old == new => same_mode = format!(" {old:o}"),
            (Some(old), Some(new)) => writeln!(out, "old mode {old:o}\nnew mode {new:o}")?,
            (Some(old), None) => writeln!(out, "deleted file mode {old:o}")?,
            (None, new) => writeln!(out, "new file mode {:o}", new.unwrap_or_default())?,
        }
        if self.old.zip(self.new).is_some_and(|(old, new)| old.bytes == new.bytes) {
            return Ok(());
        }
        // Git takes a binary patch only with whole ids.
        let digits = if self.lines.is_none() && kind == PatchKind::Whole { 40 } else { 12 };
        writeln!(
            out,
            "index {:.digits$}..{:.digits$}{same_mode}",
            git_id(self.old),
            git_id(self.new)
        )?;
        let [a, b] = [(self.old, &*a), (self.new, &*b)]
            .map(|(blob, name)| blob.map_or("/dev/null", |_| name));
        match &self.lines {
            Some(lines) if lines.old.is_empty() && lines.new.is_empty() => Ok(()),
            Some(lines) => {
                let [after_a, after_b] =
                    [a, b].map(|name| if name.contains(' ') { "\t" } else { "" });
                writeln!(out, "--- {a}{after_a}\n+++ {b}{after_b}")?;
                lines.write(out)
            }
            None if kind == PatchKind::Whole => {
                writeln!(out, "GIT binary patch")?;
                // The second is for `git apply --reverse`.
                [self.new, self.old]
                    .into_iter()
                    .try_for_each(|blob| write_literal(bytes(blob), out))
            }
            None => writeln!(out, "Binary files {a} and {b} differ"),
        }
    }
}

impl Lines<'_> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for hunk in group_diff_ops(self.edits.clone(), CONTEXT_LINES) {
            let side = |range: fn(&DiffOp) -> std::ops::Range<usize>| {
                let len: usize = hunk.iter().map(|edit| range(edit).len()).sum();
                let start =
                    hunk.iter().map(range).find(|it| !it.is_empty()).map_or(0, |it| it.start + 1);
                if len == 1 { start.to_string() } else { format!("{start},{len}") }
            };
            writeln!(out, "@@ -{} +{} @@", side(DiffOp::old_range), side(DiffOp::new_range))?;
            for edit in &hunk {
                let (old, new) = (&self.old[edit.old_range()], &self.new[edit.new_range()]);
                match edit.tag() {
                    DiffTag::Equal => write_lines(b' ', old, out)?,
                    _ => write_lines(b'-', old, out).and_then(|()| write_lines(b'+', new, out))?,
                }
            }
        }
        Ok(())
    }
}

fn write_lines(sign: u8, lines: &[&[u8]], out: &mut dyn Write) -> io::Result<()> {
    for line in lines {
        out.write_all(&[sign])?;
        out.write_all(line)?;
        if !line.ends_with(b"\n") {
            out.write_all(b"\n\\ No newline at end of file\n")?;
        }
    }
    Ok(())
}

/// Deflated, and then in Git's base 85. Each line starts with a letter for its count of bytes.
fn write_literal(bytes: &[u8], out: &mut dyn Write) -> io::Result<()> {
    const DIGITS: &[u8; 85] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    writeln!(out, "literal {}", bytes.len())?;
    for row in miniz_oxide::deflate::compress_to_vec_zlib(bytes, 1).chunks(52) {
        let mut line = vec![DIGITS[9 + row.len()]];
        for four in row.chunks(4) {
            let value =
                u32::from_be_bytes(std::array::from_fn(|at| four.get(at).copied().unwrap_or(0)));
            line.extend(
                (0..5).rev().map(|place| DIGITS[(value / 85_u32.pow(place) % 85) as usize]),
            );
        }
        line.push(b'\n');
        out.write_all(&line)?;
    }
    writeln!(out)
}

fn git_id(blob: Option<&Blob>) -> String {
    let Some(Blob { bytes, .. }) = blob else { return "0".repeat(40) };
    format!(
        "{:x}",
        Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize()
    )
}

/// As Git quotes a name, with `core.quotePath` off.
fn quote(name: &[u8]) -> String {
    let is_special = |next: char| next.is_control() || next == '"' || next == '\\';
    if let Some(plain) = str::from_utf8(name).ok().filter(|name| !name.contains(is_special)) {
        return plain.into();
    }
    let spell = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", name.iter().map(spell).collect::<String>())
}
