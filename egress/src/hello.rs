//! What a guest says first.

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::TcpStream;

use crate::journal::Refusal;

/// The start of a TLS connection.
pub(crate) struct Hello {
    pub(crate) server_name: Option<String>,
    pub(crate) protocols: Vec<Vec<u8>>,
}

/// Adds what it reads to `heard`. It gives `None` for another protocol, and for one where the server begins.
pub(crate) async fn read(
    guest: &mut (impl AsyncRead + Unpin),
    server: &TcpStream,
    heard: &mut Vec<u8>,
) -> Result<Option<Hello>, Refusal> {
    heard.reserve(4096);
    let mut greeting = [0];
    tokio::select! {
        read = guest.read_buf(heard) => { read.map_err(Refusal::failed)?; }
        _ = server.peek(&mut greeting) => {}
    }
    // Any kind of TLS record counts, since a server may pass over one that goes before the hello.
    if !matches!(heard.first(), Some(20..=24)) {
        return Ok(None);
    }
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
