//! The gateway that decides where a guest may connect, and keeps its secrets outside.
//!
//! A guest has no network of its own. Something inside catches each connection, and hands it to a [`Gateway`]
//! with the name and port that it was meant for. So what the gateway does not carry goes nowhere.
//!
//! | Module | Holds |
//! |---|---|
//! | `host`, `rules` | names and addresses, and the ones that an operator allows |
//! | `policy` | what one Session narrows those to, and its secrets |
//! | `names` | the guest's DNS, which gives each name a stand-in address |
//! | `gate`, `gateway` | what all Sessions share, and the way of one connection |
//! | `dial`, `proxy` | reaching a server, directly or through this machine's proxy |
//! | `hello`, `excuse` | what the guest says first, and its answer if the server cannot be reached |
//! | `intercept`, `response`, `mask` | HTTPS to a host that gets a secret |
//! | `trust` | the Session's authority, and the files that make a guest trust it |
//! | `journal` | the log of decisions, and what a person is told |

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod dial;
mod excuse;
mod gate;
mod gateway;
mod hello;
mod host;
mod intercept;
mod journal;
mod mask;
mod names;
mod policy;
mod proxy;
mod response;
mod rules;
mod trust;

pub use self::gate::{Gate, Settings};
pub use self::gateway::Gateway;
pub use self::host::Host;
#[doc(hidden)]
pub use self::mask::{Mask, Shape};
pub use self::names::Names;
pub use self::rules::{Loopback, Rules};
pub use self::trust::Trust;
