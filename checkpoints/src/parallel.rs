//! Work on several threads, where they can be had.

use std::io;
use std::num::NonZero;
use std::panic::resume_unwind;
use std::sync::LazyLock;
use std::thread::{self, Builder, ScopedJoinHandle};

use parking_lot::Mutex;

/// Neighbours share a folder, so they go to one thread.
const BATCH: usize = 64;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).min(8));

/// Runs `work` on each item, until the first error. Each thread has a state of its own.
pub(crate) fn for_each<T: Send, S>(
    items: &mut [T],
    state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &mut T) -> io::Result<()> + Sync,
) -> io::Result<()> {
    let helpers = (items.len() / BATCH).min(*THREADS - 1);
    let batches = Mutex::new(Some(items.chunks_mut(BATCH)));
    let run = || {
        let mut state = state();
        let next = || batches.lock().as_mut()?.next();
        let done = std::iter::from_fn(next).flatten().try_for_each(|item| work(&mut state, item));
        done.inspect_err(|_| *batches.lock() = None)
    };
    thread::scope(|scope| {
        // At a container's limit of processes, this thread does it all.
        let helpers = (0..helpers).filter_map(|_| Builder::new().spawn_scoped(scope, run).ok());
        Vec::from_iter(helpers).into_iter().fold(run(), |done, helper| done.and(join(helper)))
    })
}

/// Runs both at once, or else the first before the second.
pub(crate) fn both<A, B: Send>(first: impl FnOnce() -> A, second: impl Fn() -> B + Sync) -> (A, B) {
    thread::scope(|scope| {
        let helper = Builder::new().spawn_scoped(scope, &second);
        (first(), helper.map_or_else(|_| second(), join))
    })
}

fn join<T>(helper: ScopedJoinHandle<T>) -> T {
    helper.join().unwrap_or_else(|panic| resume_unwind(panic))
}
