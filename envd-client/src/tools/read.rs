//! `read`.

use std::num::NonZero;

use eip_spec::ErrorType;
use eip_spec::types::{FilePath, FileReadText};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};

use super::budget::{Head, MAX_BYTES, MAX_LINES, with_notes};
use super::{Answer, Workbench};

const SNIFFED_BYTES: u64 = 4096;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Read {
    /// The file.
    path: String,
    /// The first line to show, from 1.
    offset: Option<NonZero<u64>>,
    /// How many lines to show at most.
    limit: Option<NonZero<usize>>,
}

struct Page {
    head: Head,
    wanted: usize,
    has_more: bool,
}

impl Workbench {
    pub(super) async fn read(&self, Read { path, offset, limit }: Read) -> Answer {
        let path = self.resolve(&path)?;
        self.expect_file(&path).await?;
        let first = offset.map_or(1, NonZero::get);
        let wanted = limit.map_or(MAX_LINES, |limit| limit.get().min(MAX_LINES));
        let mut page = Page { head: Head::default(), wanted, has_more: false };
        if !self.read_clean_text(&path, first - 1, &mut page).await? {
            page.head = Head::default();
            self.read_any_text(&path, first - 1, &mut page).await?;
        }
        let Page { head, has_more, .. } = page;
        let next = first.saturating_add(head.rows as u64);
        match (head.rows, has_more) {
            (0, true) => Ok(format!(
                "[Line {first} is longer than the {MAX_BYTES} byte limit. Use bash to see part of it, or offset={} to skip it.]",
                first + 1
            )),
            (0, false) if first > 1 => Err("offset exceeds file length".into()),
            _ => {
                let cause =
                    if head.is_full { format!(" ({MAX_BYTES} byte limit)") } else { String::new() };
                let note = format!(
                    "Showing lines {first}-{}{cause}. Use offset={next} to continue.",
                    next - 1
                );
                Ok(with_notes(head.text, has_more.then_some(note)))
            }
        }
    }

    /// The daemon skips the earlier lines. Gives false if the file is not strict text.
    async fn read_clean_text(
        &self,
        path: &FilePath,
        skipped: u64,
        page: &mut Page,
    ) -> Answer<bool> {
        loop {
            let read = FileReadText {
                line_offset: skipped + page.head.rows as u64,
                ..FileReadText::new(
                    path.clone(),
                    (page.wanted - page.head.rows) as u64,
                    MAX_BYTES as u64 + 2,
                )
            };
            let answer = match self.session.call(read).await {
                Err(error)
                    if error.is(ErrorType::Unsupported)
                        || error.is(ErrorType::OutputLimitExceeded) =>
                {
                    return Ok(false);
                }
                answer => answer?,
            };
            page.has_more =
                !answer.text.lines().all(|line| page.head.push(line)) || answer.has_more;
            if !page.has_more || page.is_done() || answer.text.is_empty() {
                return Ok(true);
            }
        }
    }

    async fn read_any_text(
        &self,
        path: &FilePath,
        mut skipped: u64,
        page: &mut Page,
    ) -> Answer<()> {
        let (mut file, mut start) = (self.session.open_file(path.as_str()).await?, Vec::new());
        (&mut file).take(SNIFFED_BYTES).read_to_end(&mut start).await?;
        if start.contains(&0) {
            return Err(format!("file is binary: `{}`", path.as_str()).into());
        }
        let (mut content, mut line) = (BufReader::new(start.as_slice().chain(file)), Vec::new());
        while skipped > 0 && piece(&mut content, &mut line).await? {
            skipped -= u64::from(line.ends_with(b"\n"));
        }
        while !page.is_done() && piece(&mut content, &mut line).await? {
            page.head.push(String::from_utf8_lossy(&line).lines().next().unwrap_or_default());
        }
        page.has_more = page.head.is_full || piece(&mut content, &mut line).await?;
        Ok(())
    }
}

impl Page {
    fn is_done(&self) -> bool {
        self.head.is_full || self.head.rows == self.wanted
    }
}

/// A line, or enough of one to know that it is too long. Gives false at the end.
async fn piece(content: &mut (impl AsyncBufRead + Unpin), line: &mut Vec<u8>) -> Answer<bool> {
    line.clear();
    Ok(content.take(MAX_BYTES as u64 + 2).read_until(b'\n', line).await? > 0)
}
