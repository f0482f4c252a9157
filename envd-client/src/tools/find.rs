//! `find`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZero;

use eip_spec::types::{FileFind, FileKind, FilePath, XFileFind};
use globset::GlobBuilder;
use schemars::JsonSchema;
use serde::Deserialize;

use super::budget::{Head, with_notes};
use super::{Answer, Workbench};

const MAX_FILES: NonZero<usize> = NonZero::new(1000).unwrap();

#[derive(Deserialize, JsonSchema)]
pub(super) struct Find {
    /// A glob, such as `src/**/*.{c,h}`.
    pattern: String,
    /// The folder to look in.
    path: Option<String>,
    /// How many files to list, up to 1000.
    #[serde(default = "max_files")]
    limit: NonZero<usize>,
}

fn max_files() -> NonZero<usize> {
    MAX_FILES
}

impl Workbench {
    pub(super) async fn find(&self, Find { pattern, path, limit }: Find) -> Answer {
        check_glob("pattern", &pattern)?;
        let root = self.locate(path.as_deref().unwrap_or(".")).await?;
        let (root, pattern) = self.start_of_glob(&root, &pattern).await?;
        let pattern = pattern.trim_start_matches('/');
        let glob = GlobBuilder::new(pattern).case_insensitive(true).literal_separator(true).build();
        let glob =
            glob.map_err(|cause| format!("invalid glob: {}", cause.kind()))?.compile_matcher();
        let mut params = XFileFind::new(FileFind {
            max_results: 10_000,
            recursive: pattern.contains('/') || pattern.contains("**"),
            include_hidden: true,
            respect_git_ignore: true,
            kinds: vec![FileKind::File],
            ..FileFind::new(root.clone(), by_ending([pattern]))
        });
        params.all_git_rules = true;
        params.follow_file_links = true;

        let limit = limit.min(MAX_FILES).get();
        let mut entries = self.session.find_with(params);
        let (info, mut next) = tokio::join!(self.look_at("path", &root), entries.next());
        if info?.kind != FileKind::Directory {
            return Err(format!("path is not a directory: `{}`", root.as_str()).into());
        }
        let mut newest = BinaryHeap::new();
        let mut count = 0;
        while let Some(entry) = next? {
            if glob.is_match(&entry.relative_path) {
                count += 1;
                newest.push((Reverse(entry.info.modified_at), entry.relative_path));
            }
            if newest.len() > limit {
                newest.pop();
            }
            next = entries.next().await;
        }

        let mut head = Head::within(self.terms.max_result_bytes);
        let fits = newest.into_sorted_vec().iter().all(|(_, path)| head.push(path));
        let note = match count {
            0 => "No files matched.".into(),
            count if !fits => format!(
                "\n{count} files matched; the list is cut at {} bytes. Narrow the pattern.",
                head.max_bytes
            ),
            count if count > limit => format!(
                "\n{count} files matched; returned first {limit}. Narrow the pattern for the rest."
            ),
            _ => String::new(),
        };
        let text = format!("Search directory: {}\n{}{note}", root.as_str(), head.text);
        Ok(with_notes(text, entries.skips().sentences(str::to_owned)))
    }

    /// The folder that a glob starts in, which is `root` unless it leads elsewhere, and the glob from there.
    pub(super) async fn start_of_glob(
        &self,
        root: &FilePath,
        glob: &str,
    ) -> Answer<(FilePath, String)> {
        let (folder, glob) = self.session.split_glob(root, &self.survey.expand(glob)).await?;
        match &*folder {
            "" => Ok((root.clone(), glob)),
            folder => Ok((self.session.locate_from(&root.path, folder).await?, glob)),
        }
    }
}

/// The library recurses into braces, and panics if its expression grows too large.
pub(super) fn check_glob(field: &str, glob: &str) -> Answer<()> {
    match glob.trim() {
        "" => Err(format!("{field} must not be blank").into()),
        _ if glob.len() > 1024 || glob.matches('{').count() > 16 => {
            Err(format!("{field} may have 1024 bytes, and 16 pairs of braces").into())
        }
        _ => Ok(()),
    }
}

/// An EIP glob for at least the files that these match in any case, so that the daemon sends few others.
pub(super) fn by_ending<'a>(globs: impl IntoIterator<Item = &'a str>) -> String {
    let ending = |glob: &str| {
        let is_plain = |next: char| next.is_ascii_alphanumeric() || "._-".contains(next);
        let either_case = |next: char| match next.is_alphabetic() {
            true => format!("[{}{}]", next.to_ascii_lowercase(), next.to_ascii_uppercase()),
            false => next.into(),
        };
        let plain = &glob[glob.trim_end_matches(is_plain).len()..];
        format!("*{}", plain.chars().map(either_case).collect::<String>())
    };
    match &globs.into_iter().map(ending).collect::<Vec<_>>()[..] {
        [one] => one.clone(),
        several @ [_, _, ..] if several.len() <= 64 => format!("{{{}}}", several.join(",")),
        _ => "*".into(),
    }
}
