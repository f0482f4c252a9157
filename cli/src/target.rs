//! From `--on` to an open Session.

use std::io::{IsTerminal, Write as _};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::serve::ListenerExt;
use eip_envd::{Config, Engine};
use envd_client::{Device, Endpoint, Host, Session, Token};

use crate::args::Target;
use crate::output::complain;

/// A daemon takes up to five seconds to end a Session's commands.
const CLOSE_PATIENCE: Duration = Duration::from_secs(6);

pub(crate) struct Connection {
    pub(crate) session: Session,
    /// For `local`.
    engine: Option<Engine>,
}

impl Connection {
    pub(crate) async fn open(target: &Target) -> Result<Self> {
        let mut engine = None;
        let device = match target.on.split_once(':') {
            None if target.on == "local" => {
                let engine =
                    engine.insert(Engine::start(Config::full_control().device_id("local"))?);
                Device::connect(Endpoint::pipe(engine.connect())).await?
            }
            Some(("http" | "https", _)) => Device::connect(http(target)?).await?,
            Some(("stdio", line)) => Device::connect(stdio(line)?).await?,
            Some(("listen", address)) => listen(target, address).await?,
            _ => bail!(
                "--on must be local, an http:// or https:// URL, \"stdio:PROGRAM ARGS\" or listen:ADDR"
            ),
        };
        Ok(Self { session: device.open_session().await?, engine })
    }

    pub(crate) async fn close(self) {
        // A lost daemon has been reported by whatever lost it, and the Session will expire.
        let closed = tokio::time::timeout(CLOSE_PATIENCE, self.session.close()).await;
        if let Ok(Err(error @ envd_client::Error::Remote(_))) = closed {
            complain(error);
        }
        self.session.device().close().await;
        if let Some(engine) = self.engine {
            _ = engine.shutdown().await;
        }
    }
}

fn token(target: &Target) -> Result<Token> {
    match (&target.token_file, std::env::var_os("EIP_TOKEN")) {
        (Some(path), _) => {
            let read = || anyhow::Ok(Token::from_bytes(&read_small(path)?)?);
            read().with_context(|| format!("token file {path:?}"))
        }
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
    let mut daemon = std::process::Command::new(program);
    // In a group of its own, so that Ctrl-C reaches the command through us, and spares the daemon.
    daemon.args(arguments).env_remove("EIP_TOKEN").process_group(0);
    Ok(Endpoint::stdio(daemon))
}

async fn listen(target: &Target, address: &str) -> Result<Device> {
    let address: SocketAddr = address.parse().map_err(|_| {
        anyhow!("listen: needs an IP address and a port, as in listen:127.0.0.1:7448")
    })?;
    ensure!(
        address.ip().is_loopback() || target.allow_plaintext,
        "listen:{address} would take the token and all data in the clear; add --allow-plaintext on a network that you trust"
    );
    let host = Host::new(token(target)?);
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))?;
    if address.port() == 0 || std::io::stderr().is_terminal() {
        _ = writeln!(std::io::stderr(), "Waiting for: envd dial ws://{}", listener.local_addr()?);
    }
    let app = axum::Router::new().fallback(host.route());
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::spawn(async { axum::serve(listener, app).await });
    Ok(host.wait_for_any().await)
}
