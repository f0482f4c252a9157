//! HTTP to an engine, over whatever its endpoint dials.

use std::sync::Arc;
use std::time::Duration;

use bollard::BollardRequest;
use bollard::errors::Error as Cause;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{HOST, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::endpoint::Endpoint;

/// Long enough for the requests of one entry. A connection that is older may have died unseen.
const REUSE_TIME: Duration = Duration::from_secs(5);

/// The library does not name the type of its bodies.
trait HasBody {
    type Body;
}

impl<B> HasBody for Request<B> {
    type Body = B;
}

type Sender = SendRequest<<BollardRequest as HasBody>::Body>;

pub(super) struct Transport {
    pub(super) endpoint: Endpoint,
    /// Each with the time of its last reply, whose body may still be coming.
    connections: Mutex<Vec<(Sender, Instant)>>,
}

impl Transport {
    pub(super) fn new(endpoint: Endpoint) -> Arc<Self> {
        Arc::new(Self { endpoint, connections: Mutex::default() })
    }

    pub(super) async fn send(
        self: Arc<Self>,
        mut request: BollardRequest,
    ) -> Result<Response<Incoming>, Cause> {
        if let Some(path) = request.uri().path_and_query().cloned() {
            *request.uri_mut() = path.into();
        }
        request.headers_mut().insert(HOST, HeaderValue::from_static("docker"));
        let mut sender = match self.idle_connection() {
            Some(sender) => sender,
            None => {
                let (sender, connection) =
                    handshake(TokioIo::new(self.endpoint.dial().await?)).await?;
                tokio::spawn(connection.with_upgrades());
                sender
            }
        };
        let response = sender.send_request(request).await?;
        if self.endpoint.is_slow_to_dial() {
            self.connections.lock().push((sender, Instant::now()));
            let transport = Arc::downgrade(&self);
            tokio::spawn(async move {
                tokio::time::sleep(REUSE_TIME).await;
                transport.upgrade().inspect(|transport| transport.drop_old_connections());
            });
        }
        Ok(response)
    }

    fn idle_connection(&self) -> Option<Sender> {
        self.drop_old_connections();
        let mut connections = self.connections.lock();
        let at = connections.iter().position(|(sender, _)| sender.is_ready())?;
        Some(connections.swap_remove(at).0)
    }

    fn drop_old_connections(&self) {
        self.connections.lock().retain(|(_, used)| used.elapsed() < REUSE_TIME);
    }
}
