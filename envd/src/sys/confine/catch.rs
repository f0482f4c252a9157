//! Catching the connections of a network namespace that has only loopback.
//!
//! A route gives every address somewhere to go, and a rule of nftables turns each TCP connection to one
//! listener. The daemon alone holds that. Neither is what keeps a command in: there is no way out to close.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::sys::keeper;

/// A sandbox may not bind so low a port, so it is in nobody's way.
const PORT: u16 = 997;
/// With `127.0.0.1` alone, `getaddrinfo` would take the machine to have no IPv4.
const OWN_ADDRESS: [u8; 4] = [127, 0, 0, 2];
const LOOPBACK_INDEX: u32 = 1;

const REQUEST: u16 = 1;
/// Make it, after those that are there, and answer.
const ADD: u16 = REQUEST | 0x4 | 0x400 | 0x800;
const NESTED: u16 = 0x8000;

/// What a worker prepares for its Session's gateway.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Catch {
    pub(crate) name_server: Ipv4Addr,
    /// Addresses of the loopback, each with the port at which they lead to the gateway too.
    pub(crate) loopback: Vec<(RangeInclusive<Ipv4Addr>, u16)>,
}

/// The daemon's hold on a worker's network.
pub(crate) struct Caught {
    pub(crate) listener: TcpListener,
    pub(crate) dns: UdpSocket,
    /// Closing it waits some ten milliseconds for the kernel, so that is left until the end.
    pub(crate) netfilter: OwnedFd,
}

impl Catch {
    /// The folder, in a worker's private one, whose files it is shown.
    pub(crate) const FOLDER: &str = "network";

    /// Writes that folder: the `trust` files, and those that stand in for the machine's in `/etc`.
    pub(crate) fn write_files(&self, private: &Path, trust: &[(&str, Vec<u8>)]) -> io::Result<()> {
        use std::os::unix::fs::PermissionsExt;

        let folder = private.join(Self::FOLDER);
        let machine = nix::sys::utsname::uname()?.nodename().to_string_lossy().into_owned();
        let own = [
            ("resolv.conf", format!("nameserver {}\nsearch .\n", self.name_server).into_bytes()),
            ("hosts", format!("127.0.0.1 localhost\n::1 localhost\n127.0.0.1 {machine}\n").into()),
        ];
        // Another identity reads them, whatever the umask.
        let open_up =
            |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode));
        fs::create_dir(&folder).and_then(|()| open_up(&folder, 0o755))?;
        own.iter().chain(trust).try_for_each(|(name, content)| {
            let path = folder.join(name);
            fs::write(&path, content).and_then(|()| open_up(&path, 0o644))
        })
    }

    /// For a worker that has just made its namespace. It sends a [`Caught`] to the daemon, and keeps none of it.
    /// When this returns, its files have been written.
    pub(super) fn set_up(&self) -> Result<(), Error> {
        add_route().map_err(Error::during("cannot give the sandbox a route"))?;
        let netfilter = self.redirect().map_err(Error::during(
            "cannot lead connections to the gateway, which needs a kernel with nftables and NAT; \
             `eip --no-network` and `envd --egress-mode deny` do not",
        ))?;
        let hand_over = || {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT))?;
            let dns = UdpSocket::bind((self.name_server, 53))?;
            let all = [listener.as_raw_fd(), dns.as_raw_fd(), netfilter.as_raw_fd()];
            keeper::send_with(io::stdout(), b".", &all).map(drop)
        };
        hand_over().map_err(Error::during("cannot listen for the gateway"))?;
        // With no buffer, since the daemon's orders follow.
        match nix::unistd::read(io::stdin(), &mut [0]) {
            Ok(1) => Ok(()),
            _ => Err(Error("the daemon has not written the sandbox's files".into())),
        }
    }

    fn redirect(&self) -> io::Result<OwnedFd> {
        const NFTABLES: u16 = 10;
        let of_batch = |kind| message(kind, REQUEST, &[&[0, 0], &NFTABLES.to_be_bytes()]);
        // Each begins with the family IPv4, and the name of the table.
        let add = |kind: u16, rest: &[u8]| {
            message(NFTABLES << 8 | kind, ADD, &[&[2, 0, 0, 0], &field(1, b"eip\0"), rest])
        };
        // The hook for what is sent here, at the usual priority.
        let hook = nested(4, &[number(1, 3), number(2, (-100_i32).cast_unsigned())]);
        let chain = [field(3, b"out\0"), hook, field(7, b"nat\0")].concat();
        let (ip, tcp) = (|at, test, bytes: &[u8]| compare(1, at, test, bytes), 2);
        let mut tests = vec![
            ip(16, Test::IsNot, &[127]),
            [ip(16, Test::AtLeast, &[127, 64]), ip(16, Test::AtMost, &[127, 127])].concat(),
        ];
        tests.extend(self.loopback.iter().map(|(range, port)| {
            let from = ip(16, Test::AtLeast, &range.start().octets());
            let to = ip(16, Test::AtMost, &range.end().octets());
            [from, to, compare(tcp, 2, Test::Is, &port.to_be_bytes())].concat()
        }));
        let rules = tests.into_iter().map(|test| {
            let port = step(b"immediate\0", &[number(1, 1), data(2, &PORT.to_be_bytes())]);
            let steps = [ip(9, Test::Is, &[6]), test, port, step(b"redir\0", &[number(1, 1)])];
            add(6, &[field(2, b"out\0"), nested(4, &steps)].concat())
        });
        let changes: Vec<_> = [add(0, &[]), add(3, &chain)].into_iter().chain(rules).collect();
        let batch = [of_batch(16), changes.concat(), of_batch(17)].concat();
        ask(SockProtocol::NetlinkNetFilter, &batch, changes.len())
    }
}

impl Caught {
    /// Tells the worker that its files are written. `None` if it has failed first.
    pub(crate) fn receive(mut worker: &std::os::unix::net::UnixStream) -> Option<Self> {
        worker.write_all(b".").ok()?;
        let [listener, dns, netfilter] = keeper::receive_with(worker, &mut [0])?.try_into().ok()?;
        Some(Self { listener: listener.into(), dns: dns.into(), netfilter })
    }
}

/// As `ip address add 127.0.0.2/32 dev lo`, and `ip route add default dev lo src 127.0.0.2`.
fn add_route() -> io::Result<()> {
    let index = LOOPBACK_INDEX.to_ne_bytes();
    let address =
        [&[2, 32, 0, libc::RT_SCOPE_HOST][..], &index, &field(libc::IFA_LOCAL, &OWN_ADDRESS)];
    let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
    let way = [field(libc::RTA_OIF, &index), field(libc::RTA_PREFSRC, &OWN_ADDRESS)].concat();
    let both = [
        message(libc::RTM_NEWADDR, ADD, &address),
        message(libc::RTM_NEWROUTE, ADD, &[&[2, 0, 0, 0], &kind, &[0; 4], &way]),
    ];
    ask(SockProtocol::NetlinkRoute, &both.concat(), both.len()).map(drop)
}

/// The kernel has answered by the time that `send` returns.
fn ask(protocol: SockProtocol, messages: &[u8], answers: usize) -> io::Result<OwnedFd> {
    let kernel = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
    send(kernel.as_raw_fd(), messages, MsgFlags::empty())?;
    for _ in 0..answers {
        // A header, and then 0 or an error's number, negated.
        let mut answer = [0; 20];
        recv(kernel.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT)?;
        let [.., a, b, c, d] = answer;
        if let code @ ..0 = i32::from_ne_bytes([a, b, c, d]) {
            return Err(io::Error::from_raw_os_error(-code));
        }
    }
    Ok(kernel)
}

fn message(kind: u16, flags: u16, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let len = u32::try_from(16 + body.len()).expect("these messages are short");
    [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
}

fn field(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = u16::try_from(4 + value.len()).expect("these fields are short");
    let mut field = [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    field.resize(field.len().next_multiple_of(4), 0);
    field
}

fn nested(kind: u16, fields: &[Vec<u8>]) -> Vec<u8> {
    field(kind | NESTED, &fields.concat())
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    field(kind, &value.to_be_bytes())
}

fn data(kind: u16, bytes: &[u8]) -> Vec<u8> {
    nested(kind, &[field(1, bytes)])
}

/// One expression of a rule. The numbers of its fields are in the kernel's `nf_tables.h`.
fn step(name: &[u8], fields: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[field(1, name), nested(2, fields)])
}

#[derive(Clone, Copy)]
enum Test {
    Is = 0,
    IsNot = 1,
    AtMost = 3,
    AtLeast = 5,
}

/// Ends the rule unless the bytes `at` that place in a `header` pass the test.
fn compare(header: u32, at: u32, test: Test, bytes: &[u8]) -> Vec<u8> {
    let len = u32::try_from(bytes.len()).expect("these values are short");
    let load =
        step(b"payload\0", &[number(1, 1), number(2, header), number(3, at), number(4, len)]);
    [load, step(b"cmp\0", &[number(1, 1), number(2, test as u32), data(3, bytes)])].concat()
}
