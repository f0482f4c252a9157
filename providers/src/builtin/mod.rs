//! The providers that come with this crate. Each has a cargo feature.

#[cfg(feature = "command")]
mod command;
#[cfg(feature = "direct-local")]
mod direct_local;
#[cfg(feature = "docker")]
mod docker;
#[cfg(feature = "e2b")]
mod e2b;
#[cfg(feature = "http-envd")]
mod http_envd;
#[cfg(feature = "kubernetes")]
mod kubernetes;
#[cfg(feature = "local-envd")]
mod local_envd;
#[cfg(feature = "space")]
mod space;
#[cfg(feature = "websocket-envd")]
mod websocket_envd;

use std::sync::Arc;

#[cfg(feature = "docker")]
pub use self::docker::stand_by;
use crate::{Error, Options, Place, Provider, Result};

pub(crate) fn all() -> Vec<Arc<dyn Provider>> {
    vec![
        #[cfg(feature = "direct-local")]
        Arc::new(direct_local::DirectLocal),
        #[cfg(feature = "local-envd")]
        Arc::new(local_envd::LocalEnvd),
        #[cfg(feature = "http-envd")]
        Arc::new(http_envd::HttpEnvd),
        #[cfg(feature = "websocket-envd")]
        Arc::new(websocket_envd::WebSocketEnvd),
        #[cfg(feature = "docker")]
        Arc::new(docker::Docker),
        #[cfg(feature = "e2b")]
        Arc::new(e2b::E2b),
        #[cfg(feature = "kubernetes")]
        Arc::new(kubernetes::Kubernetes),
        #[cfg(feature = "space")]
        Arc::new(space::Space),
        #[cfg(feature = "command")]
        Arc::new(command::CommandProvider),
    ]
}

/// A container or a Pod that someone else has started, by the two halves of its `KIND:NAME`.
pub(crate) fn borrowed(kind: &str, name: &str, options: &Options) -> Result<Box<dyn Place>> {
    match kind {
        #[cfg(feature = "docker")]
        "container" => Ok(Box::new(docker::BorrowedContainer {
            name: name.into(),
            standby: options.standby.clone(),
        })),
        #[cfg(feature = "kubernetes")]
        "pod" => Ok(Box::new(kubernetes::BorrowedPod(name.into()))),
        _ => Err(Error::unsupported(format_args!("this build cannot enter {kind}:{name}"))),
    }
}
