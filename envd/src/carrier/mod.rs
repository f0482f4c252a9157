//! Carriers move messages and frames between a peer and the Device. None of them knows a method.

pub(crate) mod http;
mod http_transfer;
mod link;
mod outbox;
pub(crate) mod pipe;
mod pulse;
mod tls;
pub(crate) mod websocket;

use std::path::Path;

use eip_spec::Token;

pub(crate) use self::link::{Incoming, Origin};
pub(crate) use self::outbox::{Outbox, Outgoing, outbox};
pub use self::tls::ServerTls;
pub use self::websocket::Dial;
use crate::Error;

pub(crate) fn read_token(path: &Path) -> Result<Token, Error> {
    let saved = read_setting_file(path, 16 << 10)
        .map_err(Error::during(format_args!("token file {path:?}")))?;
    Token::from_bytes(&saved).map_err(Error::during(format_args!("token file {path:?}")))
}

/// Reads a small regular file. A device or a FIFO, named by mistake, must not hang the start.
pub(crate) fn read_setting_file(path: &Path, most: u64) -> std::io::Result<Vec<u8>> {
    match std::fs::metadata(path)? {
        info if !info.is_file() => Err(std::io::Error::other("it is not a regular file")),
        info if info.len() > most => {
            Err(std::io::Error::other(format!("it is larger than {most} bytes")))
        }
        _ => std::fs::read(path),
    }
}
