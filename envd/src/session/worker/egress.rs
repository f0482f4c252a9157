//! A worker's gateway. It is in the daemon, so no secret is ever in the worker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{io, net};

use eip_spec::Method;
use eip_spec::types::{EgressStatus, EgressUpdateResult, XEgressNotices, XEgressNoticesResult};
use futures_util::FutureExt;
use serde_json::value::RawValue;
use tokio::net::{TcpListener, UdpSocket};

use super::Worker;
use super::channel::{Order, message};
use crate::base::Outcome;
use crate::base::answer::{Answer, answer, read};
use crate::config::Gateway;
use crate::methods::Controlled;

#[derive(Debug)]
pub(super) struct Egress {
    pub(super) gateway: Arc<Gateway>,
    pub(super) trust: BTreeMap<String, String>,
}

impl Worker {
    pub(in crate::session) fn egress(&self) -> Option<EgressStatus> {
        self.egress.as_ref().map(|egress| egress.gateway.status())
    }

    /// Serves its `sockets` until it is dismissed. Without a gateway they close, and it has no network.
    pub(super) fn serve_network(
        &self,
        sockets: Option<(net::TcpListener, net::UdpSocket)>,
    ) -> io::Result<()> {
        let Some(egress) = &self.egress else { return Ok(()) };
        let (listener, dns) =
            sockets.ok_or_else(|| io::Error::other("its sockets did not arrive"))?;
        listener.set_nonblocking(true).and(dns.set_nonblocking(true))?;
        let (listener, dns) = (TcpListener::from_std(listener)?, UdpSocket::from_std(dns)?);
        let serving = egress.gateway.clone().serve(listener, dns);
        self.tasks.spawn(self.link.dismissed.clone().run_until_cancelled_owned(serving).map(drop));
        self.announce(egress);
        Ok(())
    }

    /// `None` for a method that is the worker's.
    pub(super) fn answer_for_gateway(
        &self,
        method: Method,
        params: &RawValue,
    ) -> Outcome<Option<Answer>> {
        Ok(match (method, &self.egress) {
            (Method::EgressUpdate, Some(egress)) => {
                let status = egress.gateway.update(read(params)?)?;
                self.announce(egress);
                Some(answer(EgressUpdateResult::new(status)))
            }
            (Method::XEgressNotices, Some(egress)) => {
                let (notices, next) =
                    egress.gateway.notices(read::<XEgressNotices>(params)?.cursor);
                Some(answer(XEgressNoticesResult::new(notices, next)))
            }
            _ => None,
        })
    }

    /// The worker has it before any later call.
    fn announce(&self, egress: &Egress) {
        let controlled =
            Controlled { status: egress.gateway.status(), trust: egress.trust.clone() };
        self.link.outbox.send(message(&Order::Egress(controlled)));
    }
}
