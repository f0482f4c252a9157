//! A value that is read from files, and follows changes to them.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

/// How long a change may go unseen.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long a request waits for a file on a slow disk. Then the value that is at hand decides.
const READ_PATIENCE: Duration = Duration::from_secs(1);

type Read<T> = dyn Fn(&T) -> Result<T, String> + Send + Sync;

/// A value that follows its files. They are read when the value is needed, so an idle daemon does not wake for them.
pub struct Followed<T> {
    read: Box<Read<T>>,
    known: Mutex<Known<T>>,
    /// Held by the one thread that reads, so that strangers cannot take more.
    turn: Arc<tokio::sync::Mutex<()>>,
}

struct Known<T> {
    value: Arc<T>,
    /// When the latest read began.
    read_at: Instant,
    /// What was last logged as wrong with the files.
    fault: Option<String>,
}

impl<T: Send + Sync + 'static> Followed<T> {
    /// `read` is given the value so far.
    pub fn new<E: ToString>(
        value: T,
        read: impl Fn(&T) -> Result<T, E> + Send + Sync + 'static,
    ) -> Arc<Self> {
        let known = Known { value: value.into(), read_at: Instant::now(), fault: None };
        let read = move |earlier: &T| read(earlier).map_err(|error| error.to_string());
        Arc::new(Self { read: Box::new(read), known: known.into(), turn: Arc::default() })
    }

    /// The value, if the files were read a moment ago.
    pub fn recent(&self) -> Option<Arc<T>> {
        let known = self.known.lock();
        (known.read_at.elapsed() < FRESH_FOR).then(|| known.value.clone())
    }

    /// The value as the files are now. If they have a mistake, that is logged, and the old value stays.
    pub async fn latest(self: &Arc<Self>) -> Arc<T> {
        // After a timeout the read goes on, and serves later requests.
        _ = timeout(READ_PATIENCE, self.clone().catch_up(Instant::now())).await;
        self.known.lock().value.clone()
    }

    /// Like [`Self::latest`], and logs a mistake even if it has been logged before.
    pub async fn reload(self: &Arc<Self>) {
        self.known.lock().fault = None;
        self.latest().await;
    }

    /// Reads the files, unless another request has done so after `since`.
    async fn catch_up(self: Arc<Self>, since: Instant) {
        let turn = self.turn.clone().lock_owned().await;
        if self.known.lock().read_at > since {
            return;
        }
        let (read_at, earlier) = (Instant::now(), self.known.lock().value.clone());
        let reading = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let read = (self.read)(&earlier);
            let mut known = self.known.lock();
            known.read_at = read_at;
            match read {
                Ok(value) => (known.value, known.fault) = (value.into(), None),
                Err(error) if known.fault.as_ref() != Some(&error) => {
                    tracing::warn!(error, "what was read earlier stays in use");
                    known.fault = Some(error);
                }
                Err(_) => {}
            }
        });
        // It fails only as the runtime shuts down.
        _ = reading.await;
    }
}
