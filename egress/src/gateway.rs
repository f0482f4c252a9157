//! One Session's gateway, and the way of a connection through it.

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use eip_spec::Error;
use eip_spec::types::{EgressPolicy, EgressStatus, EgressUpdate};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use nix::sys::socket::{getsockopt, sockopt::OriginalDst};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::dial::{self, Stream, Way};
use crate::excuse;
use crate::gate::Gate;
use crate::hello::{self, Duplex, Hello};
use crate::host::{self, Host};
use crate::intercept::{self, Interception};
use crate::journal::{Journal, Refusal};
use crate::names::Names;
use crate::policy::{Policy, invalid};
use crate::proxy::Forwarding;
use crate::trust::{Authority, Trust};

const MAX_CONNECTIONS: usize = 256;
const MAX_NAMES: usize = 16384;
const DIAL_PATIENCE: Duration = Duration::from_secs(30);
const BUFFER_BYTES: usize = 64 << 10;

/// Makes dropping it a reset, because a stream that was cut must not pass for a whole one. A tunnel has
/// no reset.
fn abort(stream: &Stream) {
    if let Either::Left(socket) = stream {
        // It fails only if the connection has gone.
        _ = socket.set_zero_linger();
    }
}

/// Holds a Session's policy, its secrets and the key of its authority.
pub struct Gateway {
    gate: Arc<Gate>,
    policy: watch::Sender<Arc<Policy>>,
    /// It is made when a guest is first to trust it.
    authority: OnceLock<Authority>,
    journal: Arc<Journal>,
    room: Semaphore,
}

/// A connection that has been allowed.
enum Opened<'a> {
    /// With what the server has said so far.
    Passed(Stream, Vec<u8>),
    /// The host gets a secret.
    Intercepted(Box<TlsStream<Stream>>, &'a Authority),
    Forwarded(Forwarding),
}

impl Gateway {
    /// No error quotes a secret.
    pub fn open(gate: Arc<Gate>, policy: EgressPolicy) -> Result<Arc<Self>, Error> {
        let policy = checked(&gate, Policy::new(policy, &gate.rules)?)?;
        Ok(Arc::new(Self {
            policy: watch::Sender::new(policy),
            authority: OnceLock::new(),
            journal: Journal::new(gate.log.clone()).into(),
            room: Semaphore::new(MAX_CONNECTIONS),
            gate,
        }))
    }

    /// The policy, with sentinels for its secrets.
    pub fn status(&self) -> EgressStatus {
        self.policy.borrow().status()
    }

    /// Changes all or nothing. Connections that lose their permission are closed.
    pub fn update(&self, update: EgressUpdate) -> Result<EgressStatus, Error> {
        let mut outcome = Ok(self.status());
        self.policy.send_if_modified(|policy| {
            let next = policy.updated(update, &self.gate.rules);
            outcome = next.and_then(|next| checked(&self.gate, next)).map(|next| {
                *policy = next;
                policy.status()
            });
            outcome.is_ok()
        });
        outcome
    }

    /// What the guest needs in `folder` in order to trust servers. It is empty if its own roots do.
    ///
    /// No secret is put into a request before this has been called.
    pub fn trust(&self, folder: &str) -> Result<Trust, Error> {
        let Some(roots) = &self.gate.roots else { return Ok(Trust::default()) };
        if self.gate.allow_secrets && self.authority.get().is_none() {
            let made = Authority::new()?;
            self.authority.get_or_init(|| made);
        }
        Ok(roots.for_guest(self.authority.get(), folder))
    }

    /// What was blocked or has failed since the serial `after`, in words, and the latest serial.
    pub fn notices(&self, after: u64) -> (Vec<String>, u64) {
        self.journal.since(after)
    }

    /// For a guest whose attempts are not all caught: it has looked `name` up, and no connection has come.
    /// It `was_refused` one since, for all that is known.
    pub fn missed_name(&self, name: &str, was_refused: bool) {
        let Ok(name) = host::name(name) else { return };
        if was_refused {
            let flags = self.gate.rules.allowing(&format!("{name}:PORT"));
            let why = format!(
                "a container reaches only ports 80 and 443, and those that are named; {flags} would allow another"
            );
            self.journal.refused(&Host::Name(name), None, &Refusal::Blocked(why));
        } else {
            self.resolves(&name);
        }
    }

    /// For such a guest: it has dialled an address, and which one is not known.
    pub fn missed_address(&self) {
        let flags = self.gate.rules.allowing("NAME:PORT");
        self.journal.tell(format!(
            "blocked an address: a container reaches only names; {flags} --resolve NAME=ADDRESS would give it one"
        ));
    }

    /// Serves a network namespace that redirects its connections to `listener`. Dropping it ends them all.
    pub fn serve(self: Arc<Self>, listener: TcpListener, dns: UdpSocket) -> BoxFuture<'static, ()> {
        self.answer_and_accept(listener, dns).boxed()
    }

    async fn answer_and_accept(self: Arc<Self>, listener: TcpListener, dns: UdpSocket) {
        let names = Mutex::new(Names::new(MAX_NAMES));
        let answering = async {
            let mut query = [0; 1232];
            loop {
                let Ok((len, asker)) = dns.recv_from(&mut query).await else {
                    tokio::task::yield_now().await;
                    continue;
                };
                let resolve =
                    |name: &str| self.resolves(name).then(|| names.lock().address_of(name));
                if let Some(reply) = Names::answer(&query[..len], resolve) {
                    // The asker will try again.
                    _ = dns.send_to(&reply, asker).await;
                }
            }
        };
        let accepting = async {
            let mut connections = JoinSet::new();
            loop {
                while connections.try_join_next().is_some() {}
                let Ok((guest, _)) = listener.accept().await else {
                    // There are no descriptors left.
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    continue;
                };
                let Ok(meant) = getsockopt(&guest, OriginalDst) else { continue };
                let address = Ipv4Addr::from_bits(u32::from_be(meant.sin_addr.s_addr));
                let meant = SocketAddr::from((address, u16::from_be(meant.sin_port)));
                let name = names.lock().name_of(address).map(|name| Host::Name(name.into()));
                // A connection works without it, only more slowly.
                _ = guest.set_nodelay(true);
                let host = name.unwrap_or(Host::Address(meant.ip()));
                connections.spawn(self.clone().convey(Either::Left(guest), host, meant.port()));
            }
        };
        tokio::select! {
            () = answering => {}
            () = accepting => {}
        }
    }

    fn resolves(&self, name: &str) -> bool {
        let host = Host::Name(name.into());
        let refusal = self.judge(&self.policy.borrow(), &host, None).err();
        refusal.inspect(|refusal| drop(self.journal.refused(&host, None, refusal))).is_none()
    }

    /// Asks no one. It gives the reason that would have blocked it, if that is only to be recorded.
    fn judge(
        &self,
        policy: &Policy,
        host: &Host,
        port: Option<u16>,
    ) -> Result<Option<String>, Refusal> {
        let rules = &self.gate.rules;
        let is_destination =
            policy.lists(host).unwrap_or(host.name().is_some() || rules.has_list());
        if !is_destination {
            let why = "it is not among the Session's destinations; `egress.update` changes those";
            return Err(Refusal::Blocked(why.into()));
        }
        let is_listed = match (host, port) {
            (Host::Name(name), _) => rules.lists(name, port),
            (&Host::Address(address), Some(port))
                if host::meanings(address).into_iter().any(|it| rules.has_address(it, port)) =>
            {
                true
            }
            (&Host::Address(address), Some(port)) if !host::is_public(address) => {
                return Err(dial::is_inside(rules, host, address, port));
            }
            (Host::Address(_), _) => rules.has_all_public(port),
        };
        let why = || match port {
            Some(port) => dial::remedy(rules, "it is not an allowed host", host, port),
            None => format!("it is not an allowed host; --allow-host {host} would allow it"),
        };
        match is_listed {
            true => Ok(None),
            false if self.gate.record_only => Ok(Some(why())),
            false => Err(Refusal::Blocked(why())),
        }
    }

    /// Takes a connection that the guest meant for `host`, and returns when that is over.
    pub fn carry(
        self: Arc<Self>,
        guest: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        host: Host,
        port: u16,
    ) -> BoxFuture<'static, ()> {
        self.convey(Either::Right(Box::new(guest)), host, port)
    }

    /// It is boxed and not generic, so that HTTP and TLS are compiled once, here.
    fn convey(self: Arc<Self>, guest: Stream, host: Host, port: u16) -> BoxFuture<'static, ()> {
        self.see_through(guest, host, port).boxed()
    }

    async fn see_through(self: Arc<Self>, mut guest: Stream, host: Host, port: u16) {
        let mut changes = self.policy.subscribe();
        let policy = changes.borrow_and_update().clone();
        let has_secret = policy.has_secret_for(&host);
        let is_revoked = |now: &Arc<Policy>| {
            !Arc::ptr_eq(now, &policy)
                && (self.judge(now, &host, Some(port)).is_err()
                    || !has_secret && now.has_secret_for(&host))
        };
        let mut revoked = changes.wait_for(is_revoked).map(drop).boxed();
        let (place, mut heard) = (self.room.try_acquire(), Vec::new());
        let opening = async {
            let recorded = self.judge(&policy, &host, Some(port))?;
            if place.is_err() {
                let why = format!("{MAX_CONNECTIONS} connections are open already");
                return Err(Refusal::Failed(why));
            }
            let opened = self.open_for(&mut guest, &mut heard, &policy, &host, port).await?;
            match recorded {
                Some(why) => self.journal.would_block(&host, port, &why),
                None => self.journal.allowed(&host, port),
            }
            Ok(opened)
        };
        let opened = tokio::select! {
            biased;
            () = &mut revoked => return abort(&guest),
            opened = opening.boxed() => opened,
        };
        let is_whole = match opened {
            Ok(Opened::Intercepted(server, authority)) => {
                let (policy, journal) = (self.policy.subscribe(), self.journal.clone());
                let interception = Interception::new(host.clone(), port, policy, journal);
                let guest = Box::new(hello::again(heard, guest));
                // TLS itself tells a cut from an end.
                return tokio::select! {
                    biased;
                    () = revoked => {}
                    () = interception.run(guest, *server, authority).boxed() => {}
                };
            }
            Ok(Opened::Passed(mut server, greeting)) => {
                let is_whole = tokio::select! {
                    biased;
                    () = revoked => false,
                    passed = pass(&mut guest, &heard, &mut server, &greeting) => passed.is_ok(),
                };
                if !is_whole {
                    abort(&server);
                }
                is_whole
            }
            Ok(Opened::Forwarded(proxy)) => {
                let guest = hello::again(heard, &mut guest);
                tokio::select! {
                    biased;
                    () = revoked => false,
                    served = proxy.run(guest, &host, &self.journal).boxed() => served.is_ok(),
                }
            }
            Err(refusal) => {
                let told = self.journal.refused(&host, Some(port), &refusal);
                match (refusal, host.name()) {
                    // Not for an address: a script that waits for `localhost` would take 502 for a server.
                    (Refusal::Failed(_), Some(name)) if place.is_ok() => {
                        let authority = self.authority.get().filter(|_| has_secret);
                        excuse::give(&mut guest, heard, name, authority, &told).boxed().await
                    }
                    _ => false,
                }
            }
        };
        if !is_whole {
            abort(&guest);
        }
    }

    /// For a host that the policy admits. What it reads from the guest is added to `heard`.
    async fn open_for(
        &self,
        guest: &mut impl Duplex,
        heard: &mut Vec<u8>,
        policy: &Policy,
        host: &Host,
        port: u16,
    ) -> Result<Opened<'_>, Refusal> {
        let rules = &self.gate.rules;
        let way = in_time(self.gate.dialler.way(rules, host, port)).await?;
        if let Way::Through(proxy) = &way
            && proxy.forwards(port)
            && hello::request(guest, heard).await.map_err(Refusal::failed)?
                == Some(hello::Request::Ordinary)
        {
            return in_time(proxy.forwarding()).await.map(Opened::Forwarded);
        }
        let (mut server, mut greeting) = (in_time(way.dial(host, port)).await?, Vec::new());
        // One address may serve many names, and the hello chooses among them.
        let is_narrowed = policy.lists(host).is_some()
            || !rules.has_all_public(Some(port)) && !self.gate.record_only;
        let has_secret = policy.has_secret_for(host);
        if !(has_secret || is_narrowed && port == 443 && host.name().is_some()) {
            return Ok(Opened::Passed(server, greeting));
        }
        if heard.is_empty() {
            let first_words = tokio::select! {
                read = guest.read_buf(heard) => read,
                read = server.read_buf(&mut greeting) => read,
            };
            first_words.map_err(Refusal::failed)?;
        }
        let is_for_another = |hello: &Hello| match hello.server_name.as_deref() {
            // The gateway gives the name itself to a host that gets a secret.
            None => !has_secret,
            name => name != host.name(),
        };
        match (hello::tls(guest, heard).await?, self.authority.get(), &self.gate.roots) {
            (Some(hello), ..) if is_for_another(&hello) => {
                Err(Refusal::Blocked("the command's TLS hello does not name that host".into()))
            }
            (Some(hello), Some(authority), Some(roots)) if has_secret => {
                let server = in_time(intercept::secure(server, host, hello, roots)).await?;
                Ok(Opened::Intercepted(server.into(), authority))
            }
            _ => Ok(Opened::Passed(server, greeting)),
        }
    }
}

async fn in_time<T>(step: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
    let done = tokio::time::timeout(DIAL_PATIENCE, step).await;
    done.map_err(|_| Refusal::Failed("it does not answer".into()))?
}

fn checked(gate: &Gate, policy: Policy) -> Result<Arc<Policy>, Error> {
    if !gate.allow_secrets && policy.secrets().next().is_some() {
        return Err(invalid("secrets", "this Device takes no secrets (egress.allow_secrets)"));
    }
    Ok(policy.into())
}

/// `heard` and `greeting` are what each has said already.
async fn pass(
    guest: &mut impl Duplex,
    heard: &[u8],
    server: &mut Stream,
    greeting: &[u8],
) -> io::Result<()> {
    let ((mut from_guest, mut to_guest), (from_server, mut to_server)) =
        (tokio::io::split(guest), tokio::io::split(server));
    let sending = async {
        let mut from_guest = AsyncReadExt::chain(heard, &mut from_guest);
        let mut chunk = vec![0; BUFFER_BYTES];
        loop {
            let written = match from_guest.read(&mut chunk).await? {
                0 => to_server.shutdown().await.map(|()| false),
                len => {
                    let written = to_server.write_all(&chunk[..len]).await;
                    written.and(to_server.flush().await).map(|()| true)
                }
            };
            // A server may answer and close before it has read all: its answer must still arrive.
            if !written.unwrap_or(false) {
                return io::Result::Ok(());
            }
        }
    };
    let receiving = async {
        let from_server = AsyncReadExt::chain(greeting, from_server);
        let mut from_server = tokio::io::BufReader::with_capacity(BUFFER_BYTES, from_server);
        match tokio::io::copy_buf(&mut from_server, &mut to_guest).await {
            // A proxy may close its TLS without a word, which is no less an end than TCP's.
            Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => Err(cause),
            _ => to_guest.shutdown().await,
        }
    };
    tokio::try_join!(sending, receiving).map(drop)
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Gateway").field(&self.status()).finish()
    }
}
