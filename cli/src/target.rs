//! From `--on` to an open Session.

use std::convert::Infallible;
use std::io::{IsTerminal, Write as _};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::serve::ListenerExt;
use eip_envd::Engine;
use eip_providers::{Arrival, Catalog, Entered, Options, Spec};
use envd_client::tools::Toolbox;
use envd_client::{Device, Endpoint, Entry, Host, Session, Token};

use crate::args::Target;
use crate::named::Named;
use crate::output::complain;
use crate::throwaway::Throwaway;

/// A daemon takes up to five seconds to end a Session's commands.
const CLOSE_PATIENCE: Duration = Duration::from_secs(6);

pub(crate) struct Connection {
    pub(crate) session: Session,
    /// Whether a command can outlive `eip` here, if the daemon allows.
    pub(crate) may_last: bool,
    /// What a named environment tells a model of itself.
    pub(crate) docs: String,
    /// Whether `eip` started the daemon or its place, so that connecting again is not enough.
    pub(crate) is_entered: bool,
    /// It may have gone on to a later Session.
    pub(crate) toolbox: Option<Arc<Toolbox>>,
    owner: Owner,
}

/// What stands behind the Session.
enum Owner {
    Nobody,
    Engine(Engine),
    Provider(Box<Entered>),
}

impl Connection {
    pub(crate) async fn open(target: &Target, throwaway: &mut Throwaway) -> Result<Self> {
        let connection = Self::find(target, throwaway).await?;
        connection.session.end_with_host();
        Ok(connection)
    }

    /// Takes the place of a connection whose daemon is gone.
    pub(crate) async fn enter_again(
        &mut self,
        target: &Target,
        throwaway: &mut Throwaway,
    ) -> Result<Entry> {
        let next = Self { toolbox: self.toolbox.clone(), ..Self::open(target, throwaway).await? };
        let has_lost_files = matches!(&next.owner, Owner::Provider(entered)
            if matches!(entered.arrival(), Arrival::Created | Arrival::Replaced));
        // Dropping the last one lets go of it in the background.
        *self = next;
        Ok(Entry { session: self.session.clone(), has_lost_files })
    }

    async fn find(target: &Target, throwaway: &mut Throwaway) -> Result<Self> {
        if target.on != "local" && !target.on.contains(':') {
            let named = Named::find(&target.on, target)?;
            return Ok(Self {
                docs: named.definition.docs(),
                ..Self::within(named.enter(None).await?, true)
            });
        }
        ensure!(
            target.image.is_none() && target.url.is_none(),
            "--image and --url are for a named environment"
        );
        let patience = target.start_timeout.unwrap_or(Duration::MAX);
        let connection =
            (tokio::time::timeout(patience, Self::reach(target, throwaway)).await)
                .map_err(|_| anyhow!("the environment was not ready within {patience:?}"))??;
        target.variables.iter().for_each(|(name, value)| connection.session.set_env(name, value));
        Ok(connection)
    }

    async fn reach(target: &Target, throwaway: &mut Throwaway) -> Result<Self> {
        let mut owner = Owner::Nobody;
        let device = match target.on.split_once(':') {
            None => {
                let engine = crate::local::start(target)?;
                let endpoint = Endpoint::pipe(engine.connect());
                owner = Owner::Engine(engine);
                Device::connect(endpoint).await?
            }
            Some(("ssh", _)) => {
                let spec = Spec::new("command", serde_json::json!({ "ssh": target.on }))?;
                let environment = Catalog::builtin().environment(&spec, Options::new("ssh"))?;
                return Ok(Self::within(environment.enter().await?, true));
            }
            Some(("docker", image)) => {
                return Ok(Self::within(throwaway.enter(image).await?, false));
            }
            Some(("http" | "https", _)) => Device::connect(http(target)?).await?,
            Some(("stdio", line)) => Device::connect(stdio(line)?).await?,
            Some(("listen", address)) => {
                listen(target, address, token(target)?).await?.wait_for_any().await
            }
            _ => bail!(
                "--on must be local, a name, docker:IMAGE, ssh://HOST, an http(s):// URL, \"stdio:PROGRAM ARGS\" or listen:ADDR"
            ),
        };
        Ok(Self {
            session: device.open_session().await?,
            may_last: true,
            docs: String::new(),
            is_entered: target.on.starts_with("stdio:"),
            toolbox: None,
            owner,
        })
    }

    fn within(entered: Entered, may_last: bool) -> Self {
        Self {
            session: entered.session().clone(),
            may_last,
            docs: String::new(),
            is_entered: true,
            toolbox: None,
            owner: Owner::Provider(entered.into()),
        }
    }

    /// Keeps a sandbox from expiring under a long command.
    pub(crate) async fn stay_alive(&self) -> Infallible {
        if let Owner::Provider(entered) = &self.owner {
            let Err(error) = entered.stay_alive().await;
            complain(format_args!("the environment may expire: {error}"));
        }
        std::future::pending().await
    }

    /// Ends all that was started, unless it was detached.
    pub(crate) async fn close(self) {
        // A lost daemon has been reported by whatever lost it, and the Session will expire.
        let session = self.toolbox.map_or(self.session, |toolbox| toolbox.session());
        if !session.is_detached()
            && let Ok(Err(error @ envd_client::Error::Remote(_))) =
                tokio::time::timeout(CLOSE_PATIENCE, session.close()).await
        {
            complain(error);
        }
        match self.owner {
            Owner::Nobody => session.device().close().await,
            Owner::Engine(engine) => {
                session.device().close().await;
                _ = engine.shutdown().await;
            }
            Owner::Provider(entered) => entered.close().await.unwrap_or_else(complain),
        }
    }
}

pub(crate) fn read_token(path: &Path) -> Result<Token> {
    let read = || anyhow::Ok(eip_settings::decode(&read_small(path)?)?.parse::<Token>()?);
    read().with_context(|| format!("token file {path:?}"))
}

pub(crate) fn token(target: &Target) -> Result<Token> {
    match (&target.token_file, std::env::var_os("EIP_TOKEN")) {
        (Some(path), _) => read_token(path),
        (None, Some(token)) => {
            Token::from_bytes(token.as_encoded_bytes()).context("variable EIP_TOKEN")
        }
        (None, None) => bail!("this target needs a token: give --token-file, or set EIP_TOKEN"),
    }
}

/// It may be a pipe, as from `<(pass show token)`, but not one without end.
fn read_small(path: &Path) -> std::io::Result<Vec<u8>> {
    use std::io::Read;
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(16 << 20).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn http(target: &Target) -> Result<Endpoint> {
    let endpoint = Endpoint::http(&target.on, token(target)?);
    Ok(match &target.ca_file {
        Some(path) => {
            endpoint.trust(read_small(path).with_context(|| format!("--ca-file {path:?}"))?)
        }
        None => endpoint,
    })
}

fn stdio(line: &str) -> Result<Endpoint> {
    let words = shlex::split(line).context("stdio: has a quote that is not closed")?;
    let (program, arguments) =
        words.split_first().context("stdio: needs a program, as in \"stdio:envd stdio\"")?;
    let mut daemon = std::process::Command::new(eip_settings::expand_home(program)?);
    // In a group of its own, so that Ctrl-C reaches the command through us, and spares the daemon.
    daemon.args(arguments).env_remove("EIP_TOKEN").process_group(0);
    Ok(Endpoint::stdio(daemon))
}

pub(crate) async fn listen(target: &Target, address: &str, token: Token) -> Result<Host> {
    let address: SocketAddr = address.parse().map_err(|_| {
        anyhow!("listen: needs an IP address and a port, as in listen:127.0.0.1:7448")
    })?;
    ensure!(
        address.ip().is_loopback() || target.allow_plaintext,
        "listen:{address} would take the token and all data in the clear; add --allow-plaintext on a network that you trust"
    );
    let host = Host::new(token);
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    if address.port() == 0 || std::io::stderr().is_terminal() {
        _ = writeln!(std::io::stderr(), "Waiting for: envd dial ws://{}", listener.local_addr()?);
    }
    let app = axum::Router::new().fallback(host.route());
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::spawn(async { axum::serve(listener, app).await });
    Ok(host)
}
