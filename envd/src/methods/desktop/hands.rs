//! Posts the events of one action, and lets go of all that it has pressed, however it ends.

use eip_spec::ErrorType;
use eip_spec::types::{ComputerActionResult, Effect, ReceiptOutcome, ReceiptStage};
use x11rb::connection::Connection;
use x11rb::errors::ReplyError;
use x11rb::protocol::Event;
use x11rb::protocol::xproto::{self, Keycode};
use x11rb::protocol::xtest::ConnectionExt as _;

use super::link::{Attempt, Link};
use super::{link, take_turn};
use crate::base::Outcome;
use crate::base::threads::blocking;
use crate::methods::Op;

#[derive(Clone, Copy)]
pub(super) enum Switch {
    Key(Keycode),
    Button(u8),
}

pub(super) struct Hands<'a> {
    pub(super) op: &'a Op,
    pub(super) link: &'a Link,
    /// In the order of their pressing.
    held: Vec<Switch>,
    has_posted: bool,
}

/// An error says that nothing was posted. After the first event, the result says how far it came.
pub(super) async fn act(
    op: Op,
    action: impl FnOnce(&mut Hands) -> Attempt<()> + Send + 'static,
) -> Outcome<ComputerActionResult> {
    let turn = take_turn(&op).await?;
    blocking(move || {
        let (_turn, link) = (turn, link(&op)?);
        let mut hands = Hands { op: &op, link: &link, held: Vec::new(), has_posted: false };
        let done = action(&mut hands);
        hands.finish(done)
    })
    .await
}

impl Hands<'_> {
    pub(super) fn move_to(&mut self, place: [i16; 2]) -> Attempt<()> {
        self.op.check()?;
        self.post(xproto::MOTION_NOTIFY_EVENT, 0, place)?;
        self.confirm()
    }

    pub(super) fn press(&mut self, switches: &[Switch]) -> Attempt<()> {
        self.op.check()?;
        for &switch in switches {
            self.held.push(switch);
            match switch {
                Switch::Key(key) => self.post(xproto::KEY_PRESS_EVENT, key, [0; 2])?,
                Switch::Button(button) => self.post(xproto::BUTTON_PRESS_EVENT, button, [0; 2])?,
            }
        }
        Ok(())
    }

    /// Presses and releases in one write, so that no key is down long enough to repeat.
    pub(super) fn tap(&mut self, switches: &[Switch]) -> Attempt<()> {
        self.press(switches)?;
        self.let_go()
    }

    fn let_go(&mut self) -> Attempt<()> {
        while let Some(switch) = self.held.pop() {
            match switch {
                Switch::Key(key) => self.post(xproto::KEY_RELEASE_EVENT, key, [0; 2])?,
                Switch::Button(button) => {
                    self.post(xproto::BUTTON_RELEASE_EVENT, button, [0; 2])?
                }
            }
        }
        self.confirm()
    }

    fn post(&mut self, kind: u8, detail: u8, [x, y]: [i16; 2]) -> Attempt<()> {
        self.has_posted = true;
        self.link.xtest_fake_input(kind, detail, x11rb::CURRENT_TIME, self.link.root(), x, y, 0)?;
        Ok(())
    }

    /// Waits until the server has taken every event. A refusal comes as an event of its own.
    pub(super) fn confirm(&self) -> Attempt<()> {
        self.link.sync()?;
        while let Some(event) = self.link.poll_for_event()? {
            if let Event::Error(refusal) = event {
                return Err(ReplyError::from(refusal).into());
            }
        }
        Ok(())
    }

    fn finish(mut self, done: Attempt<()>) -> Outcome<ComputerActionResult> {
        use {ReceiptOutcome as Outcome, ReceiptStage as Stage};
        let stopped_by = match done {
            Err(fault) if !self.has_posted => return Err(fault.into()),
            done => done.err().map(|fault| fault.0),
        };
        let is_clean = self.let_go().is_ok();
        let (effect, stage, outcome) = match stopped_by.as_ref().map(eip_spec::Error::kind) {
            _ if !is_clean => (Effect::Unknown, Stage::Unknown, Outcome::Unknown),
            None => (Effect::Executed, Stage::Completed, Outcome::Succeeded),
            Some(ErrorType::Timeout) => (Effect::Partial, Stage::Completed, Outcome::TimedOut),
            Some(ErrorType::Cancelled) => (Effect::Partial, Stage::Completed, Outcome::Cancelled),
            Some(_) => (Effect::Partial, Stage::Completed, Outcome::Failed),
        };
        // The result has no field for it. None of these messages quotes the host.
        if let Some(error) = stopped_by {
            tracing::info!(cause = %error.message, "an action on the desktop was cut short");
        }
        Ok(ComputerActionResult::new(self.op.conclude(stage, outcome), effect, is_clean))
    }
}
