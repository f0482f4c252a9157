//! What the Sessions of one process have in common.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Resources;
use super::command::{Endings, Keepers};
use super::files::WriteLocks;
use crate::Error;
use crate::base::quota::Account;
use crate::base::runtime_dir::RuntimeDir;
use crate::config::Settings;
use crate::sys::{self, Shared};

#[derive(Debug)]
pub(crate) struct Common {
    pub(crate) settings: Settings,
    pub(crate) generation: u64,
    /// The whole Device's.
    pub(crate) account: Arc<Account>,
    pub(crate) runtime: Arc<RuntimeDir>,
    pub(crate) keepers: Keepers,
    pub(crate) endings: Endings,
    pub(super) write_locks: WriteLocks,
    #[cfg(feature = "desktop")]
    pub(super) desktop: super::desktop::Desktop,
    /// By Session id.
    pub(super) members: Mutex<HashMap<String, Weak<Resources>>>,
    serial: AtomicU64,
}

impl Common {
    /// With `counters`, other processes can charge the Device's limits too.
    pub(crate) fn new(settings: Settings, counters: Option<Shared>) -> Result<Self, Error> {
        Ok(Self {
            generation: u64::from_ne_bytes(sys::random()).max(1),
            account: Account::for_device(settings.limits.clone(), counters),
            runtime: RuntimeDir::open(settings.runtime_dir.as_deref())?.into(),
            keepers: Keepers::new(settings.helper.clone()),
            endings: Endings::default(),
            write_locks: WriteLocks::default(),
            #[cfg(feature = "desktop")]
            desktop: Default::default(),
            members: Mutex::default(),
            serial: AtomicU64::new(1),
            settings,
        })
    }

    /// Makes this a part of a Device that another process has started.
    pub(crate) fn continuing(self, generation: u64, first_serial: u64) -> Self {
        Self { generation, serial: first_serial.into(), ..self }
    }

    /// A number for a handle. No two Sessions share one, so a sibling's handle is unknown.
    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    pub(super) fn members(&self) -> Vec<Arc<Resources>> {
        self.members.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// For when every Session has closed.
    pub(crate) async fn clear(&self) -> Result<(), Error> {
        self.keepers.dismiss().await;
        self.runtime.clear().map_err(Error::during("cannot clear the runtime directory"))
    }
}
