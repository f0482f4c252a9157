//! Keys for the characters that the keyboard lacks.
//!
//! A spare key is given two such characters for a while. A program asks what a key means only when it
//! comes to that key's event, so a loan must last until the program has read all that was typed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use x11rb::NO_SYMBOL;
use x11rb::connection::Connection;
use x11rb::protocol::xproto::{ConnectionExt as _, Keycode, Keysym};

use super::link::{Attempt, Link};
use super::{link, pace};
use crate::base::threads::blocking;
use crate::methods::Op;

/// How long the loans outlast the typing, and how much longer for a program that is busy.
const LINGER: Duration = Duration::from_secs(3);
/// Whoever holds the loans for longer than this is typing, or ending them.
const LOCK_PATIENCE: Duration = Duration::from_millis(300);

/// A key, and whether it needs Shift.
type Stroke = (Keycode, bool);

pub(super) struct Keymap {
    strokes: HashMap<Keysym, Stroke>,
    spare: Vec<Keycode>,
}

impl Keymap {
    pub(super) fn read(link: &Link) -> Attempt<Self> {
        // Some programs take keycode 8 for no key at all.
        let (first, last) = (link.setup().min_keycode.max(9), link.setup().max_keycode);
        let reply = link.get_keyboard_mapping(first, last.saturating_sub(first) + 1)?.reply()?;
        let rows = reply.keysyms.chunks(reply.keysyms_per_keycode.max(1).into());
        let mut keymap = Self { strokes: HashMap::new(), spare: Vec::new() };
        for (key, symbols) in (first..=last).zip(rows) {
            if symbols.iter().all(|&symbol| symbol == NO_SYMBOL) {
                keymap.spare.push(key);
            }
            keymap.add(key, symbols);
        }
        Ok(keymap)
    }

    /// The main keys have the lowest codes, so the first way to a symbol is kept.
    fn add(&mut self, key: Keycode, symbols: &[Keysym]) {
        for (&symbol, is_shifted) in symbols.iter().zip([false, true]) {
            self.strokes.entry(symbol).or_insert((key, is_shifted));
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Loans {
    /// Each key, with the first of its symbols.
    keys: Vec<(Keycode, Keysym)>,
    last_use: Option<Instant>,
}

impl Loans {
    pub(super) fn count(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn note_use(&mut self) {
        self.last_use = Some(Instant::now());
    }

    /// Gives the strokes for as long a start of `text` as the spare keys allow.
    pub(super) fn provide(
        &mut self,
        link: &Link,
        keymap: &mut Keymap,
        text: &[Keysym],
    ) -> Attempt<Vec<Stroke>> {
        let mut lacking = Vec::new();
        for symbol in text.iter().filter(|symbol| !keymap.strokes.contains_key(symbol)) {
            if lacking.len() < 2 * keymap.spare.len() && !lacking.contains(symbol) {
                lacking.push(*symbol);
            }
        }
        for (key, pair) in std::mem::take(&mut keymap.spare).into_iter().zip(lacking.chunks(2)) {
            // X would make a letter that is alone into its small and its capital form.
            let symbols = [pair[0], pair[pair.len() - 1]];
            self.keys.push((key, symbols[0]));
            link.change_keyboard_mapping(1, key, 2, &symbols)?.check()?;
            keymap.add(key, &symbols);
        }
        Ok(text.iter().map_while(|symbol| keymap.strokes.get(symbol).copied()).collect())
    }

    pub(super) fn end(&mut self, link: &Link) -> Attempt<()> {
        while let Some((key, symbol)) = self.keys.pop() {
            // Somebody may have loaded another layout since.
            if link.get_keyboard_mapping(key, 1)?.reply()?.keysyms.first() == Some(&symbol) {
                link.change_keyboard_mapping(1, key, 2, &[NO_SYMBOL; 2])?.check()?;
            }
        }
        Ok(())
    }
}

/// Ends the loans after a while, or with the Session. Whoever types meanwhile takes that duty over.
pub(super) fn end_soon(op: Op) {
    let (resources, since) = (op.resources.clone(), Instant::now());
    let end = move || {
        let Some(mut loans) = op.common().desktop.loans.try_lock_for(LOCK_PATIENCE) else {
            return Ok(());
        };
        if loans.keys.is_empty() || loans.last_use > Some(since) {
            return Ok(());
        }
        // The keys are given back even if the program hangs.
        _ = pace::wait_until_read(&op, LINGER, || Ok(()));
        Ok(loans.end(&*link(&op)?)?)
    };
    let closing = resources.closing.clone();
    resources.tasks.spawn(async move {
        closing.run_until_cancelled(tokio::time::sleep(LINGER)).await;
        if let Err(error) = blocking(end).await {
            tracing::debug!(cause = %error.message, "the spare keys were not given back");
        }
    });
}
