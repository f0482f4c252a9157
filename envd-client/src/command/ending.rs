//! A command's end, asked for together with its start.

use eip_spec::types::{OutputInfo, ProcessInfo, WaitCondition, XProcessFollow};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio_util::task::AbortOnDropHandle;

use crate::{Result, Session, tasks};

/// Clones share the call, which is cancelled when the last is dropped.
#[derive(Clone, Debug)]
pub(super) struct Ending {
    pub(super) condition: WaitCondition,
    answer: Shared<BoxFuture<'static, Result<ProcessInfo>>>,
}

impl Ending {
    pub(super) fn ask(session: Session, started_by: String, condition: WaitCondition) -> Self {
        let follow = XProcessFollow::new(started_by, condition);
        let asking = tasks::spawn(async move { Ok(session.call(follow).await?.process) });
        let answer = AbortOnDropHandle::new(asking).map(tasks::joined).boxed().shared();
        Self { condition, answer }
    }

    pub(super) async fn process(&self) -> Result<ProcessInfo> {
        self.answer.clone().await
    }

    /// Whether it was given up already, as in an outage that may be over by now.
    pub(super) fn has_failed(&self) -> bool {
        matches!(self.answer.clone().now_or_never(), Some(Err(_)))
    }

    /// One of its streams, if that has ended too.
    pub(super) async fn stream(&self, reference: &str) -> Option<OutputInfo> {
        let output = self.process().await.ok()?.output;
        let mut streams = [output.stdout, output.stderr].into_iter();
        streams.find(|stream| stream.reference == reference && stream.producer_complete)
    }
}
