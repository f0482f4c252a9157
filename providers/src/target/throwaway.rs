//! `--on docker:IMAGE`: a container for one call.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use eip_providers::{Catalog, Entered, Options, Spec, Status};

use crate::named::show_progress;
use crate::output::complain;

/// Outlives the entry, so that the container goes even if that fails or is interrupted.
#[derive(Default)]
pub(crate) struct Throwaway {
    /// What names the container, from the first entry on.
    chosen: Option<(Spec, Options)>,
    may_exist: Arc<AtomicBool>,
    is_entering: bool,
}

impl Throwaway {
    /// A later call enters the same container if that is still there, and makes another if not.
    pub(crate) async fn enter(&mut self, image: &str) -> Result<Entered> {
        let (spec, options) = match &mut self.chosen {
            Some(chosen) => chosen,
            unchosen => unchosen.insert(choose(image)?),
        };
        let may_exist = self.may_exist.clone();
        let _spinner = show_progress(options, move || may_exist.store(true, Relaxed));
        let environment = Catalog::builtin().environment(spec, options.clone())?;
        self.is_entering = true;
        let entered = environment.enter().await;
        self.is_entering = false;
        Ok(entered?)
    }

    pub(crate) async fn remove(self) {
        let Some((spec, options)) = self.chosen.filter(|_| self.may_exist.load(Relaxed)) else {
            return;
        };
        let environment = match Catalog::builtin().environment(&spec, options) {
            Ok(environment) => environment,
            Err(error) => return complain(error),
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

fn choose(image: &str) -> Result<(Spec, Options)> {
    const GIB: u64 = 1 << 30;
    let configuration = serde_json::json!({
        "image": image,
        "max_output_bytes_per_stream": GIB,
        "max_spool_bytes": 2 * GIB,
    });
    let id = format!("eip-{:016x}", RandomState::new().hash_one(std::process::id()));
    let mut options = Options::new(id);
    // As long as a Session waits for its host.
    options.throw_away_after(Duration::from_secs(30));
    Ok((Spec::new("docker", configuration)?, options))
}
