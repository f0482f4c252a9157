//! What the store tells a provider of a named environment, beyond its state.

use super::Store;
use crate::options::Memory;

pub(super) struct Remembered {
    pub(super) store: Store,
}

impl Memory for Remembered {
    fn is_anothers(&self, environment_id: &str) -> bool {
        self.store.has_state_of(environment_id)
    }
}
