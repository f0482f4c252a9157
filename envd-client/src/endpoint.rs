//! Where a daemon is, and how to prove that we may use it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::carrier::http::{self, Http, Site};
use crate::carrier::{Fault, Link, pipe};
use crate::{Credential, Error, Result};

pub(crate) const DEFAULT_RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) type Redial = Arc<dyn Fn() -> BoxFuture<'static, Result<Link, Fault>> + Send + Sync>;

/// A way to a daemon, for [`Device::connect`](crate::Device::connect). Making one does no I/O.
pub struct Endpoint {
    way: Way,
    http: http::Options,
    pub(crate) device_id: Option<String>,
    pub(crate) reconnect_timeout: Duration,
}

enum Way {
    Once(Box<dyn FnOnce() -> Result<Link> + Send>),
    Redial(Redial),
    Http(String, Credential),
}

impl Endpoint {
    fn new(way: Way) -> Self {
        Self {
            way,
            http: http::Options::default(),
            device_id: None,
            reconnect_timeout: DEFAULT_RECONNECT_TIMEOUT,
        }
    }

    pub(crate) fn redialling(redial: Redial) -> Self {
        Self::new(Way::Redial(redial))
    }

    /// Starts a daemon, and speaks to it on its stdin and stdout. It exits when the connection closes.
    pub fn stdio(command: std::process::Command) -> Self {
        Self::new(Way::Once(Box::new(|| pipe::spawn(command).map(Link::Framed))))
    }

    /// Speaks the stdio framing on a byte stream, such as the in-memory one of an engine.
    pub fn pipe(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        Self::new(Way::Once(Box::new(|| Ok(Link::Framed(pipe::over(stream))))))
    }

    /// Like [`Self::pipe`], and calls `connect` again whenever the stream breaks. An error of the
    /// kind `NotFound` says that the daemon is gone, and that trying again is of no use.
    pub fn reconnecting<F, S>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + 'static,
    {
        Self::redialling(Arc::new(move || {
            connect()
                .map_ok(|stream| Link::Framed(pipe::over(stream)))
                .map_err(|cause| {
                    let error = Error::Connection(format!("cannot connect: {cause}"));
                    if cause.kind() == io::ErrorKind::NotFound {
                        Fault::Refused(error)
                    } else {
                        Fault::Unsent(error)
                    }
                })
                .boxed()
        }))
    }

    /// A daemon that listens at `http://HOST:PORT` or `https://HOST:PORT`, or under a path of a proxy there.
    pub fn http(url: impl Into<String>, credential: impl Into<Credential>) -> Self {
        Self::new(Way::Http(url.into(), credential.into()))
    }

    /// Over HTTPS, trusts these PEM certificates beside the system's.
    #[must_use]
    pub fn trust(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.http.trusted_pem.push(pem.into());
        self
    }

    /// Over HTTPS, presents the certificate in these PEM files, which may be replaced meanwhile.
    #[must_use]
    pub fn client_certificate(
        mut self,
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.http.client_certificate = Some([chain.into(), key.into()]);
        self
    }

    /// Over HTTP, adds a header to each request, such as a proxy needs for its login.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.http.headers.push((name.into(), value.into()));
        self
    }

    /// Refuses to connect to any other Device.
    #[must_use]
    pub fn expect_device(mut self, id: impl Into<String>) -> Self {
        self.device_id = Some(id.into());
        self
    }

    /// How long a call goes on trying to reach a daemon that it has lost. The default is 30 seconds.
    #[must_use]
    pub fn reconnect_timeout(mut self, timeout: Duration) -> Self {
        self.reconnect_timeout = timeout;
        self
    }

    #[cfg(feature = "hub")]
    pub(crate) fn into_site(self) -> Result<Site> {
        match self.way {
            Way::Http(url, credential) => Site::new(&url, credential, self.http),
            _ => Err(Error::Invalid("a hub is reached by an http:// or https:// URL".into())),
        }
    }

    /// Makes the first connection. Also gives the way to make more, if there is one.
    pub(crate) async fn open(self) -> Result<(Link, Option<Redial>)> {
        match self.way {
            Way::Once(open) => Ok((open()?, None)),
            Way::Redial(redial) => Ok((redial().await?, Some(redial))),
            Way::Http(url, credential) => {
                let site = Arc::new(Site::new(&url, credential, self.http)?);
                let redial: Redial = Arc::new(move || {
                    let http = Http::new(site.clone());
                    std::future::ready(http.map(Link::Http).map_err(Fault::Refused)).boxed()
                });
                Ok((redial().await?, Some(redial)))
            }
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Endpoint").field("device_id", &self.device_id).finish_non_exhaustive()
    }
}
