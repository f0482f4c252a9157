//! The lifecycle, as steps of a module.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio_util::task::TaskTracker;

use super::Module;
use super::secrets::Secrets;
use super::step::Step;
use crate::{Arrival, Connection, Error, Options, Place, Result, Spec, Status, guest, remote};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

/// A module, bound to one environment.
#[derive(Clone)]
pub(super) struct Use {
    pub(super) module: Module,
    pub(super) options: Options,
    pub(super) secrets: Secrets,
    pub(super) configuration: Arc<Value>,
    pub(super) patience: Duration,
    /// The programs that carry EIP.
    pub(super) carriers: TaskTracker,
    command_timeout: Duration,
}

/// Without `timeout_ms`, which is the host's.
pub(super) fn configuration(spec: &Spec) -> Value {
    let mut configuration = spec.configuration().clone();
    configuration.as_object_mut().map(|keys| keys.remove("timeout_ms"));
    configuration
}

impl Use {
    pub(super) fn new(module: Module, spec: &Spec, options: Options) -> Result<Self> {
        let timeout = spec.configuration()["timeout_ms"].as_u64().filter(|&millis| millis > 0);
        let own = module.0.manifest.step_timeout_seconds.map(|seconds| seconds.duration());
        // The library's error would quote them.
        let secrets = Secrets::new(options.secrets.values().map(ExposeSecret::expose_secret))
            .map_err(|_| Error::spec("`secrets`: they are too long to be kept out of the log"))?;
        Ok(Self {
            secrets,
            command_timeout: timeout.map_or(COMMAND_TIMEOUT, Duration::from_millis),
            patience: options.start_timeout.or(own).unwrap_or(STEP_TIMEOUT),
            configuration: configuration(spec).into(),
            carriers: TaskTracker::new(),
            module,
            options,
        })
    }

    fn has(&self, step: Step) -> bool {
        self.module.0.manifest.steps.contains(&step)
    }

    async fn open(&self) -> Result<Connection> {
        let this = self.clone();
        let reaching = guest::reach(move || this.clone().carry());
        // The step has its own limit, and a clearer error.
        let device =
            remote::within(2 * self.patience, "the module's daemon did not answer", reaching)
                .await?;
        let session = device.open_session().await?;
        session.set_default_timeout(self.command_timeout);
        Ok(Connection::new(session).keeping_commands())
    }

    async fn tear_down(self) -> Result<()> {
        self.carriers.close();
        // One that has not ended by then is killed.
        _ = tokio::time::timeout(self.patience, self.carriers.wait()).await;
        if self.has(Step::Teardown) {
            self.run(Step::Teardown).await?;
        }
        Ok(())
    }

    async fn offered(&self, step: Step) -> Result<Option<Status>> {
        if !self.has(step) {
            return Err(Error::unsupported(format_args!("the module has no `{step}` step")));
        }
        Ok(self.run(step).await?.status)
    }
}

#[async_trait]
impl Place for Use {
    async fn connect(&self) -> Result<Connection> {
        if self.options.starts_nothing && self.has(Step::Status) {
            match self.reconcile().await? {
                Status::Running => {}
                status => return Err(Error::not_running(&status.to_string())),
            }
        }
        let arrival =
            if self.has(Step::Setup) { self.run(Step::Setup).await?.arrival } else { None };
        match self.open().await {
            Ok(connection) => Ok(connection
                .arrived(arrival.unwrap_or(Arrival::Found))
                .then(self.clone().tear_down())),
            Err(error) => {
                if let Err(error) = self.clone().tear_down().await {
                    tracing::warn!("{error}");
                }
                Err(error)
            }
        }
    }

    async fn reconcile(&self) -> Result<Status> {
        let status = self.offered(Step::Status).await?;
        status.ok_or_else(|| Error::failure("the module's `status` step gave no `status`"))
    }

    async fn stop(&self) -> Result<()> {
        self.offered(Step::Stop).await.map(drop)
    }

    async fn destroy(&self) -> Result<()> {
        self.offered(Step::Destroy).await?;
        self.options.state.set(None)
    }
}
