//! The network that Sessions get, and the gateway that controls it.

use std::path::PathBuf;
use std::sync::Arc;

#[cfg(feature = "egress")]
pub(crate) use eip_egress::{Gate, Gateway};
use eip_spec::types::EgressMode;
use serde::{Deserialize, Serialize};

#[cfg(not(feature = "egress"))]
pub(crate) use self::absent::{Gate, Gateway};
use super::invalid;
use crate::Error;
use crate::sys::confine::Catch;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct EgressKeys {
    pub(super) mode: EgressMode,
    #[serde(default)]
    allow_hosts: Vec<String>,
    #[serde(default)]
    resolve: Vec<String>,
    ca_file: Option<PathBuf>,
    log: Option<PathBuf>,
    record_only: Option<bool>,
    allow_secrets: Option<bool>,
}

impl EgressKeys {
    /// For the mode `controlled`: the gate, and what each worker must catch for it.
    pub(super) fn gate(&self) -> Result<Option<(Arc<Gate>, Catch)>, Error> {
        let Self { mode, allow_hosts, resolve, ca_file, log, record_only, allow_secrets } = self;
        let has_rules = !(allow_hosts.is_empty() && resolve.is_empty())
            || ca_file.is_some()
            || log.is_some()
            || record_only.or(*allow_secrets).is_some();
        match mode {
            EgressMode::Controlled => self.open().map(Some).map_err(|why| invalid("egress", why)),
            _ if has_rules => Err(invalid("egress", "its other keys need the mode `controlled`")),
            _ => Ok(None),
        }
    }

    #[cfg(feature = "egress")]
    fn open(&self) -> Result<(Arc<Gate>, Catch), String> {
        let gate = Gate::new(&eip_egress::Settings {
            allow_hosts: self.allow_hosts.clone(),
            resolve: self.resolve.clone(),
            ca_file: self.ca_file.clone(),
            log: self.log.clone(),
            record_only: self.record_only.unwrap_or(false),
            allow_secrets: self.allow_secrets.unwrap_or(true),
        })?;
        let loopback = gate.rules().loopback();
        Ok((gate, Catch { name_server: eip_egress::Names::SERVER, loopback }))
    }

    #[cfg(not(feature = "egress"))]
    fn open(&self) -> Result<(Arc<Gate>, Catch), String> {
        Err("this daemon was built without the feature `egress`".into())
    }
}

/// Without the feature there is no gate, and so no gateway.
#[cfg(not(feature = "egress"))]
mod absent {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use eip_spec::types::{EgressPolicy, EgressStatus, EgressUpdate};
    use tokio::net::{TcpListener, UdpSocket};

    use crate::base::Outcome;

    #[derive(Debug)]
    pub(crate) enum Gate {}

    #[derive(Debug)]
    pub(crate) enum Gateway {}

    #[derive(Default)]
    pub(crate) struct Trust {
        pub(crate) files: Vec<(&'static str, Vec<u8>)>,
        pub(crate) variables: BTreeMap<String, String>,
    }

    impl Gateway {
        pub(crate) fn open(gate: Arc<Gate>, _: EgressPolicy) -> Outcome<Arc<Self>> {
            match *gate {}
        }

        pub(crate) fn status(&self) -> EgressStatus {
            match *self {}
        }

        pub(crate) fn update(&self, _: EgressUpdate) -> Outcome<EgressStatus> {
            match *self {}
        }

        pub(crate) fn trust(&self, _: &str) -> Outcome<Trust> {
            match *self {}
        }

        pub(crate) fn notices(&self, _: u64) -> (Vec<String>, u64) {
            match *self {}
        }

        pub(crate) async fn serve(self: Arc<Self>, _: TcpListener, _: UdpSocket) {}
    }
}
