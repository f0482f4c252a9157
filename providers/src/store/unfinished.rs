//! Names that [`Store::create`] gave, and that have no state, because it was interrupted.

use std::collections::HashSet;
use std::time::Duration;

use super::{Definition, Store};
use crate::{Found, Selection};

impl Store {
    /// Frees those of [`Inventory::unused_names`](super::Inventory::unused_names) that are still
    /// unused, and gives them.
    pub fn free_names(&self, names: &[String]) -> Vec<String> {
        let chosen = self.unfinished().filter(|it| names.contains(&it.name));
        chosen.filter(|it| self.free(it)).map(|it| it.name).collect()
    }

    /// Frees the names of targets that have been removed.
    pub(super) fn free_names_of(&self, gone: &[&Found]) {
        let ids: HashSet<_> = gone.iter().map(|found| &found.environment_id).collect();
        for definition in self.unfinished().filter(|it| ids.contains(&self.id_without_state(it))) {
            self.free(&definition);
        }
    }

    /// Those that the selection takes, and that have no target among `all`.
    pub(super) fn without_target(&self, all: &[Found], selection: &Selection) -> Vec<Definition> {
        let ids: HashSet<_> = all.iter().map(|found| &found.environment_id).collect();
        let is_unused = |it: &Definition| {
            selection.takes(&it.labels, age(it))
                && !ids.contains(&self.id_without_state(it))
                && self.try_lock(it).is_some()
        };
        self.unfinished().filter(is_unused).collect()
    }

    fn unfinished(&self) -> impl Iterator<Item = Definition> {
        let entries: Vec<_> = self.created_shelf().entries().collect();
        let definitions = entries.into_iter().filter_map(|entry| self.define(&entry).ok());
        definitions.filter(|it| matches!(self.state(it), Ok(None)))
    }

    fn id_without_state(&self, definition: &Definition) -> String {
        self.environment_id(&definition.name, &self.state_path(definition), None)
    }

    /// A create that is still at work has the turn, and keeps its name.
    fn free(&self, definition: &Definition) -> bool {
        let Some(_turn) = self.try_lock(definition) else { return false };
        self.release_name(&definition.file_stem);
        !definition.path.exists()
    }
}

fn age(definition: &Definition) -> Duration {
    let written = definition.path.metadata().and_then(|info| info.modified());
    written.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}
