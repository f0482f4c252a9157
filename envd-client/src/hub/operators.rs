//! One connection of an operator to one Device.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::extract::ws::WebSocket;
use eip_serving::Caller;
use eip_serving::audit::Entry;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::roll::Member;
use crate::connection::host::messages;
use crate::relay::{Conclude, Witness};
use crate::{Error, Relay, Result};

/// How long one request waits for a Device that is away. Its client then asks again.
const HOLD_TIME: Duration = Duration::from_secs(2);

impl Shared {
    /// The one relay of the Device, as it is connected now.
    pub(super) async fn relay_to(&self, member: &Member) -> Result<Relay> {
        let connected = tokio::time::timeout(HOLD_TIME, self.host.wait_for(&member.device_id));
        let Ok(device) = connected.await else {
            let listed = member.listed();
            let why = match (listed.fault, listed.last_seen) {
                (Some(fault), _) => fault,
                (None, Some(time)) => format!("it was last seen at {time}"),
                (None, None) => "its daemon has never dialled".into(),
            };
            return Err(Error::Connection(format!("{} is not connected: {why}", member.name)));
        };
        let relay = &mut member.state.lock().relay;
        relay.take_if(|relay| relay.device().last_link().is_err());
        Ok(relay.get_or_insert_with(|| Relay::new(device)).clone())
    }

    /// `withdrawn` ends the connection.
    pub(super) async fn operate(
        self: Arc<Self>,
        (member, relay): (Arc<Member>, Relay),
        socket: WebSocket,
        caller: Caller,
        withdrawn: CancellationToken,
    ) {
        let _counted = self.counts.operators.clone();
        let (device, token) = (&member.name, caller.token.as_deref());
        tracing::debug!(device, token, "an operator has connected");
        let (incoming, sink) = messages(socket, "the operator");
        let witness = self.clone().witness(Entry::of(&caller).with("device", device));
        // When the hub stops, no failure that this causes may reach an operator, who will send again.
        tokio::select! {
            biased;
            () = withdrawn.cancelled() => {}
            ended = relay.serve_witnessed(incoming, sink, Some(witness)) => {
                tracing::debug!(device, in_good_order = ended.is_ok(), "an operator has left");
            }
        }
    }

    fn witness(self: Arc<Self>, who: Entry) -> Witness {
        Box::new(move |method, request| {
            self.counts.calls.fetch_add(1, Relaxed);
            let audit = self.audit.as_ref();
            let Some(call) = audit.and_then(|it| it.begin(who.clone(), false, method, request))
            else {
                return Ok(None);
            };
            if let Err(refusal) = call.permit() {
                call.conclude(Err(&refusal));
                return Err(refusal);
            }
            let conclude: Conclude = Box::new(|answer| {
                if let Some(started) = call.conclude(answer) {
                    started.leave();
                }
            });
            Ok(Some(conclude))
        })
    }
}
