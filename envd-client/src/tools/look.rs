//! Looking at a path that a model gave.

use std::future::ready;

use eip_spec::ErrorType;
use eip_spec::types::{FileInfo, FileKind, FileList, FilePath};
use futures_util::StreamExt;

use super::{Answer, Workbench, folded};

/// Bounds the search for a near path: how many of its last names may differ, and how far to read a folder.
const MAX_MISSING: usize = 4;
const MAX_NAMES: usize = 10_000;

impl Workbench {
    /// `what` is the word for it, should it be missing.
    pub(super) async fn look_at(&self, what: &str, path: &FilePath) -> Answer<FileInfo> {
        match self.session.stat(path.as_str()).await {
            Err(error) if error.is(ErrorType::NotFoundOrDenied) => {
                let advice = self.near_path(path).await.map(|near| advise(&near));
                let advice = advice.unwrap_or_default();
                Err(format!("{what} not found: `{}`{advice}", path.as_str()).into())
            }
            found => Ok(found?),
        }
    }

    /// A path that exists, and whose names differ from those given only in ways that are easily missed.
    async fn near_path(&self, path: &FilePath) -> Option<String> {
        let mut missing = Vec::new();
        let mut found = path.as_str();
        loop {
            let (folder, name) = found.rsplit_once('/').filter(|_| missing.len() < MAX_MISSING)?;
            missing.push(name);
            found = folder;
            if self.session.stat(format!("{folder}/")).await.is_ok() {
                break;
            }
        }
        let mut found = found.to_owned();
        for name in missing.into_iter().rev() {
            let folder = self.session.resolve(format!("{found}/")).ok()?;
            let list =
                self.session.list(FileList { include_hidden: true, ..FileList::new(folder) });
            let wanted = skeleton(name);
            let names = list.take(MAX_NAMES).filter_map(|entry| ready(entry.ok()));
            let mut alike = names.filter(|entry| ready(skeleton(&entry.relative_path) == wanted));
            found = format!("{found}/{}", alike.next().await?.relative_path);
        }
        // A link that leads nowhere is not found, and yet is listed.
        Some(found).filter(|found| found != path.as_str())
    }

    /// Gives its size.
    pub(super) async fn expect_file(&self, path: &FilePath) -> Answer<u64> {
        let info = self.look_at("file", path).await?;
        match info.kind {
            FileKind::File => Ok(info.size_bytes.unwrap_or(0)),
            FileKind::Directory => Err(format!("path is a directory: `{}`", path.as_str()).into()),
            _ => Err(format!("path is not a regular file: `{}`", path.as_str()).into()),
        }
    }
}

/// A name without its case, its accents, its odd spaces, quotes and dashes, and what cannot be seen.
fn skeleton(name: &str) -> String {
    let mut plain = String::new();
    name.trim().chars().for_each(|next| folded::plain(next, &mut plain));
    plain.retain(|next| {
        !matches!(next, '\u{300}'..='\u{36f}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
    });
    plain.to_lowercase()
}

/// A model may be unable to see or type the difference, so that is spelled out as in JSON.
fn advise(near: &str) -> String {
    if near.is_ascii() {
        return format!(". Did you mean `{near}`?");
    }
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    let escaped: String = near.encode_utf16().map(escape).collect();
    format!(". Did you mean `{near}`? In JSON, that is \"{escaped}\".")
}
