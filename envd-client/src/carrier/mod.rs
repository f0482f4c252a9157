//! One connection to a daemon. It moves messages and bytes, and knows no method.
//!
//! A link's futures are boxed. They are large and deep, and each crate that awaits an `async fn` compiles
//! it again, and proves again that it is `Send`.

pub(crate) mod framed;
pub(crate) mod http;
pub(crate) mod pipe;
pub(crate) mod pulse;
mod upload;

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use bytes::Bytes;
use eip_spec::envelope::{self, Id, Reply};
use eip_spec::frame::{Address, Message};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use serde_json::value::RawValue;

use self::framed::Framed;
use self::http::Http;
pub(crate) use self::upload::Upload;
use crate::{Error, Result, tasks};

/// The content of a transfer. An error in it aborts the transfer.
pub(crate) type Chunks = BoxStream<'static, Result<Bytes>>;

/// The largest chunk of an upload.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;

static NEXT_ID: AtomicI64 = AtomicI64::new(1);

#[derive(Debug)]
pub(crate) enum Link {
    Framed(Framed),
    Http(Http),
}

/// Why a request has no result, and what that says about sending it again.
#[derive(Debug)]
pub(crate) enum Fault {
    /// It did not reach the daemon, and another attempt may.
    Unsent(Error),
    /// It may have reached the daemon.
    Unanswered(Error),
    /// The daemon, or the way to it, said no.
    Refused(Error),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let (Fault::Unsent(error) | Fault::Unanswered(error) | Fault::Refused(error)) = fault;
        error
    }
}

impl Link {
    pub(crate) fn request<'a>(
        &'a self,
        method: &'a str,
        session: Option<&'a str>,
        params: &'a RawValue,
        max_bytes: u64,
    ) -> BoxFuture<'a, Result<Box<RawValue>, Fault>> {
        self.exchange(method, session, params, max_bytes).boxed()
    }

    async fn exchange(
        &self,
        method: &str,
        session: Option<&str>,
        params: &RawValue,
        max_bytes: u64,
    ) -> Result<Box<RawValue>, Fault> {
        let id = Id::Number(NEXT_ID.fetch_add(1, Relaxed));
        let text = envelope::request(&id, method, session, params);
        // On a framed carrier it would be fatal.
        if text.len() as u64 > max_bytes {
            let why = format!(
                "a request of {} bytes is over the Device's limit of {max_bytes} (max_request_bytes)",
                text.len()
            );
            return Err(Fault::Refused(Error::Invalid(why)));
        }
        let reply = match self {
            Self::Framed(framed) => framed.exchange(id.clone(), text).await?,
            // It is far larger than the other.
            Self::Http(http) => http.exchange(text).boxed().await?,
        };
        if reply.id != Some(id) {
            return Err(Fault::Unanswered(Error::protocol(
                "a reply has the id of another request",
            )));
        }
        reply.outcome.map_err(|error| Fault::Refused(error.into()))
    }

    /// For the next request, if that can be held up by other messages.
    pub(crate) fn watch(&self) -> Option<pulse::Watch> {
        match self {
            Self::Framed(framed) => Some(framed.pulse().watch(NEXT_ID.load(Relaxed))),
            Self::Http(_) => None,
        }
    }

    /// With `resume_at`, it is resumable, and gives what follows that offset. Dropping the chunks leaves
    /// the transfer to [`Self::reset`].
    pub(crate) fn download(
        &self,
        address: Address,
        resume_at: Option<u64>,
    ) -> BoxFuture<'_, Result<Chunks>> {
        Box::pin(async move {
            match (self, resume_at) {
                (Self::Framed(framed), _) => framed.download(address, resume_at).await,
                (Self::Http(http), Some(offset)) => Ok(http.download_pieces(address, offset)),
                (Self::Http(http), None) => http.download(&address).await,
            }
        })
    }

    /// Returns once the daemon has every byte.
    pub(crate) fn upload<'a>(
        &'a self,
        address: Address,
        upload: &'a mut Upload,
        is_resumable: bool,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            match self {
                Self::Framed(framed) => framed.upload(address, upload, is_resumable).await,
                Self::Http(http) if is_resumable => http.upload_pieces(&address, upload).await,
                Self::Http(http) => http.upload(&address, upload.take_source()).await,
            }
        })
    }

    /// Leaves a download before its end.
    pub(crate) fn reset(&self, address: Address) {
        match self {
            Self::Framed(framed) => framed.reset(&address),
            Self::Http(http) => {
                let http = http.clone();
                tasks::in_background(async move { http.reset(&address).await });
            }
        }
    }

    /// Shows the daemon for a while that this host is there, so that it learns when that ends.
    pub(crate) async fn hold(&self, session: &str) -> Result<(), Fault> {
        match self {
            // The connection itself shows it.
            Self::Framed(_) => std::future::pending().await,
            Self::Http(http) => http.hold(session).await,
        }
    }

    /// Why the connection is over, if it is. Over HTTP, it is only if it has been abandoned.
    pub(crate) fn loss(&self) -> Option<Error> {
        match self {
            Self::Framed(framed) => framed.loss(),
            Self::Http(http) => http.loss(),
        }
    }

    pub(crate) async fn lost(&self) {
        match self {
            Self::Framed(framed) => framed.lost().await,
            Self::Http(http) => http.lost().await,
        }
    }

    /// Ends the connection. Calls in flight get `cause`.
    pub(crate) fn abandon(&self, cause: &str) {
        match self {
            Self::Framed(framed) => framed.abandon(cause),
            Self::Http(http) => http.abandon(cause),
        }
    }

    /// Waits until an ended connection has been wound up, and its daemon has exited if it is our child.
    pub(crate) async fn finished(&self) {
        if let Self::Framed(framed) = self {
            framed.finished().await;
        }
    }
}

/// A reply that owns its result.
#[derive(Debug)]
pub(crate) struct OwnedReply {
    id: Option<Id>,
    outcome: Result<Box<RawValue>, eip_spec::Error>,
}

impl OwnedReply {
    fn parse(text: &str) -> Result<Self> {
        let Reply { id, outcome, .. } = Reply::parse(text).map_err(Error::protocol)?;
        Ok(Self { id, outcome: outcome.map(ToOwned::to_owned) })
    }
}

/// What a message costs while it waits.
pub(crate) fn weight(message: &Message) -> usize {
    const OVERHEAD_BYTES: usize = 256;
    OVERHEAD_BYTES
        + match message {
            Message::Control(text) => text.len(),
            Message::Data(frame) => frame.encoded_len(),
        }
}

/// No message or frame of a daemon may be larger. It bounds what a faulty one can cost us.
pub(crate) const MAX_MESSAGE_BYTES: usize = 256 << 20;
