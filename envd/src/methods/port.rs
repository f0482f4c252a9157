//! `port.inspect` and `port.wait`.

use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};

use crate::base::Outcome;
use crate::base::threads::blocking;
use crate::methods::Op;
use crate::sys;

/// The kernel announces no new listener, so a wait has to look.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub(crate) async fn inspect(op: Op, params: PortInspect) -> Outcome<PortResult> {
    observe(&op, params.target).await
}

pub(crate) async fn wait(op: Op, params: PortWait) -> Outcome<PortResult> {
    if op.context.timeout_ms.is_none() {
        let why = "`port.wait` needs `context.timeout_ms`";
        return Err(Error::new(ErrorType::InvalidParams, why).with_field("context"));
    }
    let desired = match params.desired_status {
        DesiredPortStatus::Listening => PortStatus::Listening,
        DesiredPortStatus::NotListening => PortStatus::NotListening,
    };
    loop {
        let result = observe(&op, params.target.clone()).await?;
        if result.observation.status == desired {
            return Ok(result);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub(crate) fn check_allowed(op: &Op, port: u16) -> Outcome<()> {
    match &op.settings().keys.allowed_ports {
        Some(allowed) if !allowed.contains(&port) => {
            Err(Error::new(ErrorType::Denied, format!("{port} is not one of the allowed ports"))
                .with_field("port"))
        }
        _ => Ok(()),
    }
}

async fn observe(op: &Op, target: PortTarget) -> Outcome<PortResult> {
    let port = target.port;
    check_allowed(op, port)?;
    let status = match blocking(move || Ok(sys::has_local_listener(port))).await? {
        Ok(true) => PortStatus::Listening,
        Ok(false) => PortStatus::NotListening,
        Err(_) => PortStatus::Unknown,
    };
    Ok(PortResult::new(PortObservation::new(target, status, crate::base::now())))
}
