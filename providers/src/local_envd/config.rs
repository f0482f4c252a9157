//! The spec and the backend settings of `a13n.local-envd`.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::remote::{self, SessionSettings};
use crate::settings::{self, HostPath};
use crate::{Error, Options, Result, Spec};

pub(super) fn schema() -> Value {
    settings::schema::<SessionSettings>()
}

pub(super) struct Form(SessionSettings);

#[derive(Serialize, Deserialize)]
pub(super) struct Backend {
    executable: Option<HostPath>,
    /// The daemon checks these.
    #[serde(flatten)]
    daemon_keys: Map<String, Value>,
}

pub(super) struct Launch {
    pub(super) executable: Option<PathBuf>,
    pub(super) daemon_keys: Value,
    pub(super) session: SessionSettings,
    pub(super) patience: Duration,
}

impl Form {
    pub(super) fn read(spec: &Spec) -> Result<Self> {
        if spec.configuration().get("workspace").is_some() {
            return Err(Error::unsupported(
                "`configuration.workspace` promises confinement, which this release cannot provide",
            ));
        }
        SessionSettings::read(spec).map(Self)
    }

    pub(super) fn launch(
        self,
        Backend { executable, mut daemon_keys }: Backend,
        options: &Options,
    ) -> Launch {
        daemon_keys.entry("device_id").or_insert(options.environment_id.clone().into());
        Launch {
            executable: executable.map(|path| path.to_path_buf()),
            daemon_keys: daemon_keys.into(),
            session: self.0,
            patience: remote::patience(options, None),
        }
    }
}
