//! One connection of a daemon, from its `initialize` to the end of its grace.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use axum::extract::ws::WebSocket;
use eip_serving::Caller;
use eip_serving::audit::Entry;
use eip_spec::types::{DeviceDescriptor, InitializeResult};
use eip_spec::{ErrorType, Sha256Digest};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::records::Sighting;
use super::roll::Member;
use crate::carrier::Link;
use crate::connection::device::introduce;
use crate::connection::host::{framed, grace};
use crate::{Device, Error};

/// A daemon that leaves this much unread is cut off.
const MAX_BACKLOG_BYTES: usize = 256 << 20;

/// A daemon that has shown a Device's token.
pub(super) struct Dialler {
    pub(super) hub: Arc<Shared>,
    pub(super) member: Arc<Member>,
    pub(super) token: Sha256Digest,
    pub(super) caller: Caller,
}

impl Dialler {
    /// `withdrawn` ends the connection.
    pub(super) async fn attend(
        self,
        socket: WebSocket,
        withdrawn: CancellationToken,
        slot: OwnedSemaphorePermit,
    ) {
        let link = Arc::new(Link::Framed(framed(socket).limit_backlog(MAX_BACKLOG_BYTES)));
        // Most of a connection's life is the wait below, which should not hold the memory for this.
        let arriving = Box::pin(async {
            tokio::select! {
                biased;
                () = withdrawn.cancelled() => None,
                device = self.arrive(&link) => device,
                () = link.lost() => None,
            }
        });
        let Some(device) = arriving.await else { return };
        withdrawn.run_until_cancelled(link.lost()).await;
        link.abandon("the hub has ended the connection");
        self.leave(&link);
        drop(slot);
        self.member.revoked.run_until_cancelled(self.hub.host.outlast(&device, &link)).await;
        if self.member.revoked.is_cancelled() {
            self.hub.host.forget(&device, &link, "the hub has revoked the Device");
        }
        self.member.state.lock().relay.take_if(|relay| relay.device().last_link().is_err());
    }

    async fn arrive(&self, link: &Arc<Link>) -> Option<Device> {
        let Self { hub, member, .. } = self;
        let InitializeResult { server, descriptor, .. } =
            match introduce(link, Some(member.device_id.clone())).await {
                Ok(result) => result,
                Err(fault) => {
                    self.refuse(&fault.into());
                    return None;
                }
            };
        if !self.end_earlier_tokens() {
            self.give_way(&descriptor).await;
        }
        let mut waiting = None;
        let device = hub
            .host
            .claim(link, &descriptor, || _ = waiting.get_or_insert_with(|| self.wait()))
            .await;
        drop(waiting);

        let mut state = member.state.lock();
        state.sighting = Some(Sighting {
            time: SystemTime::now().into(),
            version: format!("{:.64}", server.version),
            address: self.address(),
            generation: descriptor.generation,
            had_copy: false,
        });
        (state.arrivals, state.fault) = (state.arrivals + 1, None);
        hub.counts.arrivals.fetch_add(1, Relaxed);
        hub.sighted.notify_one();
        tracing::info!(device = member.name, address = self.address(), "a Device has connected");
        hub.record(self.entry(), "connected");
        Some(device)
    }

    /// The first use of a new token ends what the earlier ones have. Tells whether this was one.
    fn end_earlier_tokens(&self) -> bool {
        let mut state = self.member.state.lock();
        if state.record.token_sha256 != self.token || state.earlier_tokens.is_empty() {
            return false;
        }
        state.earlier_tokens.clear();
        let holder = self.hub.host.device(&self.member.device_id);
        if let Some(link) = holder.and_then(|holder| holder.last_link().ok()) {
            link.abandon("a daemon with a newer token has taken its place");
        }
        true
    }

    /// When a proxy or the hub restarts, a copy may dial before the daemon that has the jobs.
    async fn give_way(&self, descriptor: &DeviceDescriptor) {
        let is_other = |seen: &Sighting| seen.had_copy && seen.generation != descriptor.generation;
        let seen = self.member.state.lock().seen();
        if seen.as_ref().is_some_and(is_other) {
            // If that one stays away, its jobs are gone.
            _ = timeout(grace(descriptor), self.hub.host.wait_for(&descriptor.device_id)).await;
        }
    }

    fn wait(&self) -> Waiting<'_> {
        let (device, address) = (&self.member.name, self.address());
        tracing::warn!(
            device,
            address,
            "another daemon has this Device's identity; the later one waits"
        );
        self.hub.record(self.entry(), "copy");
        self.member.state.lock().copies.push(address);
        self.hub.sighted.notify_one();
        Waiting(self)
    }

    fn refuse(&self, cause: &Error) {
        let Member { name, device_id, .. } = &*self.member;
        let fault = match cause.is(ErrorType::ProtocolIncompatible) {
            true => format!(
                "a daemon with another id or protocol has its token; start that with --device-id {device_id}"
            ),
            false => format!("its daemon could not be initialized: {:.256}", cause.to_string()),
        };
        tracing::warn!(device = name, address = self.address(), fault, "a daemon was not taken");
        self.hub.turn_away(&self.caller, &format!("{name}: its daemon could not be initialized"));
        self.member.state.lock().fault = Some(fault);
    }

    fn leave(&self, link: &Link) {
        let mut state = self.member.state.lock();
        state.sighting = state.seen();
        (state.arrivals, state.expected_since) = (state.arrivals - 1, Instant::now());
        self.hub.sighted.notify_one();
        if !self.hub.stopping.is_cancelled() {
            let cause = link.loss().map(|cause| format!("{:.256}", cause.to_string()));
            tracing::info!(device = self.member.name, cause, "a Device has left");
            self.hub.record(self.entry(), "disconnected");
        }
    }

    fn entry(&self) -> Entry {
        Entry::of(&self.caller).with("device", &self.member.name)
    }

    fn address(&self) -> String {
        let peer = self.caller.peer.map_or("this machine".into(), |peer| peer.to_string());
        match &self.caller.forwarded_for {
            Some(origin) => format!("{origin} by {peer}"),
            None => peer,
        }
    }
}

/// A daemon is listed as a copy while this lasts.
struct Waiting<'a>(&'a Dialler);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let (mut state, address) = (self.0.member.state.lock(), self.0.address());
        state.copies.retain(|copy| *copy != address);
        state.copy_left_at = Some(Instant::now());
    }
}
