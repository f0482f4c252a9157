//! The gateway of a container that has no network. It runs here, so no secret enters the container.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use eip_egress::{Gate, Gateway, Host, Settings};
use eip_spec::types::XPortCatch;
use envd_client::{ErrorType, Incoming, Listener, Session};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::provider::Outside;
use crate::{Egress, Error, Result};

const FOLDER: &str = "/tmp/.trust";
/// What the commands of another host need, while this one serves the container.
const VARIABLES: &str = "/tmp/.trust/variables.json";
const RETRY: Duration = Duration::from_secs(1);

/// One that has its policy and secrets, and no container yet.
pub(super) struct Prepared {
    gateway: Arc<Gateway>,
    ports: XPortCatch,
}

struct Shared {
    gateway: Arc<Gateway>,
    ports: XPortCatch,
    session: Session,
    /// It holds the ports. Unlike the host's own Session, it is never parked.
    catching: Session,
    variables: Mutex<BTreeMap<String, String>>,
    /// It is here while this host serves the container.
    watch: tokio::sync::Mutex<Option<Watch>>,
    closed: CancellationToken,
}

/// How much of what a listener has missed has been told.
struct Watch {
    listener: Listener,
    cursor: u64,
    refused: u64,
    unroutable: u64,
}

struct Serving {
    shared: Arc<Shared>,
    _closing: DropGuard,
}

pub(super) async fn prepare(egress: &Egress) -> Result<Prepared> {
    let [ca_file, log] = egress.paths()?;
    let settings = Settings {
        allow_hosts: egress.hosts_or_all(),
        resolve: egress.resolve.clone(),
        ca_file,
        log,
        record_only: egress.record_only,
        allow_secrets: !egress.secrets.is_empty(),
    };
    let gate = crate::blocking(move || Gate::new(&settings).map_err(Error::spec)).await?;
    let mut named = gate.rules().ports();
    named.extend([80, 443]);
    let mut ports = XPortCatch::new(named.into_iter().collect());
    for (range, port) in gate.rules().loopback() {
        if !range.contains(&Ipv4Addr::LOCALHOST) {
            let address = range.start();
            tracing::warn!(
                "a container cannot dial {address}; name it, with --allow-host NAME:{port} --resolve NAME={address}"
            );
        } else if !ports.loopback_ports.contains(&port) {
            ports.loopback_ports.push(port);
        }
    }
    let gateway = Gateway::open(gate, egress.policy()?).map_err(|it| Error::spec(it.message))?;
    Ok(Prepared { gateway, ports })
}

impl Prepared {
    /// A container has one network. If another host serves that, this one takes over when it leaves.
    pub(super) async fn serve(self, session: &Session) -> Result<Arc<dyn Outside>> {
        let shared = Arc::new(Shared {
            gateway: self.gateway,
            ports: self.ports,
            session: session.clone(),
            catching: session.device().open_session().await?,
            variables: Mutex::default(),
            watch: None.into(),
            closed: CancellationToken::new(),
        });
        let listener = shared.take_over().await?;
        if listener.is_none() {
            tracing::warn!(
                "another host serves the container's network, with its own rules and secrets, until it leaves"
            );
            // It may not have written them yet, and then it has no secret for our commands.
            let mut theirs = Vec::new();
            if let Ok(file) = session.open_file(VARIABLES).await {
                // What is cut short is no JSON.
                _ = file.take(1 << 20).read_to_end(&mut theirs).await;
            }
            shared.set_variables(serde_json::from_slice(&theirs).unwrap_or_default());
        }
        let _closing = shared.closed.clone().drop_guard();
        tokio::spawn(shared.closed.clone().run_until_cancelled_owned(shared.clone().run(listener)));
        Ok(Arc::new(Serving { shared, _closing }))
    }
}

impl Shared {
    /// `None` if the ports are taken.
    async fn take_over(&self) -> envd_client::Result<Option<Listener>> {
        let listener = match self.catching.catch(self.ports.clone()).await {
            Err(envd_client::Error::Remote(error))
                if error.kind() == ErrorType::Conflict && error.message.contains("port 53:") =>
            {
                return Ok(None);
            }
            listener => listener?,
        };
        let mut trust = self.gateway.trust(FOLDER)?;
        let secrets = self.gateway.status().secrets;
        trust.variables.extend(secrets.into_iter().map(|secret| (secret.env, secret.sentinel)));
        if !trust.files.is_empty() {
            self.catching.create_dir_all(FOLDER).await?;
            for (name, content) in trust.files {
                self.catching.write(format!("{FOLDER}/{name}"), content).await?;
            }
            self.catching.write(VARIABLES, serde_json::json!(trust.variables).to_string()).await?;
        }
        self.set_variables(trust.variables);
        let watch = Watch { listener: listener.clone(), cursor: 0, refused: 0, unroutable: 0 };
        *self.watch.lock().await = Some(watch);
        Ok(Some(listener))
    }

    /// The container's kernel refuses other ports and addresses, so the gateway hears of them only by asking.
    async fn tell_of_misses(&self) {
        let Some(watch) = &mut *self.watch.lock().await else { return };
        // A lost Session is told by the next call.
        let Ok(missed) = watch.listener.missed(watch.cursor).await else { return };
        for name in &missed.names {
            self.gateway.missed_name(name, missed.refused > watch.refused);
        }
        if missed.unroutable > watch.unroutable {
            self.gateway.missed_address();
        }
        (watch.cursor, watch.refused, watch.unroutable) =
            (missed.next_cursor, missed.refused, missed.unroutable);
    }

    fn set_variables(&self, variables: BTreeMap<String, String>) {
        variables.iter().for_each(|(name, value)| self.session.set_env(name, value));
        *self.variables.lock() = variables;
    }

    async fn run(self: Arc<Self>, mut listener: Option<Listener>) {
        let gateway = self.gateway.clone();
        let carry = move |Incoming { tunnel, name, port, .. }| {
            // The container may say anything, so this is checked as if a command had dialled it.
            let (gateway, host) =
                (gateway.clone(), name.as_deref().unwrap_or("127.0.0.1").parse::<Host>());
            async move {
                if let Ok(host) = host {
                    gateway.carry(tunnel, host, port).await;
                }
            }
        };
        loop {
            let error = match &listener {
                Some(listener) => Some(listener.serve(carry.clone()).await),
                None => self.take_over().await.map(|taken| listener = taken).err(),
            };
            match error {
                Some(error) if error.is_session_over() => return,
                Some(error) => tracing::debug!("the container has no network for now: {error}"),
                None if listener.is_some() => continue,
                None => {}
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

#[async_trait]
impl Outside for Serving {
    fn introduce(&self, session: &Session) {
        self.shared.variables.lock().iter().for_each(|(name, value)| session.set_env(name, value));
    }

    async fn notices(&self, cursor: u64) -> (Vec<String>, u64) {
        self.shared.tell_of_misses().await;
        self.shared.gateway.notices(cursor)
    }

    async fn close(&self) {
        self.shared.closed.cancel();
        // If it fails, the Session ends with its connection.
        _ = tokio::time::timeout(Duration::from_secs(5), self.shared.catching.close()).await;
    }
}
