//! What a model is shown of a command's output: the end of it, and where the rest is.

use bytes::Bytes;
use eip_settings::in_words;
use eip_spec::types::{FileOpenWriter, OutputInfo, OutputSlice, WriteMode, XOutputSave};
use eip_spec::{Data, shell_quoted};

use super::Workbench;
use super::budget::{MAX_LINES, tail};
use super::plain::plain;
use crate::{Error, OutputStream, Result, size};

/// The end of the output is fetched in ever larger windows, while redrawing leaves little of it.
const WINDOWS: [u64; 3] = [64 << 10, 512 << 10, 3 << 20];

#[derive(Default)]
pub(super) struct Shown {
    pub(super) text: String,
    pub(super) notes: Vec<String>,
}

/// All that a stream holds from `offset` on.
pub(super) fn since(stream: OutputInfo, offset: u64) -> OutputSlice {
    let Data(preview) = stream.preview;
    let preview = preview.slice(size(offset).min(preview.len())..);
    OutputSlice::new(stream.reference, offset, stream.retained_bytes.max(offset), 0, Data(preview))
}

impl Workbench {
    /// For a command that has run, which no failure here may hide.
    pub(super) async fn show_or_excuse(&self, part: &OutputSlice) -> Shown {
        self.show(part).await.unwrap_or_else(|error| Shown {
            text: "The command ran, but its output could not be read.".into(),
            notes: vec![in_words(error)],
        })
    }

    /// Gives the tail. If that is not all, the whole goes to a log in the guest.
    pub(super) async fn show(&self, part: &OutputSlice) -> Result<Shown> {
        let most = self.terms.max_result_bytes;
        let mut recent = Vec::new();
        let mut start = part.end_offset;
        let mut text = String::new();
        let mut dropped = 0;
        for window in WINDOWS {
            let from = part.end_offset.saturating_sub(window).max(part.start_offset).min(start);
            let older = self.stream(part, from, start).all().await?;
            let has_gap = (older.len() as u64) < start - from;
            start = start.saturating_sub(older.len() as u64);
            recent.splice(..0, older);
            text = plain(&recent, 2 * most);
            if has_gap {
                dropped = start - part.start_offset;
            }
            if has_gap || start <= part.start_offset || tail(&text, most).len() < text.len() {
                break;
            }
        }
        let shown = tail(&text, most);
        let mut notes = Vec::new();
        if shown.len() < text.len() || start > part.start_offset + dropped {
            let whole = match self.save(part).await {
                Ok((path, 0)) if part.dropped_bytes == 0 => format!("Full output: {path}"),
                Ok((path, left_out)) => {
                    dropped = left_out;
                    format!("All that was kept: {path}")
                }
                Err(error) => format!("The full output could not be saved: {}", in_words(error)),
            };
            notes.push(format!("Showing last {MAX_LINES} lines or {most} bytes. {whole}"));
        }
        let dropped = dropped.saturating_add(part.dropped_bytes);
        if dropped > 0 {
            notes.push(format!(
                "The first {dropped} bytes were not kept. To keep all, redirect to a file"
            ));
        }
        Ok(Shown { text: if shown.is_empty() { "(no output)" } else { shown }.into(), notes })
    }

    fn stream(&self, part: &OutputSlice, from: u64, until: u64) -> OutputStream {
        let Data(preview) = &part.preview;
        let at_hand = match from == part.start_offset {
            true => preview.slice(..preview.len().min(size(until - from))),
            false => Bytes::new(),
        };
        OutputStream::of_range(self.session.clone(), part.reference.clone(), from..until, at_hand)
    }

    /// Gives the log's path, and how many bytes of `part` were gone before they could be saved.
    async fn save(&self, part: &OutputSlice) -> Result<(String, u64)> {
        // File calls may be kept out of the temporary folder, and its disk may be full.
        match self.save_in(&self.survey.temporary, part).await {
            Err(Error::Remote(_) | Error::Invalid(_)) => {
                self.save_in(self.directory.as_str(), part).await
            }
            saved => saved,
        }
    }

    async fn save_in(&self, folder: &str, part: &OutputSlice) -> Result<(String, u64)> {
        if !self.survey.can_save_output {
            return self.save_by_way_of_the_host(folder, part).await;
        }
        let folder = self.session.resolve(folder)?;
        let save =
            XOutputSave::new(part.reference.clone(), part.start_offset, part.end_offset, folder);
        let saved = self.session.call(save).await?;
        Ok((saved.path.as_str().into(), saved.start_offset.saturating_sub(part.start_offset)))
    }

    /// For a daemon that cannot save output itself. Such a log outlasts the Session.
    async fn save_by_way_of_the_host(
        &self,
        folder: &str,
        part: &OutputSlice,
    ) -> Result<(String, u64)> {
        self.session.stat(folder).await?;
        let number = getrandom::u64().expect("the system supplies random bytes");
        let path = format!("{}/eip-bash-{number:016x}.log", folder.trim_end_matches('/'));
        // A write keeps the mode of a file that is there.
        let make_private = format!("umask 077; set -C; true > {}", shell_quoted(&path));
        self.session.shell(make_private).status().await?;
        let open = FileOpenWriter::new(self.session.resolve(&path)?, WriteMode::Replace);
        let mut writer = self.session.open_writer(open).await?;
        let mut output = self.stream(part, part.start_offset, part.end_offset);
        tokio::io::copy(&mut output, &mut writer).await.map_err(crate::files::from_io)?;
        writer.commit().await?;
        Ok((path, output.dropped()))
    }
}
