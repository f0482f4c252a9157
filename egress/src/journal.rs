//! The log of decisions, and what a person or a model is told of them. No secret comes here.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use eip_spec::Timestamp;
use nix::fcntl::OFlag;
use parking_lot::Mutex;
use serde_json::json;

use crate::host::Host;

const VERSION: u64 = 1;
const MAX_NOTICES: usize = 64;

/// Why a connection or a request goes no further.
#[derive(Debug)]
pub(crate) enum Refusal {
    Blocked(String),
    Failed(String),
}

impl Refusal {
    pub(crate) fn failed(cause: impl std::error::Error + 'static) -> Self {
        Self::Failed(eip_settings::in_words(eip_tls::explain(&cause)))
    }
}

/// A guest may be able to write where the log is, so no link is followed.
pub(crate) fn open(path: &Path) -> Result<File, String> {
    let flags = (OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits();
    (File::options().create(true).append(true).mode(0o600).custom_flags(flags).open(path))
        .map_err(|cause| format!("cannot open the log {path:?}: {}", eip_settings::in_words(cause)))
}

pub(crate) struct Journal {
    log: Option<Arc<File>>,
    notices: Mutex<Notices>,
}

#[derive(Default)]
struct Notices {
    /// Each text once, with the serial of its latest time. Oldest first.
    latest: VecDeque<(u64, String)>,
    serial: u64,
    warnings: usize,
    has_lost_lines: bool,
}

impl Journal {
    pub(crate) fn new(log: Option<Arc<File>>) -> Self {
        Self { log, notices: Mutex::default() }
    }

    pub(crate) fn allowed(&self, host: &Host, port: u16) {
        self.write("allowed", host, Some(port), None);
    }

    pub(crate) fn would_block(&self, host: &Host, port: u16, why: &str) {
        self.write("would_block", host, Some(port), Some(why));
        self.tell(format!("would block {}: {why}", host.with_port(port)));
    }

    /// A name alone has no `port`. It gives what was told.
    pub(crate) fn refused(&self, host: &Host, port: Option<u16>, refusal: &Refusal) -> String {
        let (decision, what, why) = match refusal {
            Refusal::Blocked(why) => ("blocked", "blocked", why),
            Refusal::Failed(why) => ("failed", "cannot reach", why),
        };
        self.write(decision, host, port, Some(why));
        let place = port.map_or_else(|| host.to_string(), |port| host.with_port(port));
        let notice = format!("{what} {place}: {why}");
        self.tell(notice.clone());
        notice
    }

    /// What was told after the serial `after`, and the latest serial.
    pub(crate) fn since(&self, after: u64) -> (Vec<String>, u64) {
        let notices = self.notices.lock();
        let new = notices.latest.iter().filter(|(serial, _)| *serial > after);
        (new.map(|(_, text)| text.clone()).collect(), notices.serial)
    }

    pub(crate) fn tell(&self, text: String) {
        let mut notices = self.notices.lock();
        if let Some(at) = notices.latest.iter().position(|(_, earlier)| *earlier == text) {
            notices.latest.remove(at);
        } else {
            notices.warnings += 1;
            match notices.warnings {
                ..MAX_NOTICES => tracing::warn!("{text}"),
                MAX_NOTICES => tracing::warn!("{text}; further ones are only in --egress-log"),
                _ => {}
            }
        }
        if notices.latest.len() == MAX_NOTICES {
            notices.latest.pop_front();
        }
        notices.serial += 1;
        let serial = notices.serial;
        notices.latest.push_back((serial, text));
    }

    fn write(&self, decision: &str, host: &Host, port: Option<u16>, why: Option<&str>) {
        let Some(mut log) = self.log.as_deref() else { return };
        let line = json!({
            "egress_version": VERSION,
            "time": Timestamp::from(SystemTime::now()),
            "decision": decision,
            "host": host.to_string(),
            "port": port,
            "reason": why,
        });
        if let Err(cause) = log.write_all(format!("{line}\n").as_bytes())
            && !std::mem::replace(&mut self.notices.lock().has_lost_lines, true)
        {
            tracing::warn!(%cause, "the log of connections is losing lines");
        }
    }
}
