//! Cuts results into replies.

use std::time::{Duration, Instant};

use eip_spec::Sha256Digest;
use eip_spec::types::{SkipReason, Skipped};
use serde::Serialize;

use super::cursors::{self, Position};
use crate::base::Outcome;
use crate::base::page::Budget;
use crate::methods::Op;

/// A page with a cursor ends after this long, so that what has been found is not held back.
const PAGE_TIME: Duration = Duration::from_secs(1);

pub(super) enum Found<T> {
    Item(T),
    Skipped(SkipReason),
    /// The walk has got this far.
    Nothing,
}

/// Results in the order of their positions.
pub(super) trait Source: Send + 'static {
    type Item: Serialize + Send;

    /// `wanted` is how many more results the page could take, which bounds the work done ahead.
    fn next(&mut self, op: &Op, wanted: u64) -> Outcome<Option<(Position, Found<Self::Item>)>>;

    /// Whether an item counts against `max_results`.
    fn counts(_: &Self::Item) -> bool {
        true
    }
}

/// The page of a standard method, and whether more follow.
pub(super) fn standard_page<S: Source>(
    op: &Op,
    source: &mut S,
    max_results: u32,
) -> Outcome<(Vec<S::Item>, bool)> {
    let mut items = Vec::new();
    let mut budget = Budget::new(op.limits());
    let mut room = u64::from(max_results);
    while let Some((_, found)) = source.next(op, room + 1)? {
        let Found::Item(item) = found else { continue };
        if room == 0 || !budget.admit(&item)? {
            return Ok((items, true));
        }
        items.push(item);
        room -= 1;
    }
    Ok((items, false))
}

pub(super) struct Request<'a> {
    /// Of the params, without the cursor and the size of the page.
    pub(super) digest: Sha256Digest,
    pub(super) cursor: Option<&'a str>,
    pub(super) max_results: u32,
}

pub(super) struct Page<T> {
    pub(super) items: Vec<T>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) next_cursor: Option<String>,
}

/// A source between two pages.
struct Paused<S: Source> {
    source: S,
    /// What did not fit in the last page.
    held: Option<(Position, Found<S::Item>)>,
}

/// The page that follows a cursor. `open` makes a source that starts no later than its argument.
pub(super) fn page_from_cursor<S: Source>(
    op: &Op,
    Request { digest, cursor, max_results }: Request,
    open: impl FnOnce(Option<&Position>) -> Outcome<S>,
) -> Outcome<Page<S::Item>> {
    let after = cursor.map(Position::from_cursor).transpose()?;
    let mut paused = match after.clone().and_then(|after| cursors::take(op, &(digest, after))) {
        Some(paused) => paused,
        None => Paused { source: open(after.as_ref())?, held: None },
    };
    let mut page = Page { items: Vec::new(), skipped: Vec::new(), next_cursor: None };
    let mut budget = Budget::of_a_reply(op.limits());
    let mut room = u64::from(max_results);
    let mut reached = None;
    let started = Instant::now();
    while room > 0 && (reached.is_none() || started.elapsed() < PAGE_TIME) {
        let next = match paused.held.take() {
            None => paused.source.next(op, room)?,
            held => held,
        };
        let Some((position, found)) = next else { return Ok(page) };
        if after.as_ref().is_some_and(|after| position <= *after) {
            continue;
        }
        match found {
            Found::Item(item) if budget.admit(&item)? => {
                room -= u64::from(S::counts(&item));
                page.items.push(item);
            }
            Found::Skipped(reason)
                if let skipped = Skipped::new(position.name(), reason)
                    && budget.admit(&skipped)? =>
            {
                page.skipped.push(skipped);
            }
            Found::Nothing => {}
            too_much => {
                paused.held = Some((position, too_much));
                break;
            }
        }
        reached = Some(position);
    }
    // The budget takes the first item or fails, so every page gets somewhere.
    debug_assert!(reached.is_some());
    if let Some(reached) = reached {
        page.next_cursor = Some(reached.to_cursor());
        cursors::keep(op, (digest, reached), paused);
    }
    Ok(page)
}
