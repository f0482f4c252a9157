//! Watching a file or a folder.

use eip_spec::types::{XWatchClose, XWatchOpen, XWatchRead, XWatchReadResult};

use crate::{Result, Session, tasks};

/// Shorter than the idle timeout of the usual proxies.
const LONG_POLL_MS: u64 = 25_000;

/// The changes to a file or below a folder, also after that is made again. It loses none across a lost
/// connection, and ends when it is dropped.
#[derive(Debug)]
pub struct Watch {
    session: Session,
    handle: String,
    cursor: u64,
}

impl Session {
    /// Starts to watch. It needs the extension `x.watch.open`.
    pub async fn watch(&self, params: XWatchOpen) -> Result<Watch> {
        let session = self.clone();
        tasks::uninterrupted(async move {
            Ok(Watch { handle: session.call(params).await?.watch, session, cursor: 0 })
        })
        .await
    }
}

impl Watch {
    /// Waits for the next changes. If they say `overflowed`, some before them were lost.
    pub async fn next(&mut self) -> Result<XWatchReadResult> {
        loop {
            let mut read = XWatchRead::new(self.handle.clone(), self.cursor);
            read.wait_ms = LONG_POLL_MS;
            let page = self.session.call(read).await?;
            self.cursor = page.next_cursor;
            if page.overflowed || !page.changes.is_empty() {
                return Ok(page);
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let (session, close) = (self.session.clone(), XWatchClose::new(self.handle.clone()));
        tasks::in_background(async move { session.call(close).await });
    }
}
