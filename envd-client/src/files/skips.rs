//! What a listing or a search passed over.

use eip_spec::types::{SkipReason, Skipped};

const NAMED: usize = 3;

/// Counts all that was passed over, and names the first few of each kind.
#[derive(Clone, Debug, Default)]
pub struct Skips {
    groups: Vec<Group>,
    /// The daemon does not tell what it passes over.
    pub(super) are_untold: bool,
}

#[derive(Clone, Debug)]
struct Group {
    reason: SkipReason,
    count: u64,
    names: Vec<String>,
}

impl Skips {
    /// How many entries were passed over for this reason.
    pub fn count(&self, reason: SkipReason) -> u64 {
        self.groups.iter().find(|group| group.reason == reason).map_or(0, |group| group.count)
    }

    /// One sentence for each reason. `spell` turns a path below the root into what the reader knows.
    pub fn sentences(&self, spell: impl Fn(&str) -> String) -> Vec<String> {
        let untold =
            "This daemon searches only UTF-8 files, and does not say which it passed over.";
        let told = self.groups.iter().map(|group| group.sentence(&spell));
        told.chain(self.are_untold.then(|| untold.into())).collect()
    }

    pub(super) fn add(&mut self, skipped: Skipped) {
        let group = self.group(skipped.reason);
        group.count += 1;
        group.names.extend((group.names.len() < NAMED).then_some(skipped.relative_path));
    }

    /// A standard method gives only a running count of the names that are not UTF-8.
    pub(super) fn raise_omitted(&mut self, count: u64) {
        if count > self.count(SkipReason::NameNotUtf8) {
            self.group(SkipReason::NameNotUtf8).count = count;
        }
    }

    fn group(&mut self, reason: SkipReason) -> &mut Group {
        let at = self.groups.iter().position(|group| group.reason == reason).unwrap_or_else(|| {
            self.groups.push(Group { reason, count: 0, names: Vec::new() });
            self.groups.len() - 1
        });
        &mut self.groups[at]
    }
}

impl Group {
    fn sentence(&self, spell: &impl Fn(&str) -> String) -> String {
        let (verb, one, several) = match self.reason {
            SkipReason::Binary => ("Skipped", "binary file", "binary files"),
            SkipReason::NotText => {
                ("Skipped", "file that is not UTF-8", "files that are not UTF-8")
            }
            SkipReason::TooLarge => ("Skipped", "large file", "large files"),
            SkipReason::Unreadable => ("Could not read", "path", "paths"),
            SkipReason::NameNotUtf8 => {
                ("Skipped", "name that is not UTF-8", "names that are not UTF-8")
            }
            SkipReason::LinkToFolder => ("Did not follow", "link to a folder", "links to folders"),
            SkipReason::OtherEncoding => {
                ("Only ASCII can match in", "file that is not UTF-8", "files that are not UTF-8")
            }
            SkipReason::SearchedInParts => {
                ("A match of over 1 MiB may be missed in", "file", "files")
            }
            _ => ("Skipped", "path", "paths"),
        };
        let noun = if self.count == 1 { one } else { several };
        let mut sentence = format!("{verb} {} {noun}", self.count);
        for (at, name) in self.names.iter().enumerate() {
            sentence.extend([if at == 0 { ": " } else { ", " }, &spell(name)]);
        }
        let unnamed = self.count - self.names.len() as u64;
        if unnamed > 0 && !self.names.is_empty() {
            sentence += &format!(" and {unnamed} more");
        }
        sentence + "."
    }
}
