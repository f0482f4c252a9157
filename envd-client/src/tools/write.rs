//! `write`.

use eip_spec::ErrorType;
use eip_spec::types::{ByteRange, FileKind, FileOpenReader, FilePath, FileReadText, XFileSave};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::patch::MAX_PATCHED_BYTES;
use super::text::{self, Text, UNKNOWN};
use super::{Answer, Workbench};

/// So much of a file shows what encoding and line endings it has.
const SAMPLE_LINES: u64 = 200;
const SAMPLE_BYTES: u64 = 64 << 10;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Write {
    /// The file.
    path: String,
    /// All of its new content.
    content: String,
}

impl Workbench {
    pub(super) async fn write(&self, Write { path, content }: Write) -> Answer {
        if path.ends_with('/') {
            return Err("path must name a file, and not end in `/`".into());
        }
        let path = self.locate(&path).await?;
        if self.write_as_it_is(&path, &content).await? {
            return Ok(format!("Wrote {} bytes to {}.", content.len(), path.as_str()));
        }
        let (bytes, note) = match self.old_text(&path, &content).await? {
            Some(old) => in_the_manner_of(&old, &content)
                .map_err(|why| format!("{why} `{}` was not changed.", path.as_str()))?,
            None => (content.into_bytes(), String::new()),
        };
        match self.session.save(path.as_str(), &bytes).await {
            Ok(_) => {}
            Err(error) if error.is(ErrorType::NotFoundOrDenied) || error.is(ErrorType::Denied) => {
                self.make_way(&path, error).await?;
                self.session.save(path.as_str(), &bytes).await?;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(format!("Wrote {} bytes to {}.{note}", bytes.len(), path.as_str()))
    }

    /// For most files, this one call is enough. It gives false, and has changed no file, if it is not.
    async fn write_as_it_is(&self, path: &FilePath, content: &str) -> Answer<bool> {
        let is_odd = |next| next == UNKNOWN || text::is_stand_in(next);
        let fits = self.session.inline_text(content.as_bytes()).is_some();
        if !fits || content.contains(is_odd) || !self.session.can_save().await? {
            return Ok(false);
        }
        let mut save = XFileSave::new(path.clone(), content.into());
        (save.parents, save.only_over_plain_text) = (true, true);
        let refusals = [ErrorType::Conflict, ErrorType::Denied, ErrorType::NotFoundOrDenied];
        match self.session.call(save).await {
            Err(error) if refusals.into_iter().any(|kind| error.is(kind)) => Ok(false),
            saved => Ok(saved.map(|_| true)?),
        }
    }

    /// Makes the folders of a file whose save was refused, or says what else is wrong.
    async fn make_way(&self, path: &FilePath, refusal: crate::Error) -> Answer<()> {
        let spelled = path.as_str();
        let folder = self.session.resolve(format!("{spelled}/.."))?;
        match self.session.stat(spelled).await.map(|there| there.kind) {
            Ok(FileKind::Directory) => Err(format!("path is a directory: `{spelled}`").into()),
            Ok(_) => Err(refusal.into()),
            Err(_) => match self.session.create_dir_all(folder.as_str()).await {
                Err(error) if error.is(ErrorType::Conflict) => {
                    Err(format!("parent is not a directory: `{spelled}`").into())
                }
                made => Ok(made.map(drop)?),
            },
        }
    }

    /// As much of the file as `new` needs to take after it. There is none if it is no readable text.
    async fn old_text(&self, path: &FilePath, new: &str) -> Answer<Option<Text>> {
        let is_absent = |error: &crate::Error| {
            error.is(ErrorType::NotFoundOrDenied) || error.is(ErrorType::Denied)
        };
        // Most files need no download.
        let start = self.session.call(FileReadText::new(path.clone(), SAMPLE_LINES, 256)).await;
        match start {
            Err(error) if is_absent(&error) => return Ok(None),
            Ok(start) if !start.text.contains('\r') && start.text.contains('\n') => {
                let is_enough = start.truncated_lines.is_empty() && !new.contains(UNKNOWN);
                if is_enough {
                    return Ok(Some(Text::decode(start.text.as_bytes())));
                }
            }
            _ => {}
        }
        let length = match new.contains(UNKNOWN) {
            true => MAX_PATCHED_BYTES,
            false => SAMPLE_BYTES + new.len() as u64 * 4,
        };
        let byte_range = Some(ByteRange { offset: 0, length: Some(length) });
        let open = FileOpenReader { byte_range, ..FileOpenReader::new(path.clone()) };
        let mut bytes = Vec::new();
        match self.session.open_reader(open).await {
            Err(error) if is_absent(&error) => return Ok(None),
            reader => reader?.read_to_end(&mut bytes).await?,
        };
        let mut old = Text::decode(&bytes);
        if bytes.len() as u64 == length {
            // The end of the sample may have split a character.
            old.content.truncate(old.content.trim_end_matches(text::is_stand_in).len());
        }
        Ok(Some(old).filter(|old| !old.content.contains('\0')))
    }
}

/// The bytes that hold `content` with the encoding and line endings of `old`, and a note on those.
fn in_the_manner_of(old: &Text, content: &str) -> Result<(Vec<u8>, String), String> {
    let content =
        content.strip_prefix('\u{feff}').filter(|_| old.marked.is_some()).unwrap_or(content);
    let restored = text::restore(content, &old.content)?;
    let keeps_odd_bytes = restored.contains(text::is_stand_in);
    if keeps_odd_bytes {
        old.admit(&restored)?;
    }
    let ended = text::with_endings_of(&restored, &old.content);
    let kept = [
        old.marked.map(|encoding| format!("{} BOM", encoding.name())),
        (ended != restored).then(|| "CRLF line endings".into()),
        keeps_odd_bytes.then(|| "bytes that are not UTF-8".into()),
    ];
    let kept: Vec<_> = kept.into_iter().flatten().collect();
    let mut note = String::new();
    if !kept.is_empty() {
        note = format!(" It keeps its {}.", kept.join(" and "));
    }
    if old.is_foreign() && !keeps_odd_bytes && !content.is_ascii() {
        note.push_str(" It was in another encoding, and is now UTF-8.");
    }
    Ok((old.encode(&ended), note))
}
