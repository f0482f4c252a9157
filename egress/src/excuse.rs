//! Telling a command, in HTTP, why its server cannot be reached.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::hello::{self, Duplex};
use crate::response::{self, Fault};
use crate::trust::Authority;

/// A command that has said nothing by then is waiting for the server to begin.
const SILENCE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);
const HTTP_ONE: &[u8] = b"http/1.1";

/// Answers 502 with what was `told`, and tells whether it could. Inside TLS that takes an `authority`.
pub(crate) async fn give(
    guest: &mut impl Duplex,
    mut heard: Vec<u8>,
    name: &str,
    authority: Option<&Authority>,
    told: &str,
) -> bool {
    let giving = async {
        if heard.is_empty() {
            timeout(SILENCE, guest.read_buf(&mut heard)).await??;
        }
        let Ok(hello) = hello::tls(guest, &mut heard).await else { return Ok(false) };
        let Some(hello) = hello else { return answer(guest, heard, told).await };
        let protocol = hello.protocols.iter().map(Vec::as_slice).find(|it| *it == HTTP_ONE);
        let takes_http_one = protocol.is_some() || hello.protocols.is_empty();
        let Some(authority) = authority.filter(|_| takes_http_one) else { return Ok(false) };
        let acceptor = TlsAcceptor::from(authority.server(name, protocol)?);
        answer(&mut acceptor.accept(hello::again(heard, guest)).await?, Vec::new(), told).await
    };
    matches!(timeout(PATIENCE, giving).await, Ok(Ok(true)))
}

async fn answer(guest: &mut impl Duplex, mut heard: Vec<u8>, told: &str) -> Result<bool, Fault> {
    if hello::request(guest, &mut heard).await?.is_none() {
        return Ok(false);
    }
    let body = response::excuse(told);
    let head = "HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\nContent-Type: text/plain";
    guest
        .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await?;
    guest.shutdown().await?;
    // Closing with a part of the request unread would be a reset. How the guest ends does not matter.
    _ = tokio::io::copy(guest, &mut tokio::io::sink()).await;
    Ok(true)
}
