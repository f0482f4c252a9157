//! Entering and destroying many environments.

use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::backoff::Backoff;
use crate::{Category, Entered, Environment, Error, Recovery, Result, Status};

/// A backend that is only out of reach may as well be the wrong one, so it gets no more tries than this.
const TRIES_IF_UNREACHED: u32 = 5;

/// Takes one step for many environments, a few at a time, and tries again where a fault can pass.
///
/// ```
/// use eip_providers::{Batch, Catalog, Options, Spec};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// let spec = Spec::new("direct-local", serde_json::json!({ "root": { "path": folder.path() } }))?;
/// let bind = |n| Catalog::builtin().environment(&spec, Options::new(format!("trial-{n}")));
/// let environments = (0..100).map(bind).collect::<Result<Vec<_>, _>>()?;
/// for entered in Batch::default().enter(environments).await {
///     entered?.close().await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// How many steps run at once. The default is 16.
    pub at_once: usize,
    /// For how long one environment is tried again. The default is five minutes.
    pub patience: Duration,
}

impl Default for Batch {
    fn default() -> Self {
        Self { at_once: 16, patience: Duration::from_secs(300) }
    }
}

impl Batch {
    /// Gives a result for each, in order. One that failed may have a target, which its state names.
    pub async fn enter(&self, all: impl IntoIterator<Item = Environment>) -> Vec<Result<Entered>> {
        self.each(all, |environment| async move {
            let mut tries = Tries::new(self);
            loop {
                let error = match environment.connect().await {
                    Ok(connection) => return Ok(environment.entered(connection)),
                    Err(error) => error,
                };
                // A second create could make a second target, so the first must have shown up.
                let is_in_doubt = error.recovery() == Recovery::Reconcile
                    && !environment.reconcile().await.is_ok_and(|it| it != Status::Absent);
                if is_in_doubt || !tries.go_on_after(&error).await {
                    return Err(error);
                }
            }
        })
        .await
    }

    /// Gives a result for each, in order.
    pub async fn destroy(&self, all: impl IntoIterator<Item = Environment>) -> Vec<Result<()>> {
        self.each(all, |environment| async move { self.insist(|| environment.remove()).await })
            .await
    }

    /// For a step that does no harm a second time.
    pub(crate) async fn insist<F>(&self, step: impl Fn() -> F) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let mut tries = Tries::new(self);
        loop {
            match step().await {
                Err(error) if tries.go_on_after(&error).await => {}
                outcome => return outcome,
            }
        }
    }

    /// A slow one holds up no other.
    pub(crate) async fn each<T, F: Future>(
        &self,
        all: impl IntoIterator<Item = T>,
        step: impl Fn(T) -> F,
    ) -> Vec<F::Output> {
        let numbered = |(at, item)| futures_util::future::join(std::future::ready(at), step(item));
        let steps: Vec<_> = all.into_iter().enumerate().map(numbered).collect();
        let mut outcomes: Vec<_> =
            stream::iter(steps).buffer_unordered(self.at_once.max(1)).collect().await;
        outcomes.sort_unstable_by_key(|(at, _)| *at);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }
}

struct Tries {
    backoff: Backoff,
    count: u32,
}

impl Tries {
    fn new(batch: &Batch) -> Self {
        Self { backoff: Backoff::new(batch.patience), count: 0 }
    }

    async fn go_on_after(&mut self, error: &Error) -> bool {
        use Category::{Timeout, Unavailable, UnknownOutcome};
        self.count += 1;
        let can_pass = error.recovery() == Recovery::RetrySameOperation
            || matches!(error.category(), Timeout | Unavailable | UnknownOutcome)
                && self.count < TRIES_IF_UNREACHED;
        tracing::debug!(code = error.code(), can_pass, "a step of a batch has failed");
        can_pass && self.backoff.pause().await
    }
}
