//! Reaching a server. A name is resolved once, and only an answer that has been checked is dialled.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_util::either::Either;

use crate::hello::Duplex;
use crate::host::{self, Host};
use crate::journal::Refusal;
use crate::proxy::{Proxies, Proxy};
use crate::rules::Rules;

/// Each takes a thread.
const MAX_LOOKUPS: usize = 16;
const MAX_ADDRESSES: usize = 8;
/// How long an address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// Only a resolver that makes its answers up has one in `198.18.0.0/15` for this.
const PUBLIC_NAME: &str = "example.com";

/// A socket, or a tunnel through a proxy or from a container.
pub(crate) type Stream = Either<TcpStream, Box<dyn Duplex>>;

pub(crate) enum Way<'a> {
    /// These have been checked.
    Direct(Vec<IpAddr>),
    Through(Proxy<'a>),
}

impl Way<'_> {
    pub(crate) async fn dial(&self, host: &Host, port: u16) -> Result<Stream, Refusal> {
        match self {
            Self::Direct(addresses) => connect(addresses, port).await.map(Either::Left),
            Self::Through(proxy) => proxy.tunnel(host, port).await.map(Either::Right),
        }
    }
}

pub(crate) struct Dialler {
    proxies: Proxies,
    lookups: Arc<Semaphore>,
}

impl Dialler {
    pub(crate) fn new(proxies: Proxies) -> Self {
        Self { proxies, lookups: Semaphore::new(MAX_LOOKUPS).into() }
    }

    /// For a host that the policy admits.
    pub(crate) async fn way(
        &self,
        rules: &Rules,
        host: &Host,
        port: u16,
    ) -> Result<Way<'_>, Refusal> {
        let blocked = |why| Err(Refusal::Blocked(remedy(rules, why, host, port)));
        let found = match host {
            Host::Name(name) => match rules.pinned(name) {
                pinned if pinned.is_empty() => self.look_up(name).await,
                pinned if rules.opens_pin(name, port) => return Ok(Way::Direct(pinned)),
                _ => return blocked("this port is not allowed"),
            },
            &Host::Address(address) => Ok(host::meanings(address)),
        };
        let (found, proxy) = match (found, self.proxies.for_host(host, port)) {
            // Behind a proxy, often only that can resolve a public name.
            (Err(_), Some(proxy)) => return Ok(Way::Through(proxy)),
            (found, proxy) => (found?, proxy.filter(|proxy| proxy.carries(port))),
        };
        let is_made_up = self.is_made_up(host, &found).await;
        // Such a name could lead to this machine, so its databases and debug ports stay shut.
        let is_named = host.name().is_some_and(|name| rules.names(name, Some(port)));
        if is_made_up && !is_named && ![80, 443].contains(&port) {
            return blocked("this machine's resolver hides its address, which cannot be checked");
        }
        let own = own_addresses().map_err(Refusal::failed)?;
        let is_outside = |address: &IpAddr| {
            (host::is_public(*address) || is_made_up && may_be_made_up(address))
                && !own.contains(address)
        };
        let mut usable = found.clone();
        usable.retain(|it| is_outside(it) || rules.has_address(*it, port));
        match (found.first(), proxy) {
            (Some(&inside), _) if usable.is_empty() => Err(is_inside(rules, host, inside, port)),
            (_, Some(proxy)) if found.iter().all(is_outside) => Ok(Way::Through(proxy)),
            _ => Ok(Way::Direct(usable)),
        }
    }

    /// A VPN such as Clash or Surge gives each name a stand-in of its own. Elsewhere that range is private.
    async fn is_made_up(&self, host: &Host, found: &[IpAddr]) -> bool {
        host.name().is_some()
            && !host.is_local_name()
            && found.iter().any(may_be_made_up)
            && self.look_up(PUBLIC_NAME).await.is_ok_and(|found| found.iter().any(may_be_made_up))
    }

    async fn look_up(&self, name: &str) -> Result<Vec<IpAddr>, Refusal> {
        let turn = self.lookups.clone().acquire_owned().await.map_err(Refusal::failed)?;
        let name = name.to_owned();
        let looking = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            (&*name, 0).to_socket_addrs()
        });
        let found = looking.await.map_err(Refusal::failed)?;
        let found = found.map_err(|_| Refusal::Failed("the name does not resolve".into()))?;
        Ok(found.map(|address| address.ip().to_canonical()).collect())
    }
}

fn may_be_made_up(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V4(four) if matches!(four.octets(), [198, 18..=19, ..]))
}

/// Says `why`, and which flags would allow it.
pub(crate) fn remedy(rules: &Rules, why: &str, host: &Host, port: u16) -> String {
    format!("{why}; {} would allow it", rules.allowing(&host.with_port(port)))
}

pub(crate) fn is_inside(rules: &Rules, host: &Host, address: IpAddr, port: u16) -> Refusal {
    const WHAT: &str = "of this machine or of a private network";
    Refusal::Blocked(match host {
        Host::Name(name) => {
            // Without a port, the pin would open every one of that address.
            let flags = rules.allowing(&host.with_port(port));
            format!("it has an address {WHAT}; {flags} --resolve {name}={address} would allow it")
        }
        Host::Address(_) => remedy(rules, &format!("it is an address {WHAT}"), host, port),
    })
}

/// A server that listens on all of them trusts a firewall that these connections would not pass.
fn own_addresses() -> nix::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let four = address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip()));
        four.or_else(|| address.as_sockaddr_in6().map(|it| IpAddr::V6(it.ip())))
    });
    Ok(addresses.collect())
}

/// Both families get an early turn, since one may be broken.
fn in_turns(addresses: &[IpAddr], port: u16) -> Vec<SocketAddr> {
    let (four, six): (Vec<IpAddr>, Vec<_>) = addresses.iter().partition(|it| it.is_ipv4());
    let turns = (0..MAX_ADDRESSES / 2).flat_map(|at| [four.get(at), six.get(at)]).flatten();
    turns.map(|&address| SocketAddr::new(address, port)).collect()
}

async fn connect(addresses: &[IpAddr], port: u16) -> Result<TcpStream, Refusal> {
    let (mut waiting, mut trying) =
        (in_turns(addresses, port).into_iter(), FuturesUnordered::new());
    let mut failure = None;
    loop {
        trying.extend(waiting.next().map(TcpStream::connect));
        match tokio::time::timeout(HEAD_START, trying.next()).await {
            Ok(Some(Ok(socket))) => {
                // A connection works without it, only more slowly.
                _ = socket.set_nodelay(true);
                return Ok(socket);
            }
            Ok(Some(Err(cause))) => _ = failure.get_or_insert(Refusal::failed(cause)),
            Ok(None) => {
                return Err(failure.unwrap_or_else(|| Refusal::Failed("it has no address".into())));
            }
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_for_a_name_inside_opens_only_its_port() {
        let (rules, host) = (Rules::new(&[], &[]).unwrap(), Host::Name("app.test".into()));
        let Refusal::Blocked(advice) = is_inside(&rules, &host, [127, 0, 0, 1].into(), 81) else {
            panic!("it was not blocked")
        };
        assert!(
            advice.contains("--allow-host app.test:81 --resolve app.test=127.0.0.1"),
            "{advice}"
        );
    }
}
