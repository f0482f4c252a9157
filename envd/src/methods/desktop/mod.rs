//! The `computer.*` methods, on X11.
//!
//! `link` talks to the X server, and `xvfb` starts one. `screen` and `picture` look, `hands` posts the
//! events of `pointer`, `keys` and `typing`. `loans` finds a key for a character that has none, and `pace`
//! says when that key is free again.

mod clipboard;
mod hands;
mod keys;
mod link;
mod loans;
mod pace;
mod picture;
mod pointer;
mod screen;
mod typing;
mod xvfb;

use std::collections::VecDeque;
use std::sync::Arc;

use eip_spec::types::SecretText;
use eip_spec::{Error, ErrorType};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

pub(super) use self::clipboard::{read_clipboard, write_clipboard};
pub(super) use self::keys::press_keys;
use self::link::{Attempt, Display, Fault, Link};
pub(super) use self::pointer::{click, drag, move_to, scroll};
pub(super) use self::screen::{describe, observe, zoom};
pub(super) use self::typing::type_text;
use self::xvfb::Xvfb;
use super::{Common, Op};
use crate::base::Outcome;

/// What the Sessions of one process share.
#[derive(Debug, Default)]
pub(super) struct Desktop {
    display: Display,
    /// One action posts events at a time, so that a chord holds no key of another.
    turn: Arc<tokio::sync::Mutex<()>>,
    loans: Mutex<loans::Loans>,
    /// An X server starts afresh when its last client has left, and ours ends.
    _first: Option<Link>,
    _server: Option<Xvfb>,
}

/// What one Session has on the desktop.
#[derive(Debug, Default)]
pub(super) struct Seat {
    link: Option<Arc<Link>>,
    views: VecDeque<screen::View>,
    offer: Option<clipboard::Offer>,
}

impl Common {
    /// Starts the virtual screen if there is to be one, and checks that the desktop can be used.
    pub(crate) fn start_desktop(&mut self) -> Result<(), crate::Error> {
        if !self.settings.keys.computer_use {
            return Ok(());
        }
        let server = self.settings.virtual_screen.map(|size| Xvfb::start(size, &self.runtime));
        let server =
            server.transpose().map_err(|why| crate::Error::in_setting("virtual_screen", why))?;
        if let (Some(server), Some(execution)) = (&server, &mut self.settings.execution) {
            let variables =
                server.variables().map(|(name, value)| (name.into(), SecretText(value)));
            execution.environment.extend(variables);
        }
        let display = server.as_ref().map(Xvfb::display).unwrap_or_default();
        let first = Link::open(&display)
            .map_err(|fault| crate::Error::in_setting("computer_use", fault.0.message))?;
        self.desktop =
            Desktop { display, _first: Some(first), _server: server, ..Desktop::default() };
        Ok(())
    }
}

/// The Session's connection. One that is lost is not replaced, since another server would be another desktop.
fn link(op: &Op) -> Attempt<Arc<Link>> {
    if let Some(link) = &op.resources.seat.lock().link {
        return Ok(link.clone());
    }
    let display = &op.common().desktop.display;
    // The worker of another user has not got the virtual screen, and `DISPLAY` names a different one.
    if op.settings().virtual_screen.is_some() && matches!(display, Display::Inherited) {
        let why = "only the Sessions of the daemon's own user have the virtual screen";
        return Err(Error::new(ErrorType::Unsupported, why).into());
    }
    let link = Link::open(display)?;
    Ok(op.resources.seat.lock().link.get_or_insert(link.into()).clone())
}

/// A connection whose events nobody else takes.
fn own_link(op: &Op) -> Attempt<Link> {
    link(op)?.sync()?;
    Link::open(&op.common().desktop.display)
}

async fn take_turn(op: &Op) -> Outcome<OwnedMutexGuard<()>> {
    op.unless_interrupted(op.common().desktop.turn.clone().lock_owned()).await
}

fn invalid(field: &str, why: impl Into<String>) -> Error {
    Error::new(ErrorType::InvalidParams, why.into()).with_field(field)
}

fn conflict(field: &str, why: impl Into<String>) -> Fault {
    Error::new(ErrorType::Conflict, why.into()).with_field(field).into()
}

/// The most text that is typed at once, or put on the clipboard.
const MAX_TEXT_BYTES: usize = 16_384;
