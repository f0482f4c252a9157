//! `computer.press_keys`. A key is named for its place on a US keyboard, whatever the layout.

use eip_spec::types::{ComputerActionResult, ComputerPressKeys};
use eip_spec::{Error, ErrorType};
use x11rb::protocol::xkb::{self, ConnectionExt as _, NameDetail};
use x11rb::protocol::xproto::{ConnectionExt as _, Keycode};

use super::hands::{Switch, act};
use super::link::{Attempt, Link};
use super::{conflict, invalid};
use crate::base::Outcome;
use crate::methods::Op;

const MAX_KEYS: usize = 8;
pub(super) const SHIFT: &str = "LFSH";
/// Our names, and XKB's.
const MODIFIERS: [(&str, &str); 4] =
    [("shift", SHIFT), ("control", "LCTL"), ("alt", "LALT"), ("meta", "LWIN")];
const OTHERS: [(&str, &str); 16] = [
    ("`", "TLDE"),
    ("\\", "BKSL"),
    ("enter", "RTRN"),
    ("tab", "TAB"),
    ("escape", "ESC"),
    ("space", "SPCE"),
    ("backspace", "BKSP"),
    ("delete", "DELE"),
    ("home", "HOME"),
    ("end", "END"),
    ("page_up", "PGUP"),
    ("page_down", "PGDN"),
    ("left", "LEFT"),
    ("right", "RGHT"),
    ("up", "UP"),
    ("down", "DOWN"),
];
/// XKB numbers the keys of each row from 1.
const ROWS: [(&str, &str); 5] = [
    ("FK", "f1 f2 f3 f4 f5 f6 f7 f8 f9 f10 f11 f12"),
    ("AE", "1 2 3 4 5 6 7 8 9 0 - ="),
    ("AD", "q w e r t y u i o p [ ]"),
    ("AC", "a s d f g h j k l ; '"),
    ("AB", "z x c v b n m , . /"),
];

pub(crate) async fn press_keys(op: Op, params: ComputerPressKeys) -> Outcome<ComputerActionResult> {
    let chord = chord(&params.keys)?;
    act(op, move |hands| {
        let keys = keycodes(hands.link, &chord)?;
        let down = hands.link.query_keymap()?.reply()?.keys;
        if keys.iter().any(|key| down[usize::from(key / 8)] & (1 << (key % 8)) != 0) {
            return Err(conflict("keys", "one of those keys is held down already"));
        }
        hands.tap(&Vec::from_iter(keys.into_iter().map(Switch::Key)))
    })
    .await
}

/// XKB's names, once each, with the modifiers first.
fn chord(keys: &[String]) -> Outcome<Vec<String>> {
    if !(1..=MAX_KEYS).contains(&keys.len()) {
        return Err(invalid("keys", format!("a chord has 1 to {MAX_KEYS} keys")));
    }
    let mut chord = Vec::new();
    for key in keys {
        let name = xkb_name(key).ok_or_else(|| {
            let names: Vec<_> = MODIFIERS.iter().chain(&OTHERS[2..]).map(|it| it.0).collect();
            let why = format!(
                "{key:.32?} is no key; there are a-z, 0-9, `-=[]\\;',./ and f1-f12, {}",
                names.join(", ")
            );
            invalid("keys", why)
        })?;
        if !chord.contains(&name) {
            chord.push(name);
        }
    }
    chord.sort_by_key(|name| !MODIFIERS.iter().any(|(_, modifier)| modifier == name));
    Ok(chord)
}

fn xkb_name(key: &str) -> Option<String> {
    let named = MODIFIERS.iter().chain(&OTHERS).find(|&&(name, _)| name == key);
    named.map(|&(_, name)| name.into()).or_else(|| {
        ROWS.iter().find_map(|(row, keys)| {
            Some(format!("{row}{:02}", keys.split(' ').position(|name| name == key)? + 1))
        })
    })
}

pub(super) fn keycodes(link: &Link, names: &[String]) -> Attempt<Vec<Keycode>> {
    let known = link.xkb_get_names(xkb::ID::USE_CORE_KBD.into(), NameDetail::KEY_NAMES)?.reply()?;
    let all = known.value_list.key_names.unwrap_or_default();
    let find = |name: &String| {
        let is_it =
            |key: &xkb::KeyName| key.name.iter().copied().filter(|&it| it != 0).eq(name.bytes());
        let found = (known.first_key..=Keycode::MAX).zip(&all).find(|(_, key)| is_it(key));
        let lack = || Error::new(ErrorType::Unsupported, format!("the keyboard has no key {name}"));
        Ok(found.ok_or_else(lack)?.0)
    };
    names.iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chord_has_its_modifiers_first_and_each_key_once() {
        let chord = |keys: &str| chord(&Vec::from_iter(keys.split_whitespace().map(String::from)));
        assert_eq!(
            chord("a f10 control a / shift 0").unwrap(),
            ["LCTL", "LFSH", "AC01", "FK10", "AB10", "AE10"]
        );
        for wrong in ["", "A", "ctrl", "insert", "f13", "a a a a a a a a a"] {
            assert_eq!(chord(wrong).unwrap_err().kind(), ErrorType::InvalidParams, "{wrong}");
        }
    }
}
