//! Finding the module that an environment names.

use super::{Definition, Document, Store, duplicate, paths_in};
use crate::{Error, Module, Result};

impl Store {
    pub(super) fn provide_module(&self, definition: &mut Definition, missing: Error) -> Result<()> {
        let (wanted, mut found, mut broken) = (definition.spec.provider_key(), Vec::new(), None);
        for shelf in self.shelves() {
            for folder in paths_in(&shelf.modules).into_iter().filter(|path| path.is_dir()) {
                match Document::read(&folder.join("module.toml")) {
                    Ok(document) if document.value["key"] == wanted => {
                        found.push((folder, shelf.is_foreign))
                    }
                    Ok(_) => {}
                    Err(error) => broken = Some(error),
                }
            }
        }
        let (folder, is_foreign) = match (&found[..], broken) {
            ([found], _) => found,
            ([], Some(error)) => {
                return Err(error.within(format_args!("{missing}, and a module cannot be read")));
            }
            ([], None) => return Err(missing),
            _ => return Err(duplicate(wanted, found.iter().map(|(folder, _)| &**folder))),
        };
        let module = Module::load(folder)?;
        definition.docs.extend(module.docs().map(String::from));
        #[cfg(feature = "runtimes")]
        definition.runtimes.add_missing(module.runtimes());
        definition.foreign_module =
            is_foreign.then(|| (module.folder().into(), module.command().into()));
        definition.catalog = definition.catalog.with(module)?;
        Ok(())
    }
}
