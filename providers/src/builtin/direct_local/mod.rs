//! `direct-local`: the engine in this process, on a folder that exists. It is not a sandbox.

mod config;

use async_trait::async_trait;
use serde_json::Value;

use self::config::Config;
use crate::{Connection, Error, Options, Place, Provider, Result, Spec, Status, settings};

pub(crate) struct DirectLocal;

struct Folder {
    config: Config,
    environment_id: String,
}

impl Provider for DirectLocal {
    fn keys(&self) -> Vec<&str> {
        vec!["direct-local", "direct_local"]
    }

    fn schema(&self) -> Value {
        settings::schema::<Config>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        Config::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        options.refuse_state()?;
        let mut config = Config::read(spec)?;
        // They are the host's own, and `allowed_environment_keys` limits only what a request may set.
        config.environment.extend(options.variables);
        Ok(Box::new(Folder { config, environment_id: options.environment_id }))
    }
}

#[async_trait]
impl Place for Folder {
    async fn connect(&self) -> Result<Connection> {
        let root = self.config.root();
        if !root.is_dir() {
            return Err(Error::missing(format_args!(
                "`configuration.root`: {root:?} is not a folder"
            )));
        }
        let mut keys = self.config.engine_keys();
        keys["device_id"] = self.environment_id.clone().into();
        Ok(Connection { has_variables: true, ..crate::engine::open(keys, None).await? })
    }

    async fn reconcile(&self) -> Result<Status> {
        Ok(Status::Stopped)
    }

    async fn stop(&self) -> Result<()> {
        Ok(())
    }

    async fn destroy(&self) -> Result<()> {
        Ok(())
    }
}
