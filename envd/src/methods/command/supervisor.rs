//! Sees one command through, from its start until its tree is gone and its output is stored.

use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use eip_spec::types::{Cleanup, RequestedSignal};
use eip_spec::{Error, ErrorType};
use futures_util::FutureExt;
use futures_util::future::{Fuse, FusedFuture, join};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::Ended;
use super::launch::Slot;
use super::process::{Ending, Process, Request};
use super::terminal::Terminal;
use crate::methods::Resources;
use crate::sys::keeper;
use crate::sys::keeper::{Keeper, Order, Report};

/// After the first process ends, how long a descendant that holds an output pipe may go on, so that
/// `exec > >(tee log)` loses nothing.
const GRACE: Duration = Duration::from_millis(500);

pub(super) struct Supervisor {
    pub(super) resources: Arc<Resources>,
    /// The one that started it.
    pub(super) operation: String,
    pub(super) process: Arc<Process>,
    pub(super) keeper: Keeper,
    pub(super) requests: mpsc::UnboundedReceiver<Request>,
    pub(super) deadline: Instant,
    /// Why its keeper has been told to end it, if that was before it had started.
    pub(super) forced: Option<Ending>,
    pub(super) slot: Slot,
}

/// What became of the tree.
enum Tree {
    Gone,
    Unkillable,
    KeeperLost,
}

impl Supervisor {
    pub(super) async fn run(self) {
        let Self {
            resources,
            operation,
            process,
            mut keeper,
            mut requests,
            deadline,
            mut forced,
            slot,
        } = self;
        let (mut keeps_descendants, mut has_had_term) = (process.keeps_descendants, false);
        let writers_gone = CancellationToken::new();
        let capture = |stream: usize, terminal| {
            process.streams[stream]
                .capture(terminal, &resources, &writers_gone, |failure| process.fail(failure))
        };
        let mut captured =
            pin!(join(capture(0, process.terminal.as_ref()), capture(1, None)).fuse());
        let mut caught_up = pin!(Fuse::terminated());
        // First the wall time, then the grace.
        let mut timer = pin!(sleep_until(deadline));
        let mut ending = None;

        let tree = loop {
            let stop = tokio::select! {
                report = keeper.report() => match report {
                    Ok(Report::Exited { status, last }) => {
                        let seen = interpret(status, forced);
                        if forced != Some(seen) {
                            process.note_causes(seen);
                        }
                        ending = Some(seen);
                        if last {
                            break Tree::Gone;
                        }
                        if keeps_descendants {
                            caught_up.set(process.caught_up().fuse());
                            continue;
                        }
                        if forced.is_none() {
                            process.publish(ending, Cleanup::Pending);
                        }
                        timer.as_mut().reset(Instant::now() + GRACE);
                        captured.is_terminated().then_some(Ending::KILLED)
                    }
                    Ok(Report::Clean) => break Tree::Gone,
                    Ok(Report::Stuck) => break Tree::Unkillable,
                    _ => break Tree::KeeperLost,
                },
                Some(request) = requests.recv() => match request {
                    Request::Stop(ending) => Some(ending),
                    Request::Signal(signal) => {
                        keeper.order(Order::Signal(number(signal))).await;
                        None
                    }
                },
                _ = &mut captured, if !captured.is_terminated() => ending.filter(|_| !keeps_descendants).map(|_| Ending::KILLED),
                () = &mut caught_up, if !caught_up.is_terminated() && forced.is_none() => {
                    process.publish(ending, Cleanup::Pending);
                    None
                }
                () = &mut timer, if forced.is_none() && !(keeps_descendants && ending.is_some()) => Some(Ending::TimedOut),
                () = resources.terminating.cancelled(), if !has_had_term && forced.is_none() => {
                    // It may exit with 0 from a trap, and its host must not take that for work done.
                    if ending.is_none() {
                        let why = "the daemon was stopped";
                        process.doom(Error::new(ErrorType::ProviderUnavailable, why));
                    }
                    // The whole tree gets the time, and not only its first process.
                    (keeps_descendants, has_had_term) = (true, true);
                    keeper.order(Order::Terminate).await;
                    None
                }
                () = resources.closing.cancelled(), if forced.is_none() => Some(Ending::KILLED),
            };
            if forced.is_none() && stop.is_some() {
                forced = stop;
                keeper.order(Order::End).await;
            }
        };

        let is_clean = match tree {
            Tree::Gone => {
                resources.common.keepers.put_back(keeper);
                true
            }
            Tree::Unkillable => false,
            // The keepers' parent ends the rest. Closed pipes are the only evidence that reaches us.
            Tree::KeeperLost => {
                keeper::kill_group(process.pid);
                captured.is_terminated() || timeout(2 * GRACE, &mut captured).await.is_ok()
            }
        };
        writers_gone.cancel();
        if !captured.is_terminated() {
            captured.await;
        }
        process.terminal.iter().for_each(Terminal::hang_up);
        resources.cleanup_failed.fetch_or(!is_clean, Relaxed);
        tracing::debug!(pid = process.pid, ?ending, is_clean, "a command has ended");
        drop(slot);
        resources.command_ended.notify_one();
        resources.commands.lock().renew(process.serial);
        process.publish(ending, if is_clean { Cleanup::Complete } else { Cleanup::Failed });
        let (session, status) = (resources.session_id.clone(), process.status());
        resources.common.endings.tell(Ended { session, operation, status });
    }
}

/// A command that ended by itself, just before it was to be killed, keeps its own status.
fn interpret(wait_status: i32, forced: Option<Ending>) -> Ending {
    let status = ExitStatus::from_raw(wait_status);
    match status.signal().map(Ending::Signaled) {
        Some(Ending::KILLED) => forced.unwrap_or(Ending::KILLED),
        Some(signaled) => signaled,
        None => Ending::Exited(status.code().unwrap_or(-1)),
    }
}

fn number(signal: RequestedSignal) -> i32 {
    match signal {
        RequestedSignal::Interrupt => libc::SIGINT,
        RequestedSignal::Terminate => libc::SIGTERM,
    }
}
