//! `eip hub serve`.

use std::io::Write as _;

use anyhow::{Result, ensure};
use eip_providers::{Access, Store};
use envd_client::hub::{self, Hub, ServerTls, Settings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::SignalKind;

use crate::args::hub::{AuditFailure, Serve};
use crate::signals::Signals;

pub(super) async fn serve(args: Serve, access: &Access, mut signals: Signals) -> Result<u8> {
    let Serve { listen, tls_cert, tls_key, audit_log, audit_failure } = args;
    ensure!(access.hub_url.is_none(), "--hub names a hub to use; one that serves takes --listen");
    let tls = tls_cert.zip(tls_key).map(|(chain, key)| ServerTls::from_pem_files(chain, key));
    let tls = tls.transpose()?;
    ensure!(
        tls.is_some() || listen.ip().is_loopback() || access.allows_plaintext,
        "--listen {listen} would take tokens and all data in the clear; give --tls-cert and --tls-key, \
         or --allow-plaintext behind a proxy that has TLS"
    );
    // Each daemon takes a descriptor. Under a lower limit, the hub takes as many as it can.
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let mut settings = Settings::default();
    settings.audit_log = audit_log;
    settings.audit_failure = match audit_failure {
        AuditFailure::Refuse => hub::AuditFailure::Refuse,
        AuditFailure::Continue => hub::AuditFailure::Continue,
    };
    let hub = Hub::open(Store::for_user()?.hub_folder(), settings).await?;
    let (listener, address) = hub::bind(listen)?;
    // A hub whose stdout is closed must still serve.
    _ = writeln!(
        std::io::stdout(),
        "Listening on {address}. Admit a daemon with:\n  eip hub token NAME"
    );
    let stopping = async {
        while signals.next().await == SignalKind::hangup() {
            if let Some(tls) = &tls {
                tls.reload().await;
            }
        }
        hub.stop();
        std::future::pending().await
    };
    tokio::select! {
        served = hub.serve(listener, tls.clone()) => served?,
        () = stopping => {}
    }
    Ok(0)
}
