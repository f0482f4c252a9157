//! `patch` and `edit`.

use std::time::Duration;

use eip_spec::ErrorType;
use eip_spec::types::{FilePath, FileReadText, FileReadTextResult};
use schemars::JsonSchema;
use serde::Deserialize;

use super::text::{Text, is_stand_in};
use super::{Answer, Workbench, edits};

pub(super) const MAX_PATCHED_BYTES: u64 = 64 << 20;
/// A text within this many lines, each of this many characters, is read in one call.
const SHORT_TEXT: (u64, u64) = (5000, 2000);
/// How often a file may change under a patch.
const ATTEMPTS: u32 = 48;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Patch {
    /// The file.
    path: String,
    #[schemars(
        description = "A unified diff of this file, or one or more blocks, each matched against the file as it is now:\n\
                              <<<<<<< SEARCH\nold text\n=======\nnew text\n>>>>>>> REPLACE"
    )]
    edits: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Edit {
    /// The file.
    path: String,
    /// The text to replace, exactly as the file has it.
    old: String,
    /// The text to put in its place.
    new: String,
    /// Replace every occurrence.
    #[serde(default)]
    all: bool,
}

impl Workbench {
    pub(super) async fn patch(&self, Patch { path, edits }: Patch) -> Answer {
        let edits = edits::parse(&edits)?;
        self.change(&path, |old| {
            let new = edits::apply(old, &edits)?;
            let note = match edits::adds_divider(old, &new) {
                true => " A block had a further line `=======`, which is now in the file.",
                false => "",
            };
            Ok(Changed { new, count: edits.len(), note })
        })
        .await
    }

    pub(super) async fn edit(&self, Edit { path, old, new, all }: Edit) -> Answer {
        self.change(&path, |text| {
            edits::replace(text, &old, &new, all).map(|(new, count)| Changed {
                new,
                count,
                note: "",
            })
        })
        .await
    }

    async fn change(&self, path: &str, change: impl Fn(&str) -> Result<Changed, String>) -> Answer {
        let file = self.locate(path).await?;
        let path = file.as_str();
        let _turn = self.changing.lock().await;
        // It starts again from what another writer has left, rather than overwrite that.
        for attempt in 1..=ATTEMPTS {
            let Some(old) = self.content_of(&file).await? else { continue };
            let (new, count, note) = changed(&old, &change).map_err(|why| {
                let gap = if why.contains('\n') { "\n\n" } else { " " };
                format!("{why}{gap}`{path}` was not changed.")
            })?;
            if unless_changed(self.save_over(path, &old, &new).await)? == Some(true) {
                let plural = if count == 1 { "" } else { "s" };
                return Ok(format!("Applied {count} edit{plural} to {path}.{note}"));
            }
            // Hosts that all came again at once would get in each other's way again.
            let pause = getrandom::u32().unwrap_or(0) % (attempt * 8);
            tokio::time::sleep(Duration::from_millis(pause.into())).await;
        }
        Err(format!("something else keeps changing `{path}`, so it was left alone").into())
    }

    /// Gives nothing if the file has changed meanwhile.
    async fn content_of(&self, file: &FilePath) -> Answer<Option<Vec<u8>>> {
        let read = FileReadText::new(file.clone(), SHORT_TEXT.0, SHORT_TEXT.1);
        let (len, page) = tokio::join!(self.expect_file(file), self.session.call(read));
        let path = file.as_str();
        if len? > MAX_PATCHED_BYTES {
            let why = format!("file is larger than 64 MiB: `{path}`. Use bash to change it.");
            return Err(why.into());
        }
        let is_whole = |page: &FileReadTextResult| {
            let has_all = !page.has_more && page.truncated_lines.is_empty();
            has_all && page.info.size_bytes == Some(page.text.len() as u64)
        };
        match page.ok().filter(is_whole) {
            Some(page) => Ok(Some(page.text.into())),
            None => Ok(unless_changed(self.session.read(path).await)?),
        }
    }

    /// Tells whether the file still held `old`.
    async fn save_over(&self, path: &str, old: &[u8], new: &[u8]) -> crate::Result<bool> {
        if self.survey.has_guarded_writes {
            return self.session.replace(path, old, new).await.map(|_| true);
        }
        if self.session.read(path).await? != old {
            return Ok(false);
        }
        self.session.save(path, new).await.map(|_| true)
    }
}

fn unless_changed<T>(result: crate::Result<T>) -> crate::Result<Option<T>> {
    match result {
        Err(error) if error.is(ErrorType::Conflict) => Ok(None),
        result => result.map(Some),
    }
}

struct Changed {
    new: String,
    count: usize,
    note: &'static str,
}

/// The new bytes, the number of edits, and a note on them.
fn changed(
    bytes: &[u8],
    change: impl Fn(&str) -> Result<Changed, String>,
) -> Result<(Vec<u8>, usize, &'static str), String> {
    let old = Text::decode(bytes);
    if !old.is_exact {
        return Err("The file is marked as UTF-16, but some of it is not.".into());
    }
    if old.content.contains('\0') && old.content.contains(is_stand_in) {
        return Err("The file is binary.".into());
    }
    let Changed { new, count, note } = change(&old.content)?;
    old.admit(&new)?;
    Ok((old.encode(&new), count, note))
}
