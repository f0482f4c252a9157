//! `docker:IMAGE`: a container for one use.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;

use crate::settings::GIB;
use crate::{Access, Catalog, Entered, Options, Result, Spec, Status};

/// It outlives an entry, so that the container goes even if that fails or is interrupted.
pub(super) struct Throwaway {
    spec: Spec,
    /// They name the container.
    options: Options,
    container: Arc<Mutex<Container>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    NeverAskedFor,
    /// The entry that asked for it has not returned, so the engine may still be making it.
    AskedFor,
    /// It exists, or never will.
    Settled,
}

impl Throwaway {
    pub(super) fn new(image: &str) -> Result<Self> {
        let configuration = json!({ "image": image, "max_output_bytes_per_stream": GIB, "max_spool_bytes": 2 * GIB });
        let mut options = Options::new(format!("eip-{}", crate::random_name()));
        // As long as a Session waits for its host.
        options.throw_away_after(Duration::from_secs(30));
        let container = Arc::new(Container::NeverAskedFor.into());
        Ok(Self { spec: Spec::new("docker", configuration)?, options, container })
    }

    /// A later call enters the same container if that is still there, and makes another if not.
    pub(super) async fn enter(&self, access: &Access) -> Result<Entered> {
        let mut options = self.options.clone();
        options.variables = access.overrides.variables.clone();
        options.start_timeout = access.overrides.start_timeout;
        let container = self.container.clone();
        let _watching = access.watch(&mut options, move || *container.lock() = Container::AskedFor);
        let entered = Catalog::builtin().environment(&self.spec, options)?.enter().await;
        let is_in_doubt =
            entered.as_ref().is_err_and(|it| it.certainty() == crate::Certainty::Unknown);
        let mut container = self.container.lock();
        if *container == Container::AskedFor && !is_in_doubt {
            *container = Container::Settled;
        }
        entered
    }

    pub(super) async fn remove(&self) -> Result<()> {
        let container = *self.container.lock();
        if container == Container::NeverAskedFor {
            return Ok(());
        }
        let environment = Catalog::builtin().environment(&self.spec, self.options.clone())?;
        for _ in 0..50 {
            if container == Container::Settled
                || !matches!(environment.reconcile().await, Ok(Status::Absent))
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        environment.destroy().await
    }
}
