//! What a guest says first.

use std::io::{self, Cursor};

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::journal::Refusal;

const MAX_HEAD_BYTES: usize = 32 << 10;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// The stream as it was before `heard` was read from it.
pub(crate) fn again<S: Duplex>(heard: Vec<u8>, stream: S) -> impl Duplex {
    let (input, output) = tokio::io::split(stream);
    tokio::io::join(Cursor::new(heard).chain(input), output)
}

/// The start of an HTTP/1 request.
#[derive(PartialEq)]
pub(crate) enum Request {
    Ordinary,
    /// It asks to go on in another protocol.
    Upgrade,
}

/// Adds what it reads to `heard`. It gives `None` for another protocol.
pub(crate) async fn request(
    guest: &mut impl Duplex,
    heard: &mut Vec<u8>,
) -> io::Result<Option<Request>> {
    loop {
        let mut fields = [httparse::EMPTY_HEADER; 100];
        let mut head = httparse::Request::new(&mut fields);
        match head.parse(heard) {
            Ok(httparse::Status::Complete(_)) => {
                let upgrades =
                    head.headers.iter().any(|it| it.name.eq_ignore_ascii_case("upgrade"));
                return Ok(Some(if upgrades { Request::Upgrade } else { Request::Ordinary }));
            }
            Ok(httparse::Status::Partial) if heard.len() < MAX_HEAD_BYTES => heard.reserve(4096),
            _ => return Ok(None),
        }
        if guest.read_buf(heard).await? == 0 {
            return Ok(None);
        }
    }
}

/// The start of a TLS connection.
pub(crate) struct Hello {
    pub(crate) server_name: Option<String>,
    pub(crate) protocols: Vec<Vec<u8>>,
}

/// Goes on from what has been `heard`, and adds to that. It gives `None` for another protocol.
pub(crate) async fn tls(
    guest: &mut impl Duplex,
    heard: &mut Vec<u8>,
) -> Result<Option<Hello>, Refusal> {
    // Any kind of TLS record counts, since a server may pass over one that goes before the hello.
    if !matches!(heard.first(), Some(20..=24)) {
        return Ok(None);
    }
    heard.reserve(4096);
    let unreadable = || Refusal::Blocked("the command's TLS hello cannot be read".into());
    let (mut acceptor, mut taken) = (Acceptor::default(), 0);
    loop {
        if taken == heard.len() && guest.read_buf(heard).await.map_err(Refusal::failed)? == 0 {
            return Err(unreadable());
        }
        // It refuses a hello of more than 64 KiB.
        let read = acceptor.read_tls(&mut &heard[taken..]).ok().filter(|&read| read > 0);
        taken += read.filter(|_| taken < 1 << 17).ok_or_else(unreadable)?;
        if let Some(accepted) = acceptor.accept().map_err(|_| unreadable())? {
            let hello = accepted.client_hello();
            return Ok(Some(Hello {
                server_name: hello.server_name().and_then(|name| crate::host::name(name).ok()),
                protocols: hello.alpn().into_iter().flatten().map(Vec::from).collect(),
            }));
        }
    }
}
