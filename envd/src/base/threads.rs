//! Threads for work that may wait on a filesystem.
//!
//! A call that runs out of time cannot take its thread back from a filesystem that hangs. So the thread
//! itself holds the charge, and a Session that has lost many is refused more, while the others go on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use eip_spec::{Error, ErrorType};
use parking_lot::Mutex;

use crate::base::Outcome;
use crate::base::answer::panicked;
use crate::base::quota::{Account, Charge, Resource};

tokio::task_local! {
    static PAYER: Arc<Account>;
}

/// Charges each thread that `work` borrows to `account`.
pub(crate) fn charged_to<F: Future>(
    account: &Arc<Account>,
    work: F,
) -> impl Future<Output = F::Output> + use<F> {
    PAYER.scope(account.clone(), work)
}

/// Runs `work` on a thread, where waiting for the filesystem holds up nobody else.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    let (sender, result) = tokio::sync::oneshot::channel();
    // The caller may have left.
    on_a_thread(Box::new(move || drop(sender.send(work())))).await?;
    result.await.unwrap_or_else(|_| Err(panicked()))
}

/// It is not generic, because Tokio's machinery is compiled again for each type of task.
async fn on_a_thread(work: Box<dyn FnOnce() + Send>) -> Outcome<()> {
    let charge = PAYER.try_with(charge).ok().transpose()?;
    let waiting = Arc::new(Mutex::new(Some((work, charge))));
    let queued = waiting.clone();
    let run = move || {
        let (work, _charge) = queued.lock().take().ok_or_else(no_thread)?;
        work();
        Ok(())
    };
    match catch_unwind(AssertUnwindSafe(|| tokio::task::spawn_blocking(run))) {
        Ok(task) => task.await.unwrap_or_else(|_| Err(panicked())),
        // Tokio panics if it has no thread and can get none. It keeps the work, which must not run later.
        Err(_) if waiting.lock().take().is_some() => Err(no_thread()),
        Err(_) => Err(panicked()),
    }
}

fn charge(account: &Arc<Account>) -> Outcome<Charge> {
    account.charge(Resource::Threads, 1).map_err(|_| {
        let why = "too many earlier calls are still waiting for a filesystem that does not answer; \
                   look for a network mount that hangs";
        Error::new(ErrorType::ProviderUnavailable, why)
    })
}

fn no_thread() -> Error {
    let why = "the environment is at its limit of processes and threads (such as a container's \
               pids_limit); end a command, and try again";
    Error::new(ErrorType::Busy, why)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::RwLock;

    use super::*;
    use crate::base::Limits;

    #[tokio::test]
    async fn a_thread_that_hangs_stays_charged_to_its_session_alone() {
        let limits = Limits::resolve(&[("max_concurrent_operations".into(), Some(2))].into());
        let device = Account::for_device(limits.unwrap(), None);
        let [stuck, other] = [(); 2].map(|()| Account::for_session(&device, None));
        let filesystem = Arc::new(RwLock::new(0));
        let hang = filesystem.write().await;
        let refusal = loop {
            let filesystem = filesystem.clone();
            let read = blocking(move || Ok(*filesystem.blocking_read()));
            // Its caller leaves, as at a timeout.
            if let Some(answer) = charged_to(&stuck, read).now_or_never() {
                break answer.unwrap_err();
            }
        };
        assert_eq!(refusal.kind(), ErrorType::ProviderUnavailable);
        assert_eq!(charged_to(&other, blocking(|| Ok(7))).await, Ok(7));
        drop(hang);
        while device.used(Resource::Threads) > 0 {
            tokio::task::yield_now().await;
        }
        assert_eq!(charged_to(&stuck, blocking(|| Ok(7))).await, Ok(7));
    }
}
