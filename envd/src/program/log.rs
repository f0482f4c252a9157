//! JSON lines on stderr. A line is dropped rather than wait for a reader.

use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

const QUEUED_LINES: usize = 256;
/// How long the exit waits for the last lines.
const FAREWELL: Duration = Duration::from_millis(250);

enum Entry {
    Line(Vec<u8>),
    /// Answered once all before it is written.
    Mark(mpsc::Sender<()>),
}

/// The thread that writes starts with the first line. Most runs have none.
#[derive(Clone, Default)]
pub(super) struct Log(Arc<OnceLock<SyncSender<Entry>>>);

pub(super) fn start() -> Log {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_target(false)
        .with_writer(move || writer.clone())
        .finish();
    _ = tracing::subscriber::set_global_default(subscriber);
    log
}

impl Log {
    pub(super) fn say(&self, line: impl Into<Vec<u8>>) {
        let queue = self.0.get_or_init(|| {
            let (queue, entries) = mpsc::sync_channel(QUEUED_LINES);
            _ = std::thread::Builder::new().spawn(move || {
                for entry in entries {
                    match entry {
                        Entry::Line(line) => _ = io::stderr().write_all(&line),
                        Entry::Mark(written) => _ = written.send(()),
                    }
                }
            });
            queue
        });
        _ = queue.try_send(Entry::Line(line.into()));
    }

    pub(super) fn finish(&self) {
        let (mark, written) = mpsc::channel();
        if self.0.get().is_some_and(|queue| queue.try_send(Entry::Mark(mark)).is_ok()) {
            _ = written.recv_timeout(FAREWELL);
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.say(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
