//! Commands that outlive their host. Each has a parked Session to itself.

use eip_spec::types::ProcessSummary;
use envd_client::{Child, Device, Result, Session};

/// A command that was left running, or has ended since.
#[derive(Debug)]
pub struct Detached {
    /// What a person knows it by.
    pub id: String,
    /// Its command line and status.
    pub summary: ProcessSummary,
    session: Session,
}

impl Detached {
    /// All that a Device has, oldest first.
    pub async fn all(device: &Device) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for session in device.parked_sessions().await? {
            let processes = match session.queueing().processes().await {
                // It had finished, and has made room for another.
                Err(error) if error.is_session_over() => continue,
                processes => processes?,
            };
            all.extend(processes.into_iter().map(|summary| Self {
                id: Self::id_of(device, &summary.handle),
                summary,
                session: session.clone(),
            }));
        }
        all.sort_by_key(|command| command.summary.status.started_at);
        Ok(all)
    }

    /// Handles start from 1 at each start of a daemon. An id from before names no later command.
    pub fn id_of(device: &Device, handle: &str) -> String {
        let start = device.descriptor().generation & 0xffff;
        format!("{start:04x}-{}", handle.trim_start_matches("process-"))
    }

    /// The command itself, to read or to end.
    pub async fn child(&self) -> Result<Child> {
        self.session.child(&self.summary.handle).await
    }
}
