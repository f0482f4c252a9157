//! `computer.move`, `click`, `drag` and `scroll`.

use std::time::{Duration, Instant};

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use x11rb::protocol::xproto::ConnectionExt as _;

use super::hands::{Switch, act};
use super::link::{Attempt, Link};
use super::screen::View;
use super::{conflict, invalid};
use crate::base::Outcome;
use crate::methods::Op;

const STEP_MS: u32 = 16;
const MAX_SCROLL_STEPS: u32 = 100;

pub(crate) async fn move_to(op: Op, params: ComputerMove) -> Outcome<ComputerActionResult> {
    act(op, move |hands| {
        let view = View::find(hands.op, hands.link, &params.observation_id)?;
        hands.move_to(view.place("point", &params.point)?)
    })
    .await
}

pub(crate) async fn click(op: Op, params: ComputerClick) -> Outcome<ComputerActionResult> {
    act(op, move |hands| {
        let view = View::find(hands.op, hands.link, &params.observation_id)?;
        let button = free_button(hands.link, params.button)?;
        hands.move_to(view.place("point", &params.point)?)?;
        (0..params.count).try_for_each(|_| hands.tap(&[button]))
    })
    .await
}

pub(crate) async fn drag(op: Op, params: ComputerDrag) -> Outcome<ComputerActionResult> {
    act(op, move |hands| {
        let view = View::find(hands.op, hands.link, &params.observation_id)?;
        let (start, end) = (view.place("start", &params.start)?, view.place("end", &params.end)?);
        let button = free_button(hands.link, params.button)?;
        hands.move_to(start)?;
        hands.press(&[button])?;
        hands.confirm()?;
        let (began, steps) = (Instant::now(), params.duration_ms / STEP_MS);
        for step in 1..=steps {
            let due = began + Duration::from_millis(params.duration_ms.into()) * step / steps;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            hands.move_to([0, 1].map(|axis| {
                let [from, to] = [start[axis], end[axis]].map(i64::from);
                let between = from + (to - from) * i64::from(step) / i64::from(steps);
                between.try_into().unwrap_or(end[axis])
            }))?;
        }
        Ok(())
    })
    .await
}

pub(crate) async fn scroll(op: Op, params: ComputerScroll) -> Outcome<ComputerActionResult> {
    if params.unit != Some(ScrollUnit::Steps) {
        let why = "X11 scrolls by a wheel's steps, and not by pixels; set `unit` to `steps`";
        return Err(Error::new(ErrorType::Unsupported, why).with_field("unit"));
    }
    // X has a button for each direction: up and down, then left and right.
    let axes = [("delta_y", params.delta_y, [4, 5]), ("delta_x", params.delta_x, [6, 7])];
    if let Some((field, ..)) = axes.iter().find(|it| it.1.unsigned_abs() > MAX_SCROLL_STEPS) {
        return Err(invalid(field, format!("a scroll has at most {MAX_SCROLL_STEPS} steps")));
    }
    act(op, move |hands| {
        let view = View::find(hands.op, hands.link, &params.observation_id)?;
        let mut steps = Vec::new();
        for (field, delta, buttons) in axes.into_iter().filter(|&(_, delta, _)| delta != 0) {
            let button = physical(hands.link, field, buttons[usize::from(delta > 0)])?;
            steps.extend((0..delta.abs()).map(|_| button));
        }
        hands.move_to(view.place("point", &params.point)?)?;
        steps.into_iter().try_for_each(|button| hands.tap(&[button]))
    })
    .await
}

/// A button that somebody else holds would be released by our click.
fn free_button(link: &Link, button: Button) -> Attempt<Switch> {
    let number = match button {
        Button::Left => 1,
        Button::Middle => 2,
        Button::Right => 3,
    };
    // The mask has button 1 at bit 8.
    if u16::from(link.query_pointer(link.root())?.reply()?.mask) & (0x80 << number) != 0 {
        return Err(conflict("button", "that button is held down already"));
    }
    physical(link, "button", number)
}

/// The button that programs see as `number`. It is another on a mouse for the left hand.
fn physical(link: &Link, field: &str, number: u8) -> Attempt<Switch> {
    let map = link.get_pointer_mapping()?.reply()?.map;
    let found = (1..=u8::MAX).zip(map).find(|&(_, seen)| seen == number);
    let lack = || Error::new(ErrorType::Unsupported, format!("the pointer has no button {number}"));
    Ok(Switch::Button(found.ok_or_else(|| lack().with_field(field))?.0))
}
