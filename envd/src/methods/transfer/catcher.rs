//! `x.port.catch`: for a Device with no network, whose gateway is on the host. It decides nothing.

use std::net::Ipv4Addr;

use eip_egress::Names;
use eip_spec::types::{XPortCatch, XPortListenResult};
use tokio::net::UdpSocket;
use tokio::sync::mpsc::Sender;

use super::listener::{Arrival, Door, refusal, register};
use crate::base::Outcome;
use crate::methods::{Op, port};

/// Each has a socket for every port.
const MAX_NAMES: usize = 128;

pub(crate) async fn catch(op: Op, params: XPortCatch) -> Outcome<XPortListenResult> {
    let XPortCatch { ports, loopback_ports, .. } = params;
    ports.iter().chain(&loopback_ports).try_for_each(|&port| port::check_allowed(&op, port))?;
    let dns = UdpSocket::bind((Names::SERVER, 53)).await.map_err(|cause| refusal(53, &cause))?;
    let mut doors = Vec::new();
    for port in loopback_ports {
        doors.push(Door::open(Ipv4Addr::LOCALHOST.into(), port, None).await?);
    }
    register(&op, |arrivals| serve(dns, ports, doors, arrivals))
}

async fn serve(dns: UdpSocket, ports: Vec<u16>, mut doors: Vec<Door>, arrivals: Sender<Arrival>) {
    let (mut names, mut query) = (Names::new(MAX_NAMES), [0; 1232]);
    loop {
        let arriving = async { (arrivals.reserve().await, Door::next(&doors).await) };
        let (len, asker) = tokio::select! {
            (room, arrival) = arriving => {
                let Ok(room) = room else { return };
                room.send(arrival);
                continue;
            }
            Ok(asked) = dns.recv_from(&mut query) => asked,
        };
        let mut asked = None;
        let reply = Names::answer(&query[..len], |name| {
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
