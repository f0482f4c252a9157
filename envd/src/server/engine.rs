//! The engine's public face.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::net::TcpListener;

use crate::base::tasks;
use crate::server::carrier;
use crate::server::device::Device;
use crate::{Config, Dial, Error, Gate, ServerTls};

/// One EIP Device. Serve it on any number of carriers.
///
/// It changes nothing process-wide: no signal handler, subreaper, working directory or umask. So it
/// relies on its host in four ways:
///
/// - Commands run under small helper processes, which start as the host's own executable and leave for
///   the engine before `main`. In a shared library, name an `envd` with [`Config::helper`].
/// - `SIGPIPE` must be ignored, as it is in a Rust program.
/// - Each live command takes up to six descriptors from the host's limit.
/// - A call on a filesystem that hangs keeps one of the runtime's blocking threads. The engine bounds
///   those for each Session, so give the runtime a `max_blocking_threads` of [`Engine::MAX_THREADS`].
///
/// Dropping the engine ends its Sessions without waiting for them.
#[derive(Debug)]
pub struct Engine {
    pub(crate) device: Arc<Device>,
}

impl Engine {
    /// More blocking threads than the default limits let all Sessions hold.
    pub const MAX_THREADS: usize = 8192;

    /// Checks `config`, claims the runtime directory, and tries the boundary if there is one.
    pub fn start(config: Config) -> Result<Self, Error> {
        Ok(Self { device: Device::start(config.resolve()?)? })
    }

    pub fn device_id(&self) -> &str {
        &self.device.settings().device_id
    }

    /// The in-memory carrier: a pipe that speaks the stdio framing.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn connect(&self) -> DuplexStream {
        let (near, far) = tokio::io::duplex(1 << 20);
        let (input, output) = tokio::io::split(far);
        tasks::spawn(self.serve_pipe(input, output).map(drop));
        near
    }

    /// Serves one connection in the stdio framing, until it ends. Its Sessions then wait out the
    /// disconnect grace, so that another connection can attach them.
    pub fn serve_pipe<R, W>(
        &self,
        input: R,
        output: W,
    ) -> impl Future<Output = Result<(), Error>> + use<R, W>
    where
        R: AsyncRead + Unpin,
        W: AsyncWrite + Unpin,
    {
        carrier::pipe::serve(self.device.clone(), input, output, carrier::pipe::AtEnd::KeepSessions)
    }

    /// Serves HTTP, or HTTPS with `tls`, until the engine shuts down. `gate` is usually a
    /// [`Token`](crate::Token).
    pub fn serve_http<G: Into<Gate>>(
        &self,
        listener: TcpListener,
        gate: G,
        tls: Option<ServerTls>,
    ) -> impl Future<Output = ()> + use<G> {
        carrier::http::serve(self.device.clone(), listener, gate.into(), tls)
    }

    /// Dials a host over WebSocket, and again whenever the connection is lost. It ends when the
    /// engine shuts down, or when the host refuses it: at once the first time, and later only after five
    /// minutes of that, with no Session left. A `wss://` URL goes by `HTTPS_PROXY` and `NO_PROXY`.
    pub fn dial(&self, dial: Dial) -> impl Future<Output = Result<(), Error>> + use<> {
        dial.serve(self.device.clone())
    }

    /// Closes every Session, and waits until their commands and files are gone.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let closed = self.close_sessions().await;
        closed.and(self.device.audit.as_ref().map_or(Ok(()), |audit| Ok(audit.finish()?)))
    }

    /// Boxed, so that the host's crate does not compile it again.
    fn close_sessions(&self) -> BoxFuture<'_, Result<(), Error>> {
        self.device.sessions.shutdown().boxed()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.device.sessions.stopping.cancel();
    }
}
