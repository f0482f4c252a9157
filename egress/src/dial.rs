//! Reaching a server. A name is resolved once, and only an answer that has been checked is dialled.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::Empty;
use hyper::Request;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::host::{self, Host};
use crate::journal::Refusal;
use crate::rules::Rules;

/// Each takes a thread.
const MAX_LOOKUPS: usize = 16;
const LOCAL_DOMAINS: [&str; 5] =
    [".home.arpa", ".internal", ".local", ".localdomain", ".localhost"];
const MAX_ADDRESSES: usize = 8;
/// How long an address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub(crate) struct Dialler {
    proxies: Matcher,
    lookups: Arc<Semaphore>,
}

impl Dialler {
    pub(crate) fn new() -> Self {
        Self { proxies: Matcher::from_env(), lookups: Semaphore::new(MAX_LOOKUPS).into() }
    }

    /// For a host that the policy admits.
    pub(crate) async fn dial(
        &self,
        rules: &Rules,
        host: &Host,
        port: u16,
    ) -> Result<TcpStream, Refusal> {
        let found = match host {
            Host::Name(name) => match &rules.pinned(name)[..] {
                [] => self.look_up(name).await,
                pinned if rules.opens_pin(name, port) => return connect(pinned, port).await,
                _ => {
                    return Err(Refusal::Blocked(remedy(
                        rules,
                        "this port is not allowed",
                        host,
                        port,
                    )));
                }
            },
            // `localhost` may mean either.
            Host::Address(IpAddr::V4(Ipv4Addr::LOCALHOST)) => {
                Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
            }
            &Host::Address(address) => Ok(vec![address]),
        };
        let (found, proxy) = match (found, self.proxy(host, port)) {
            // Behind a proxy, often only that can resolve a public name.
            (Err(_), Some(proxy)) => return tunnel(&proxy, host, port).await,
            // Most proxies refuse other ports, where ssh and databases are.
            (found, proxy) => (found?, proxy.filter(|_| [80, 443].contains(&port))),
        };
        let own = own_addresses().map_err(Refusal::failed)?;
        let is_outside = |address: &IpAddr| host::is_public(*address) && !own.contains(address);
        let mut usable = found.clone();
        usable.retain(|it| is_outside(it) || rules.has_address(*it, port));
        match (found.first(), proxy) {
            (Some(&inside), _) if usable.is_empty() => Err(is_inside(rules, host, inside, port)),
            (_, Some(proxy)) if found.iter().all(is_outside) => tunnel(&proxy, host, port).await,
            _ => connect(&usable, port).await,
        }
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

    fn proxy(&self, host: &Host, port: u16) -> Option<Intercept> {
        let scheme = if port == 80 { "http" } else { "https" };
        // A proxy would take such a name for one of its own network.
        let is_local = host.name().is_some_and(|name| {
            !name.contains('.') || LOCAL_DOMAINS.iter().any(|domain| name.ends_with(domain))
        });
        let url = format!("{scheme}://{}", host.with_port(port)).parse().ok()?;
        self.proxies.intercept(&url).filter(|_| !is_local)
    }
}

/// Says `why`, and which flags would allow it.
pub(crate) fn remedy(rules: &Rules, why: &str, host: &Host, port: u16) -> String {
    format!("{why}; {} would allow it", allowing(rules, host, port))
}

/// Alone, the first `--allow-host` would shut out all others.
fn allowing(rules: &Rules, host: &Host, port: u16) -> String {
    let others = if rules.is_usual() { "--allow-host '*' " } else { "" };
    format!("{others}--allow-host {}", host.with_port(port))
}

pub(crate) fn is_inside(rules: &Rules, host: &Host, address: IpAddr, port: u16) -> Refusal {
    const WHAT: &str = "of this machine or of a private network";
    Refusal::Blocked(match host {
        Host::Name(name) => {
            // Without a port, the pin would open every one of that address.
            let flags = allowing(rules, host, port);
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

async fn tunnel(proxy: &Intercept, host: &Host, port: u16) -> Result<TcpStream, Refusal> {
    let (url, target) = (proxy.uri(), host.with_port(port));
    let asking = async {
        if url.scheme_str() != Some("http") {
            return Err("its URL must begin with http://".into());
        }
        let name = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let socket = TcpStream::connect((name, url.port_u16().unwrap_or(80))).await?;
        socket.set_nodelay(true)?;
        let mut request = Request::connect(&target).header(HOST, &target);
        if let Some(credentials) = proxy.basic_auth() {
            request = request.header(PROXY_AUTHORIZATION, credentials);
        }
        let request = request.body(Empty::<Bytes>::new())?;
        let mut builder = hyper::client::conn::http1::Builder::new();
        // Some proxies know a header only by its usual spelling.
        let (mut sender, connection) =
            builder.title_case_headers(true).handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection.with_upgrades());
        let answer = sender.send_request(request).await?;
        if !answer.status().is_success() {
            return Err(format!("it answered {}", answer.status()).into());
        }
        let parts = hyper::upgrade::on(answer).await?.downcast::<TokioIo<TcpStream>>().ok();
        let parts = parts.filter(|it| it.read_buf.is_empty()).ok_or("the server spoke first")?;
        Ok::<_, crate::response::Fault>(parts.io.into_inner())
    };
    asking.await.map_err(|cause| Refusal::Failed(format!("through this machine's proxy: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_for_a_name_inside_opens_only_its_port() {
        let (rules, host) = (Rules::new(&[], &[]).unwrap(), Host::Name("app.test".into()));
        let Refusal::Blocked(advice) = is_inside(&rules, &host, Ipv4Addr::LOCALHOST.into(), 81)
        else {
            panic!("it was not blocked")
        };
        assert!(
            advice.contains("--allow-host app.test:81 --resolve app.test=127.0.0.1"),
            "{advice}"
        );
    }
}
