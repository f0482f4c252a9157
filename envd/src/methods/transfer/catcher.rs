//! `x.port.catch`: for a Device with no network, whose gateway is on the host. It decides nothing.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;

use eip_egress::Names;
use eip_spec::types::{XPortCatch, XPortListenResult, XPortMissed, XPortMissedResult};
use parking_lot::Mutex;
use tokio::net::UdpSocket;
use tokio::sync::mpsc::Sender;

use super::listener::{Arrival, Door, gone, refusal, register};
use crate::base::Outcome;
use crate::methods::{Op, port};
use crate::sys::Failures;

/// Each has a socket for every port.
const MAX_NAMES: usize = 128;
const MAX_MISSES: usize = 64;

/// What can be known of the connections that found no door.
#[derive(Debug)]
pub(super) struct Misses {
    at_start: Failures,
    lookups: Mutex<Lookups>,
}

#[derive(Debug, Default)]
struct Lookups {
    /// Each name that no connection has followed, with the serial of its latest time. Oldest first.
    in_vain: VecDeque<(u64, String)>,
    serial: u64,
}

impl Lookups {
    fn add(&mut self, name: &str) {
        self.remove(name);
        if self.in_vain.len() == MAX_MISSES {
            self.in_vain.pop_front();
        }
        self.serial += 1;
        self.in_vain.push_back((self.serial, name.into()));
    }

    fn remove(&mut self, name: &str) {
        self.in_vain.retain(|(_, earlier)| earlier != name);
    }
}

pub(crate) async fn catch(op: Op, params: XPortCatch) -> Outcome<XPortListenResult> {
    let XPortCatch { ports, loopback_ports, .. } = params;
    ports.iter().chain(&loopback_ports).try_for_each(|&port| port::check_allowed(&op, port))?;
    let dns = UdpSocket::bind((Names::SERVER, 53)).await.map_err(|cause| refusal(53, &cause))?;
    let mut doors = Vec::new();
    for port in loopback_ports {
        doors.push(Door::open(Ipv4Addr::LOCALHOST.into(), port, None).await?);
    }
    let misses = Arc::new(Misses { at_start: Failures::so_far(), lookups: Mutex::default() });
    let result = register(&op, |arrivals| serve(dns, ports, doors, arrivals, misses.clone()))?;
    *op.resources.listeners.lock().misses(&result.listener)? = Some(misses);
    Ok(result)
}

pub(crate) async fn missed(op: Op, params: XPortMissed) -> Outcome<XPortMissedResult> {
    let misses =
        op.resources.listeners.lock().misses(&params.listener)?.clone().ok_or_else(gone)?;
    let (now, lookups) = (Failures::so_far(), misses.lookups.lock());
    let new = lookups.in_vain.iter().filter(|(serial, _)| *serial > params.cursor);
    Ok(XPortMissedResult::new(
        new.map(|(_, name)| name.clone()).collect(),
        now.refused.saturating_sub(misses.at_start.refused),
        now.unroutable.saturating_sub(misses.at_start.unroutable),
        lookups.serial,
    ))
}

async fn serve(
    dns: UdpSocket,
    ports: Vec<u16>,
    mut doors: Vec<Door>,
    arrivals: Sender<Arrival>,
    misses: Arc<Misses>,
) {
    let (mut names, mut query) = (Names::new(MAX_NAMES), [0; 1232]);
    loop {
        let arriving = async { (arrivals.reserve().await, Door::next(&doors).await) };
        let (len, asker) = tokio::select! {
            (room, arrival) = arriving => {
                let Ok(room) = room else { return };
                arrival.name.iter().for_each(|name| misses.lookups.lock().remove(name));
                room.send(arrival);
                continue;
            }
            Ok(asked) = dns.recv_from(&mut query) => asked,
        };
        let mut asked = None;
        let reply = Names::answer(&query[..len], |name| {
            misses.lookups.lock().add(name);
            Some(asked.insert((name.to_owned(), names.address_of(name))).1)
        });
        if let Some((name, address)) = asked
            && !doors.iter().any(|door| door.name.as_ref() == Some(&name))
        {
            doors.retain(|door| door.name.as_ref().is_none_or(|name| names.has(name)));
            for &port in &ports {
                match Door::open(address.into(), port, Some(&name)).await {
                    Ok(door) => doors.push(door),
                    Err(error) => tracing::warn!("{error}"),
                }
            }
        }
        if let Some(reply) = reply {
            // The asker will try again.
            _ = dns.send_to(&reply, asker).await;
        }
    }
}
