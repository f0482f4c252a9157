//! What a daemon and its worker say to each other. Both are of one build.
//!
//! The socket first carries an [`Assignment`], after its length and with the pages of shared counters.
//! Then it carries the stdio framing: an [`Order`] or an [`Event`] as text, and data frames as they are.

use std::path::PathBuf;

use eip_spec::DevicePath;
use eip_spec::frame::Message;
use eip_spec::types::{Boundary, DirectoryList, DirectoryListResult};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::Outcome;
use crate::base::fence::FenceRules;
use crate::methods::{Controlled, Ended};
use crate::sys::confine::Confinement;

#[derive(Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) confinement: Confinement,
    pub(crate) keys: Value,
    pub(crate) fence: Option<FenceRules>,
    pub(crate) private: PathBuf,
    pub(crate) checkpoints: Option<PathBuf>,
    pub(crate) device_id: String,
    pub(crate) generation: u64,
    pub(crate) boundary: Boundary,
    pub(crate) first_serial: u64,
    pub(crate) task: Task,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Only to say, with one byte, that it could start.
    Probe,
    ListDirectories(DirectoryList),
    Serve {
        session_id: String,
        directory: DevicePath,
        /// Whether the daemon has resolved the folder, which the worker's user may be unable to enter.
        is_resolved: bool,
    },
}

/// From the daemon.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order<'a> {
    Call {
        id: u64,
        method: &'a str,
        #[serde(borrow)]
        params: &'a RawValue,
    },
    /// The Session's policy, at the start and after each update.
    Egress(Controlled),
    /// The host's connection has changed.
    AbortTransfers,
    /// Its answer lists the commands that run.
    Survey {
        id: u64,
    },
    Terminate,
    Close,
}

/// From the worker.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event<'a> {
    /// What has come of its task. Nothing but a `Log` goes before it.
    Began(Outcome<Beginning>),
    Answer {
        id: u64,
        #[serde(borrow)]
        answer: Result<&'a RawValue, eip_spec::Error>,
    },
    CommandEnded,
    /// The same in full, for the audit log.
    Ended(Ended),
    Closed {
        is_clean: bool,
    },
    /// A warning, for the daemon's log.
    Log(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Beginning {
    Listed(DirectoryListResult),
    /// In this folder.
    Serving(DevicePath),
}

pub(crate) fn message(said: &impl Serialize) -> Message {
    Message::Control(serde_json::to_string(said).expect("these types are all JSON"))
}
