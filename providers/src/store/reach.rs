//! What a manifest reaches on this machine, as it is now and not as it is spelled.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::Definition;

/// The settings that open a folder or a file of this machine, and the word for what is done to it.
const PLACES: [(&str, &str); 7] = [
    ("configuration.mounts.*.source", "MOUNTS"),
    ("configuration.root.path", "OPENS"),
    ("configuration.workspace.path", "OPENS"),
    ("backend.allowed_folders.*.path", "OPENS"),
    ("backend.mounts.*.native_root", "OPENS"),
    ("backend.sandbox.grants.*.path", "OPENS"),
    ("backend.token_file", "SENDS"),
];

/// A path that a manifest names.
pub(super) struct Reached {
    pub(super) verb: &'static str,
    /// Absolute, and with its links.
    pub(super) spelled: PathBuf,
    pub(super) real: PathBuf,
}

impl Definition {
    /// The folders and files that it opens, with mounts first and in their order.
    pub(super) fn places(&self) -> Vec<Reached> {
        let mut places = Vec::new();
        for (pattern, verb) in PLACES {
            for text in self.texts_at(pattern) {
                // Without HOME, a `~` is refused before anything is opened.
                let spelled = self.beside(&text).unwrap_or_else(|_| text.into());
                places.push(Reached { verb, real: resolve(&spelled), spelled });
            }
        }
        places
    }

    fn texts_at(&self, pattern: &str) -> Vec<String> {
        let mut settings =
            json!({ "configuration": self.spec.configuration(), "backend": self.backend });
        let mut texts = Vec::new();
        eip_settings::visit(&mut settings, pattern, &mut |text| texts.push(text.clone()));
        texts
    }
}

/// Follows the links in as much of `path` as exists.
fn resolve(path: &Path) -> PathBuf {
    let real = path.ancestors().find_map(|start| {
        let rest = path.strip_prefix(start).ok()?;
        Some(start.canonicalize().ok()?.components().chain(rest.components()).collect())
    });
    real.unwrap_or_else(|| path.into())
}
