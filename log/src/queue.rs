//! Lines on their way to a writer that may stall. One is dropped rather than wait for it.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

const QUEUED_LINES: usize = 4096;
/// How long the exit waits for the last lines.
const FAREWELL: Duration = Duration::from_millis(250);

enum Entry {
    Line(Vec<u8>),
    /// Answered once all before it is written.
    Mark(mpsc::Sender<()>),
}

type Start = Box<dyn FnOnce() -> SyncSender<Entry> + Send>;

/// Each write is one line. The thread that passes them on starts with the first, since most runs have none.
#[derive(Clone, Debug)]
pub struct Queue {
    entries: Arc<LazyLock<SyncSender<Entry>, Start>>,
    dropped: Arc<AtomicU64>,
}

impl Queue {
    /// How many lines were dropped is logged when `sink` takes them again.
    pub fn new(mut sink: impl Write + Send + 'static) -> Self {
        let dropped = Arc::new(AtomicU64::new(0));
        let counted = dropped.clone();
        let start = move || {
            let (queue, entries) = mpsc::sync_channel(QUEUED_LINES);
            let pass_on = move || {
                for entry in entries {
                    // A log that fails has nowhere to say so, and whoever waited may have given up.
                    match entry {
                        Entry::Line(line) => drop(sink.write_all(&line)),
                        Entry::Mark(written) => drop(written.send(())),
                    }
                    if let lines @ 1.. = counted.swap(0, Relaxed) {
                        tracing::warn!(lines, "the log was not read in time, and has a gap");
                    }
                }
            };
            // Without a thread, the queue is closed, and every line is dropped.
            _ = std::thread::Builder::new().spawn(pass_on);
            queue
        };
        Self { entries: Arc::new(LazyLock::new(Box::new(start))), dropped }
    }

    /// Adds a line, with its ending.
    pub fn say(&self, line: impl Into<Vec<u8>>) {
        if self.entries.try_send(Entry::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Gives the lines that are queued a moment to leave.
    pub fn finish(&self) {
        let (mark, written) = mpsc::channel();
        let entries = LazyLock::get(&self.entries);
        if entries.is_some_and(|entries| entries.try_send(Entry::Mark(mark)).is_ok()) {
            // A reader that has stalled must not hold up the exit.
            _ = written.recv_timeout(FAREWELL);
        }
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.say(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
