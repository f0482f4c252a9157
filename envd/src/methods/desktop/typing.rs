//! `computer.type_text`: any Unicode text, as the keys that give it.

use std::time::Duration;

use eip_spec::types::{ComputerActionResult, ComputerTypeText};
use eip_spec::{Error, ErrorType};
use x11rb::protocol::xkb::{self, ConnectionExt as _, Group};
use x11rb::protocol::xproto::{Keycode, Keysym, ModMask};

use super::hands::{Hands, Switch, act};
use super::link::{Attempt, Link};
use super::loans::{self, Keymap, Loans};
use super::{MAX_TEXT_BYTES, conflict, invalid, keys, pace};
use crate::base::Outcome;
use crate::methods::Op;

const RETURN: Keysym = 0xff0d;
const TAB: Keysym = 0xff09;
/// How long a program may take over one part of the text.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) async fn type_text(op: Op, params: ComputerTypeText) -> Outcome<ComputerActionResult> {
    let symbols = symbols(&params.text)?;
    let typed = act(op.clone(), move |hands| {
        let state = hands.link.xkb_get_state(xkb::ID::USE_CORE_KBD.into())?.reply()?;
        if u16::from(state.base_mods) != 0 {
            return Err(conflict("text", "a modifier key is held down, and would change the text"));
        }
        let shift = keys::keycodes(hands.link, &[keys::SHIFT.into()])?[0];
        let mut loans = hands.op.common().desktop.loans.lock();
        // The keymap is read for the first layout, without Caps Lock.
        set_locks(hands.link, ModMask::default(), Group::M1)?;
        let typed = type_all(hands, &mut loans, &symbols, shift);
        loans.note_use();
        let restored = set_locks(hands.link, state.locked_mods & ModMask::LOCK, state.locked_group);
        typed.and(restored)
    });
    let result = typed.await;
    loans::end_soon(op);
    result
}

fn set_locks(link: &Link, caps_lock: ModMask, layout: Group) -> Attempt<()> {
    let (keyboard, none) = (xkb::ID::USE_CORE_KBD.into(), ModMask::default());
    let set =
        link.xkb_latch_lock_state(keyboard, ModMask::LOCK, caps_lock, true, layout, none, false, 0);
    Ok(set?.check()?)
}

/// In parts, each with no more new characters than there are spare keys for.
fn type_all(
    hands: &mut Hands,
    loans: &mut Loans,
    mut rest: &[Keysym],
    shift: Keycode,
) -> Attempt<()> {
    while !rest.is_empty() {
        let mut keymap = Keymap::read(hands.link)?;
        let lent_before = loans.count();
        let strokes = loans.provide(hands.link, &mut keymap, rest)?;
        if strokes.len() < rest.len() && loans.count() == 0 {
            let why = "the keyboard lacks one of those characters, and has no spare key for it; \
                       paste the text from the clipboard";
            return Err(Error::new(ErrorType::Unsupported, why).with_field("text").into());
        }
        // Xlib misses a change that comes while it fetches an earlier one, until it handles that notice too.
        if loans.count() > lent_before {
            pace::wait_until_read(hands.op, PATIENCE, || hands.op.check())?;
        }
        for &(key, is_shifted) in &strokes {
            hands.tap(&[Switch::Key(shift), Switch::Key(key)][usize::from(!is_shifted)..])?;
        }
        rest = &rest[strokes.len()..];
        if !rest.is_empty() {
            pace::wait_until_read(hands.op, PATIENCE, || hands.op.check())?;
            loans.end(hands.link)?;
        }
    }
    Ok(())
}

fn symbols(text: &str) -> Outcome<Vec<Keysym>> {
    if !(1..=MAX_TEXT_BYTES).contains(&text.len()) {
        return Err(invalid("text", format!("the text must have 1 to {MAX_TEXT_BYTES} bytes")));
    }
    let symbol = |character: char| match character {
        '\n' | '\r' => Ok(RETURN),
        '\t' => Ok(TAB),
        _ if character.is_control() => Err(invalid(
            "text",
            "no control character but a line's end and a tab can be typed; press its keys instead",
        )),
        ..='\u{ff}' => Ok(character.into()),
        _ => Ok(0x0100_0000 | Keysym::from(character)),
    };
    text.replace("\r\n", "\n").chars().map(symbol).collect()
}
