//! What the store tells a provider of a named environment, beyond its state.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::origin::Origin;
use super::states::write_atomically;
use super::{Definition, Store};
use crate::document::read_text;
use crate::options::Memory;
use crate::{Error, Progress, Result};

pub(super) struct Remembered {
    store: Store,
    definition: Definition,
    now: Origin,
}

/// It outlives the target, so that a new one from a changed image is noticed too.
#[derive(Serialize, Deserialize)]
struct Images {
    images_version: u32,
    /// By each image's name.
    digests: BTreeMap<String, String>,
}

impl Remembered {
    pub(super) fn new(store: &Store, definition: &Definition) -> Result<Self> {
        Ok(Self {
            store: store.clone(),
            definition: definition.clone(),
            now: Origin::of(definition)?,
        })
    }

    fn origin(&self) -> Option<Origin> {
        Origin::read(&self.store.origin_path(&self.definition))
    }
}

impl Memory for Remembered {
    fn is_anothers(&self, environment_id: &str) -> bool {
        self.store.has_state_of(environment_id)
    }

    fn check_trust(&self) -> Result<()> {
        self.store.require_trust(&self.definition)
    }

    fn confirm(&self, site: Option<&str>) {
        let mut now = self.now.clone();
        now.site = site.map(Into::into);
        if self.origin().as_ref() != Some(&now) {
            record(&self.store.origin_path(&self.definition), &now);
        }
    }

    fn conflict(&self) -> Error {
        let differences = self.origin().map(|origin| origin.differences(&self.now).join("; "));
        let differences = differences.filter(|all| !all.is_empty()).map(|all| format!(" ({all})"));
        let image =
            self.definition.overrides.image.as_ref().map(|image| format!(" --image {image}"));
        Error::conflict(format_args!(
            "the target was made from another configuration{}, and was left alone; change that back, or run \
             `eip env up {}{} --replace` to make it anew without its files",
            differences.unwrap_or_default(),
            self.definition.name,
            image.unwrap_or_default(),
        ))
    }

    fn check_same_backend(&self, site: Option<&str>) -> Result<()> {
        let elsewhere = match self.origin() {
            Some(origin) if origin.backend != self.now.backend => "with another `backend`".into(),
            Some(Origin { site: Some(was), .. }) if site.is_some_and(|is| is != was) => {
                format!("in {was}")
            }
            _ => return Ok(()),
        };
        Err(Error::conflict(format_args!(
            "the target was made {elsewhere}, and is not at this one; change that back, or delete {} if that backend is gone",
            self.store.state_path(&self.definition).display()
        )))
    }

    fn watches_image(&self) -> bool {
        self.definition.needs_trust()
    }

    fn note_image(&self, image: &str, digest: &str) -> Option<Progress> {
        let path =
            self.store.state.join("images").join(format!("{}.json", self.definition.file_stem));
        let known = read_text(&path)
            .ok()
            .flatten()
            .and_then(|text| serde_json::from_str::<Images>(&text).ok());
        let mut digests = known.map(|known| known.digests).unwrap_or_default();
        let was = digests.insert(image.into(), digest.into());
        if was.as_deref() == Some(digest) {
            return None;
        }
        record(&path, &Images { images_version: 1, digests });
        Some(Progress::ImageChanged { image: image.into(), was: was?, is: digest.into() })
    }
}

/// A full disk here must not keep anyone from a target whose state is saved.
fn record(path: &Path, content: &impl Serialize) {
    if let Err(cause) = write_atomically(path, &format!("{}\n", json!(content))) {
        tracing::warn!(%cause, ?path, "cannot keep a record");
    }
}
