//! `read`.

use std::num::NonZero;

use bytes::Bytes;
use eip_spec::ErrorType;
use eip_spec::types::{FilePath, FileReadText};
use encoding_rs::{Encoding, UTF_8};
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;

use super::budget::{Head, MAX_LINES, with_notes};
use super::text;
use super::{Answer, Picture, Reply, Workbench};

const SNIFFED_BYTES: u64 = 4096;
const MAX_PICTURE_BYTES: u64 = Picture::MAX_BYTES;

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
    pub(super) async fn read(&self, Read { path, offset, limit }: Read) -> Answer<Reply> {
        let path = self.locate(&path).await?;
        let most = self.terms.max_result_bytes;
        let first = offset.map_or(1, NonZero::get);
        let wanted = limit.map_or(MAX_LINES, |limit| limit.get().min(MAX_LINES));
        let mut page = Page { head: Head::within(most), wanted, has_more: false };
        let (len, is_clean) = tokio::join!(
            self.expect_file(&path),
            self.read_clean_text(&path, first - 1, &mut page)
        );
        let len = len?;
        if !is_clean? {
            if let Some(reply) = self.picture(&path, len).await? {
                return Ok(reply);
            }
            page.head = Head::within(most);
            self.read_any_text(&path, first - 1, &mut page).await?;
        }
        let Page { head, has_more, .. } = page;
        let next = first.saturating_add(head.rows as u64);
        let text: Answer = match (head.rows, has_more) {
            (0, true) => Ok(format!(
                "[Line {first} is longer than the {most} byte limit. Use bash to see part of it, or offset={} to skip it.]",
                first + 1
            )),
            (0, false) if first > 1 => Err("offset exceeds file length".into()),
            _ => {
                let cause =
                    if head.is_full { format!(" ({most} byte limit)") } else { String::new() };
                let note = format!(
                    "Showing lines {first}-{}{cause}. Use offset={next} to continue.",
                    next - 1
                );
                Ok(with_notes(head.text, has_more.then_some(note)))
            }
        };
        text.map(Reply::from)
    }

    async fn picture(&self, path: &FilePath, len: u64) -> Answer<Option<Reply>> {
        let mut file = AsyncReadExt::take(self.session.open_file(path.as_str()).await?, 12);
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).await?;
        let Some(media_type) = Picture::media_type_of(&bytes) else { return Ok(None) };
        file.set_limit(MAX_PICTURE_BYTES);
        if len > MAX_PICTURE_BYTES
            || file.read_to_end(&mut bytes).await? as u64 == MAX_PICTURE_BYTES
        {
            return Err(format!("the picture has over {MAX_PICTURE_BYTES} bytes. Make a smaller copy with bash, and read that.").into());
        }
        let text = format!("{} is a picture ({media_type}, {} bytes).", path.as_str(), bytes.len());
        Ok(Some(Reply { picture: Some(Picture { media_type, bytes }), ..text.into() }))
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
                    page.head.max_bytes as u64 + 2,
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
            let text = match answer.text.strip_prefix('\u{feff}') {
                Some(rest) if skipped == 0 && page.head.rows == 0 => rest,
                _ => &answer.text,
            };
            let mut lines = text.split_inclusive('\n').map(|line| text::split_ending(line).0);
            page.has_more = !lines.all(|line| page.head.push(line)) || answer.has_more;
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
        let mut content = self.open_as_utf8(path).await?;
        let (mut line, most) = (Vec::new(), page.head.max_bytes);
        while skipped > 0 && piece(&mut content, &mut line, most).await? {
            skipped -= u64::from(line.ends_with(b"\n"));
        }
        while !page.is_done() && piece(&mut content, &mut line, most).await? {
            let line = text::with_stand_ins(&line);
            page.head.push(text::split_ending(&text::shown(&line)).0);
        }
        page.has_more = page.head.is_full || piece(&mut content, &mut line, most).await?;
        Ok(())
    }

    /// The content after any BOM. UTF-16 is converted, and all other bytes are as they are.
    async fn open_as_utf8(&self, path: &FilePath) -> Answer<impl AsyncBufRead + Unpin + use<>> {
        let mut file = self.session.open_to_end(path.as_str()).await?;
        let mut start = Vec::new();
        AsyncReadExt::take(&mut file, SNIFFED_BYTES).read_to_end(&mut start).await?;
        let sniffed = text::Text::decode(&start);
        if sniffed.content.contains('\0') {
            return Err(format!("file is binary: `{}`", path.as_str()).into());
        }
        start.drain(..Encoding::for_bom(&start).map_or(0, |(_, len)| len));
        let wide = sniffed.marked.filter(|&encoding| encoding != UTF_8);
        let mut decoder = wide.map(Encoding::new_decoder_without_bom_handling);
        let chunks = stream::iter([Ok(Bytes::from(start))]).chain(file).map_ok(move |chunk| {
            let Some(decoder) = &mut decoder else { return chunk };
            let room = decoder.max_utf8_buffer_length(chunk.len()).unwrap_or_default();
            let mut text = String::with_capacity(room);
            // With that much room, it takes the whole chunk.
            _ = decoder.decode_to_string(&chunk, &mut text, false);
            text.into()
        });
        Ok(StreamReader::new(chunks))
    }
}

impl Page {
    fn is_done(&self) -> bool {
        self.head.is_full || self.head.rows == self.wanted
    }
}

/// A line, or enough of one to know that it is too long. Gives false at the end.
async fn piece(
    content: &mut (impl AsyncBufRead + Unpin),
    line: &mut Vec<u8>,
    most: usize,
) -> Answer<bool> {
    line.clear();
    Ok(content.take(most as u64 + 2).read_until(b'\n', line).await? > 0)
}
