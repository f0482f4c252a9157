//! Which engine the `docker` command would use, and a connection to it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use eip_spec::shell_quoted;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::client_files::ClientFiles;
use crate::settings::{host_path, variable};
use crate::{Error, Result, piped, ssh};

const USUAL_HOST: &str = "unix:///var/run/docker.sock";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Backend {
    docker_host: Option<String>,
    docker_context: Option<String>,
}

pub(super) struct Endpoint {
    pub(super) host: String,
    /// The context that names it, if one does.
    pub(super) context: Option<String>,
    way: Way,
}

enum Way {
    Socket(PathBuf),
    Tcp {
        host: String,
        port: u16,
        tls: Option<TlsConnector>,
    },
    /// A program that passes its stdio on to the engine.
    Ssh(Vec<String>),
}

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

impl Backend {
    /// The engine that is used when no context is.
    pub(super) fn usual() -> Self {
        Self { docker_host: Some(USUAL_HOST.into()), docker_context: None }
    }

    /// Whether its engine is that of the current context, which may since have been another.
    pub(super) fn follows_a_context(&self) -> bool {
        self.docker_context.is_none()
            && Endpoint::choose(self, &ClientFiles::read()).is_ok_and(|it| it.context.is_some())
    }
}

impl Endpoint {
    pub(super) fn choose(backend: &Backend, files: &ClientFiles) -> Result<Self> {
        let (host, context) = match (backend.docker_host.clone(), backend.docker_context.clone()) {
            (Some(_), Some(_)) => {
                return Err(Error::spec(
                    "`backend`: give `docker_host` or `docker_context`, not both",
                ));
            }
            (None, None) if variable("DOCKER_HOST").is_none() => (
                None,
                variable("DOCKER_CONTEXT")
                    .map_or_else(|| files.current_context(), |it| Ok(Some(it)))?,
            ),
            given => given,
        };
        if let Some(name) = context.filter(|name| name != "default") {
            let context = files.context(&name)?;
            let way =
                Way::to(&context.host, context.certificates.as_deref(), context.skips_verifying);
            let way = way.map_err(|error| error.within(format_args!("Docker context {name}")))?;
            return Ok(Self { host: context.host, context: Some(name), way });
        }
        let host = host.or_else(|| variable("DOCKER_HOST")).unwrap_or(USUAL_HOST.into());
        let verifies = variable("DOCKER_TLS_VERIFY").is_some();
        let certificates =
            variable("DOCKER_CERT_PATH").map_or(Ok(files.folder.clone()), host_path)?;
        let skips_verifying = !verifies && variable("DOCKER_TLS").is_some();
        let way = Way::to(&host, verifies.then_some(&certificates), skips_verifying);
        let way = way.map_err(|error| error.within("the Docker host"))?;
        let host = match &way {
            Way::Socket(path) => format!("unix://{}", path.display()),
            _ => host,
        };
        Ok(Self { host, context: None, way })
    }

    /// What chooses it again, whichever context is current by then.
    pub(super) fn backend(&self) -> Backend {
        let docker_host = self.context.is_none().then(|| self.host.clone());
        Backend { docker_host, docker_context: self.context.clone() }
    }

    /// Only an engine on this machine has one.
    pub(super) fn socket(&self) -> Option<&Path> {
        match &self.way {
            Way::Socket(path) => Some(path),
            _ => None,
        }
    }

    pub(super) fn needs_login(&self) -> bool {
        matches!(self.way, Way::Ssh(_))
    }

    /// Whether a connection costs a handshake or a login.
    pub(super) fn is_slow_to_dial(&self) -> bool {
        matches!(self.way, Way::Ssh(_) | Way::Tcp { tls: Some(_), .. })
    }

    pub(super) async fn dial(&self) -> io::Result<Box<dyn Duplex>> {
        Ok(match &self.way {
            Way::Socket(path) => Box::new(UnixStream::connect(path).await?),
            Way::Ssh(argv) => Box::new(piped::start(argv).map_err(io::Error::other)?.joined()),
            Way::Tcp { host, port, tls } => {
                let stream = TcpStream::connect((&**host, *port)).await?;
                stream.set_nodelay(true)?;
                let Some(tls) = tls else { return Ok(Box::new(stream)) };
                let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
                Box::new(tls.connect(name, stream).await?)
            }
        })
    }
}

impl Way {
    fn to(host: &str, certificates: Option<&Path>, skips_verifying: bool) -> Result<Self> {
        let malformed = || Error::spec("must be unix://PATH, tcp://HOST:PORT or ssh://[USER@]HOST");
        match host.split_once("://").unwrap_or(("tcp", host)) {
            ("unix", path) => Ok(Self::Socket(host_path(path)?)),
            ("ssh", _) => {
                let (mut argv, socket) = ssh::words(host)?;
                let socket = socket.filter(|path| path != "/");
                let socket =
                    socket.map(|path| shell_quoted(&format!("--host=unix://{path}")) + " ");
                argv.push(format!("docker {}system dial-stdio", socket.unwrap_or_default()));
                Ok(Self::Ssh(argv))
            }
            ("tcp" | "http", _) if skips_verifying => Err(Error::unsupported(
                "has TLS that does not check the engine's certificate; give it a ca.pem, and turn the check on",
            )),
            ("tcp" | "http", address) => {
                let url = url::Url::parse(&format!("tcp://{address}")).ok();
                let url = url.filter(|url| {
                    url.authority() == address.trim_end_matches('/') && !address.contains('@')
                });
                let url = url.ok_or_else(malformed)?;
                Ok(Self::Tcp {
                    host: url.host_str().ok_or_else(malformed)?.trim_matches(['[', ']']).into(),
                    port: url.port().unwrap_or(if certificates.is_some() { 2376 } else { 2375 }),
                    tls: certificates.map(tls).transpose().map_err(Error::lacks)?,
                })
            }
            _ => Err(malformed()),
        }
    }
}

/// An authority of its own takes the place of the system's.
fn tls(folder: &Path) -> Result<TlsConnector, String> {
    let [authority, chain, key] = ["ca.pem", "cert.pem", "key.pem"].map(|name| folder.join(name));
    let mut config = if authority.exists() {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(eip_tls::read_certificates(&authority)?);
        eip_tls::trusting(roots)
    } else {
        eip_tls::client([]).map_err(|cause| cause.to_string())?
    };
    if chain.exists() || key.exists() {
        config.client_auth_cert_resolver = Arc::new(eip_tls::ClientCertificate::new(chain, key)?);
    }
    Ok(Arc::new(config).into())
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Docker at {}", self.host)?;
        self.context.iter().try_for_each(|name| write!(f, " (context {name})"))
    }
}
