//! Carriers move messages and frames between a peer and the Device. None of them knows a method.

mod backoff;
mod dial;
mod gate;
pub(crate) mod http;
mod http_piece;
mod http_transfer;
mod link;
pub(crate) mod outbound;
pub(crate) mod pipe;
mod pulse;
mod websocket;

use std::path::Path;

use eip_spec::Token;

pub use self::dial::Dial;
pub use self::gate::Gate;
use crate::Error;

pub(crate) fn read_token(path: &Path) -> Result<Token, Error> {
    eip_settings::read_token(path).map_err(Error::during(format_args!("token file {path:?}")))
}
