//! The record of all that one case has sent and received. A case runs on one thread.

use std::cell::RefCell;
use std::fmt::{Display, Write as _};

use eip_spec::Data;
use eip_spec::frame::{Kind, Message};
use serde_json::Value;

use crate::verdict::shortened;

const MAX_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(crate) struct Exchange {
    pub(crate) text: String,
    pub(crate) settings: Vec<Value>,
    /// The scripts and the programs that were asked for.
    commands: String,
    last_reply: String,
}

thread_local!(static CURRENT: RefCell<Exchange> = RefCell::default());

/// Gives the record so far, and starts a new one.
pub(crate) fn take() -> Exchange {
    CURRENT.take()
}

pub(crate) fn note(mark: &str, what: impl Display) {
    CURRENT.with_borrow_mut(|Exchange { text, .. }| {
        if text.len() < MAX_BYTES {
            // A string takes every write.
            _ = writeln!(text, "{mark} {what}");
            text.extend(
                (text.len() >= MAX_BYTES).then_some("The rest, past 32 MiB, is left out.\n"),
            );
        }
    });
}

pub(crate) fn sent(message: &Message) {
    note_message("→", message);
    CURRENT.with_borrow_mut(|exchange| exchange.last_reply.clear());
}

pub(crate) fn received(message: &Message) {
    note_message("←", message);
    if let Message::Control(text) = message {
        CURRENT.with_borrow_mut(|exchange| exchange.last_reply.clone_from(text));
    }
}

fn note_message(mark: &str, message: &Message) {
    let frame = match message {
        Message::Control(text) => return note(mark, text),
        Message::Data(frame) => frame,
    };
    let head = format!("frame {} at {}:", frame.address.handle(), frame.offset);
    match &frame.kind {
        Kind::Chunk(bytes) => note(mark, format_args!("{head} Chunk {}", bytes.escape_ascii())),
        kind => note(mark, format_args!("{head} {kind:?}")),
    }
}

pub(crate) fn needed(settings: &Value) {
    CURRENT.with_borrow_mut(|exchange| {
        if !exchange.settings.contains(settings) {
            exchange.settings.push(settings.clone());
        }
    });
}

pub(crate) fn asked_to_run(command: &str) {
    CURRENT.with_borrow_mut(|exchange| exchange.commands.extend([command, "\n"]));
}

pub(crate) fn commands() -> String {
    CURRENT.with_borrow(|exchange| exchange.commands.clone())
}

impl Exchange {
    /// The bytes in the reply to what was sent last, as text, each under its field's name.
    pub(crate) fn output(&self) -> Vec<(String, String)> {
        let mut found = Vec::new();
        decode("data", &serde_json::from_str(&self.last_reply).unwrap_or_default(), &mut found);
        found
    }
}

fn decode(name: &str, value: &Value, found: &mut Vec<(String, String)>) {
    let Some(fields) = value.as_object() else { return };
    match serde_json::from_value::<Data>(value.clone()) {
        Ok(Data(bytes)) if bytes.is_empty() => {}
        Ok(Data(bytes)) => found.push((name.into(), shortened(String::from_utf8_lossy(&bytes)))),
        Err(_) => {
            for (key, value) in fields {
                decode(
                    if matches!(&**key, "stdout" | "stderr") { key } else { name },
                    value,
                    found,
                );
            }
        }
    }
}
