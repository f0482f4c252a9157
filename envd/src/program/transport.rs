//! Which carrier the program serves, from a subcommand or from `A13N_ENVD_TRANSPORT`.

use std::ffi::OsStr;
use std::io::Write as _;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use eip_serving::listener::bind;
use tokio::signal::unix::SignalKind;

use super::args::{DialArgs, Mode, ServeArgs, TOKEN_OVERLAP_SECONDS};
use super::connect::Connect;
use super::folders::Folder;
use super::layers::user_state_directory;
use super::variables::{Variables, invalid};
use crate::base::tasks;
use crate::server::carrier::pipe::{self, AtEnd};
use crate::{Config, Dial, Engine, Error, Gate, ServerTls, Token, TokenHash, config, sys};

pub(super) enum Transport {
    Stdio,
    Http(Listener),
    /// With the address of its health check.
    Dial(Dial, Option<SocketAddr>),
    Connect(Box<Connect>, Option<SocketAddr>),
    /// The folders that hold its sockets.
    Resident(Vec<PathBuf>),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Start,
    /// Nothing is written.
    Check,
}

pub(super) struct Listener {
    address: SocketAddr,
    gate: Gate,
    tls: Option<ServerTls>,
    secret_files: Vec<PathBuf>,
    /// Present if a person is to be told how to connect.
    advertised_token: Option<TokenSource>,
}

enum TokenSource {
    File(PathBuf),
    Variable,
    /// The daemon has only its hash.
    Elsewhere,
}

impl Transport {
    /// `token` is what the variable `EIP_TOKEN` held.
    pub(super) fn choose(
        mode: Option<&Mode>,
        config: &Config,
        token: Option<&OsStr>,
        variables: &mut Variables,
        purpose: Purpose,
    ) -> Result<Self, Error> {
        match mode {
            Some(Mode::Stdio) => Ok(Self::Stdio),
            Some(Mode::Resident { folders, .. }) => Ok(Self::Resident(folders.clone())),
            Some(
                Mode::Attach(_)
                | Mode::Idle { .. }
                | Mode::Hold { .. }
                | Mode::StandBy
                | Mode::Tidy
                | Mode::Isolation(_)
                | Mode::Check { .. }
                | Mode::Health { .. },
            ) => Err(Error("this mode runs no engine".into())),
            Some(Mode::Serve(args)) => Listener::from_args(args, token, purpose).map(Self::Http),
            Some(Mode::Dial(args)) => {
                Ok(Self::Dial(dial_from_args(args, token)?, args.health_listen))
            }
            Some(Mode::Connect(args)) => {
                let instance = config.state_directory().expect("`connect` always has one");
                Ok(Self::Connect(
                    Connect::new(args, instance, config.name())?.into(),
                    args.health_listen,
                ))
            }
            None => match variables.take("TRANSPORT").as_deref() {
                None | Some("stdio") => Ok(Self::Stdio),
                Some("http") => Listener::from_variables(variables).map(Self::Http),
                Some("reverse_websocket") => Ok(Self::Dial(dial_from_variables(variables)?, None)),
                Some(_) => Err(invalid("TRANSPORT", "must be stdio, http or reverse_websocket")),
            },
        }
    }

    pub(super) fn secret_files(&self) -> Vec<PathBuf> {
        match self {
            Self::Stdio => Vec::new(),
            Self::Http(listener) => listener.secret_files.clone(),
            Self::Dial(dial, _) => Vec::from_iter(dial.token_file()),
            Self::Connect(connect, _) => connect.secret_files(),
            Self::Resident(folders) => folders.clone(),
        }
    }

    /// A listener has read its files already.
    pub(super) fn check(&self) -> Result<(), Error> {
        if let Self::Dial(dial, _) = self { dial.check() } else { Ok(()) }
    }

    pub(super) async fn serve(self, engine: &Engine) -> Result<(), Error> {
        match self {
            Self::Stdio => {
                let input = sys::stdin().map_err(Error::during("cannot use stdin"))?;
                let output = sys::stdout().map_err(Error::during("cannot use stdout"))?;
                pipe::serve(engine.device.clone(), input, output, AtEnd::Stop).await
            }
            Self::Http(listener) => listener.serve(engine).await,
            Self::Dial(dial, health) => serve_dial(engine, dial, health).await,
            Self::Connect(connect, health) => match connect.into_dial(engine).await? {
                Some(dial) => serve_dial(engine, dial, health).await,
                None => Ok(()),
            },
            Self::Resident(folders) => {
                super::resident::serve(engine, folders.into_iter().map(Folder))
                    .await
                    .map_err(Error::during("cannot take connections"))
            }
        }
    }
}

async fn serve_dial(engine: &Engine, dial: Dial, health: Option<SocketAddr>) -> Result<(), Error> {
    let checked = dial.clone();
    on_hangup(move || {
        match checked.check() {
            Ok(()) => tracing::info!(
                "the next connection takes the token and certificates as they are now"
            ),
            Err(error) => tracing::warn!(%error, "what was read earlier stays in use"),
        }
        std::future::ready(())
    })?;
    if let Some(address) = health {
        let (listener, address) = bind(address)?;
        tracing::info!(%address, "answering health checks");
        tasks::spawn(engine.serve_http(listener, Gate::shut(), None));
    }
    engine.dial(dial).await
}

impl Listener {
    fn from_args(args: &ServeArgs, token: Option<&OsStr>, purpose: Purpose) -> Result<Self, Error> {
        let tls = args.tls_cert.as_ref().zip(args.tls_key.as_ref());
        let tls = tls.map(|(chain, key)| ServerTls::from_pem_files(chain, key)).transpose()?;
        let tls = match (tls, &args.tls_client_ca) {
            (Some(tls), Some(authorities)) => Some(tls.require_client_certificate(authorities)?),
            (tls, _) => tls,
        };
        let address = args.listen;
        if tls.is_none() && !address.ip().is_loopback() && !args.allow_plaintext {
            return Err(Error(format!(
                "--listen {address} would send the token and all data in the clear; \
                 give --tls-cert and --tls-key, or --allow-plaintext on a network that you trust"
            )));
        }
        let (gate, source) = gate_from_args(args, token, purpose)?;
        let mut secret_files = Vec::from_iter(args.tls_key.clone());
        // A command that could change one of these could let anyone in.
        secret_files.extend(
            [&args.token_sha256_file, &args.tokens, &args.tls_client_ca]
                .into_iter()
                .flatten()
                .cloned(),
        );
        if let TokenSource::File(path) = &source {
            secret_files.push(path.clone());
        }
        Ok(Self { address, gate, tls, secret_files, advertised_token: Some(source) })
    }

    fn from_variables(variables: &mut Variables) -> Result<Self, Error> {
        const SCOPE: &str = "HTTP_PLAINTEXT_SCOPE";
        let address: SocketAddr = (variables.require("HTTP_BIND")?.parse())
            .map_err(|_| invalid("HTTP_BIND", "must be a numeric IP address and a port"))?;
        let token_file = variables.require_path("HTTP_CREDENTIAL_FILE")?;
        let gate = Gate::from_token_file(&token_file, seconds(TOKEN_OVERLAP_SECONDS))?;
        let (chain, key) =
            (variables.path("HTTP_TLS_CERT_FILE")?, variables.path("HTTP_TLS_KEY_FILE")?);
        let secret_files = key.iter().cloned().chain([token_file]).collect();
        let tls = match (chain, key, variables.take(SCOPE).as_deref()) {
            (Some(chain), Some(key), None) => Some(ServerTls::from_pem_files(chain, key)?),
            (Some(_), Some(_), Some(_)) => return Err(invalid(SCOPE, "does not go with TLS")),
            (Some(_), None, _) => {
                return Err(invalid("HTTP_TLS_KEY_FILE", "must go with the certificate"));
            }
            (None, Some(_), _) => {
                return Err(invalid("HTTP_TLS_CERT_FILE", "must go with the key"));
            }
            (None, None, Some("provider_private_link")) => None,
            (None, None, Some("loopback")) if address.ip().is_loopback() => None,
            (None, None, Some("loopback")) => {
                return Err(invalid(SCOPE, format_args!("{address} is not loopback")));
            }
            (None, None, _) => {
                return Err(invalid(
                    SCOPE,
                    "must be loopback or provider_private_link, unless there is TLS",
                ));
            }
        };
        Ok(Self { address, gate, tls, secret_files, advertised_token: None })
    }

    async fn serve(self, engine: &Engine) -> Result<(), Error> {
        let (gate, tls) = (self.gate.clone(), self.tls.clone());
        on_hangup(move || {
            let (gate, tls) = (gate.clone(), tls.clone());
            async move {
                gate.reload().await;
                if let Some(tls) = tls {
                    tls.reload().await;
                }
                tracing::info!(
                    "the reload of tokens and certificates is over; other settings need a restart"
                );
            }
        })?;
        let (listener, mut address) = bind(self.address)?;
        match &self.advertised_token {
            Some(source) => {
                let listening = address;
                if address.ip().is_unspecified() {
                    address.set_ip(Ipv4Addr::LOCALHOST.into());
                }
                let scheme = if self.tls.is_some() { "https" } else { "http" };
                let url = eip_spec::shell_quoted(&format!("{scheme}://{address}"));
                let advice = match source {
                    TokenSource::File(path) => {
                        let path = eip_spec::shell_quoted(&path.to_string_lossy());
                        format!("Connect with:\n  eip --on {url} --token-file {path} info")
                    }
                    TokenSource::Variable => {
                        format!("Connect, with the same EIP_TOKEN:\n  eip --on {url} info")
                    }
                    TokenSource::Elsewhere => {
                        format!("Connect, with the token in EIP_TOKEN:\n  eip --on {url} info")
                    }
                };
                // A daemon whose stdout is closed must still serve.
                _ = writeln!(std::io::stdout(), "Listening on {listening}. {advice}");
            }
            None => tracing::info!(%address, "listening"),
        }
        engine.serve_http(listener, self.gate, self.tls).await;
        Ok(())
    }
}

fn on_hangup<F: Future<Output = ()> + Send>(
    reload: impl Fn() -> F + Send + 'static,
) -> Result<(), Error> {
    let mut hangups = super::listen_for(SignalKind::hangup())?;
    tasks::spawn(async move {
        while hangups.recv().await.is_some() {
            reload().await;
        }
    });
    Ok(())
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// A line for [`Config::lacks`](crate::Config::lacks), if a token is to be made and cannot be kept.
pub(super) fn lack(mode: Option<&Mode>, token: Option<&OsStr>) -> Option<String> {
    let Some(Mode::Serve(args)) = mode else { return None };
    let files = [&args.token_file, &args.token_sha256_file, &args.tokens];
    let is_given =
        token.is_some() || args.token_sha256.is_some() || files.iter().any(|it| it.is_some());
    let path = user_state_directory().ok()?.join("token");
    let purpose = "for a new token; or give --token-file, --token-sha256 or --tokens";
    config::lack(&path, purpose).filter(|_| !is_given && !path.exists())
}

fn gate_from_args(
    args: &ServeArgs,
    token: Option<&OsStr>,
    purpose: Purpose,
) -> Result<(Gate, TokenSource), Error> {
    // Clap would quote a mistaken value, which may be the token itself.
    if let Some(hash) = &args.token_sha256 {
        let hash: TokenHash = hash.parse().map_err(Error::during("--token-sha256"))?;
        return Ok((hash.into(), TokenSource::Elsewhere));
    }
    if let Some(path) = &args.token_sha256_file {
        return Ok((Gate::from_hash_file(path)?, TokenSource::Elsewhere));
    }
    if let Some(path) = &args.tokens {
        return Ok((Gate::from_named_tokens(path)?, TokenSource::Elsewhere));
    }
    let path = match (&args.token_file, token) {
        (Some(path), _) => std::path::absolute(path).map_err(Error::during("--token-file"))?,
        (None, Some(token)) => return Ok((parse_token(token)?.into(), TokenSource::Variable)),
        (None, None) => {
            let path = user_state_directory()?.join("token");
            if purpose == Purpose::Check && !path.exists() {
                return Ok((Gate::shut(), TokenSource::File(path)));
            }
            config::read_or_create(&path, || {
                crate::sys::random_name() + &crate::sys::random_name()
            })
            .map_err(Error::during(format_args!("cannot keep a token in {path:?}")))?;
            path
        }
    };
    Ok((Gate::from_token_file(&path, seconds(args.token_overlap))?, TokenSource::File(path)))
}

fn parse_token(variable: &OsStr) -> Result<Token, Error> {
    Token::from_bytes(variable.as_encoded_bytes()).map_err(Error::during("variable EIP_TOKEN"))
}

fn dial_from_args(args: &DialArgs, token: Option<&OsStr>) -> Result<Dial, Error> {
    let dial = match (&args.token_file, token) {
        (Some(path), _) => Dial::with_token_file(&args.url, path)?,
        (None, Some(token)) => Dial::new(&args.url, parse_token(token)?)?,
        (None, None) => {
            return Err(Error(
                "the host's token is needed: give --token-file, or set EIP_TOKEN".into(),
            ));
        }
    };
    Ok(args.ca_file.iter().fold(dial, Dial::ca_file))
}

fn dial_from_variables(variables: &mut Variables) -> Result<Dial, Error> {
    let url = variables.require("REVERSE_WS_URL")?;
    let dial = Dial::with_token_file(&url, variables.require_path("REVERSE_WS_CREDENTIAL_FILE")?)
        .map_err(|cause| invalid("REVERSE_WS_URL", cause))?;
    Ok(variables.path("REVERSE_WS_CA_FILE")?.into_iter().fold(dial, Dial::ca_file))
}
