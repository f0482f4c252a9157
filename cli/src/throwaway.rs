//! `--on docker:IMAGE`: a container for one call.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use eip_providers::{Catalog, Entered, Environment, Options, Spec, Status};

use crate::named::show_progress;
use crate::output::complain;

/// Outlives the entry, so that the container goes even if that fails or is interrupted.
#[derive(Default)]
pub(crate) struct Throwaway {
    environment: Option<Environment>,
    may_exist: Arc<AtomicBool>,
    is_entering: bool,
}

impl Throwaway {
    pub(crate) async fn enter(&mut self, image: &str) -> Result<Entered> {
        const GIB: u64 = 1 << 30;
        let configuration = serde_json::json!({
            "image": image,
            "max_file_bytes": 8 * GIB,
            "max_output_bytes_per_stream": GIB,
            "max_spool_bytes": 2 * GIB,
        });
        let (catalog, spec) = (Catalog::builtin(), Spec::new("docker", configuration)?);
        let mut options =
            Options::new(format!("eip-{:016x}", RandomState::new().hash_one(std::process::id())));
        let may_exist = self.may_exist.clone();
        let _spinner = show_progress(&mut options, move || may_exist.store(true, Relaxed));
        self.environment = Some(catalog.environment(&spec, options.clone())?);
        self.is_entering = true;
        let entered = catalog.environment(&spec, options)?.enter().await;
        self.is_entering = false;
        Ok(entered?)
    }

    pub(crate) async fn remove(self) {
        let Some(environment) = self.environment.filter(|_| self.may_exist.load(Relaxed)) else {
            return;
        };
        // The engine may still be making a container whose request was dropped.
        for _ in 0..50 {
            if !self.is_entering || !matches!(environment.reconcile().await, Ok(Status::Absent)) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        environment.destroy().await.unwrap_or_else(complain);
    }
}
