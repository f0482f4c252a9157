//! `eip forward`.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use crate::rig::*;

fn forward_to(server: &TcpListener, folder: &Folder) -> (Running, u16) {
    let mut forward =
        folder.start(&format!("eip forward 0:{}", server.local_addr().unwrap().port()));
    let line = line_from(forward.0.stdout.as_mut(), ":");
    (forward, line[1..].split(' ').next().unwrap().parse().unwrap())
}

/// Gives the server's end, once a byte has come through it.
fn greet(server: &TcpListener, mut client: &TcpStream) -> TcpStream {
    let (mut served, _) = server.accept().unwrap();
    served.write_all(b"!").unwrap();
    client.read_exact(&mut [0]).unwrap();
    served
}

#[test]
fn five_hundred_connections_are_held_at_once_on_either_loopback() {
    let (server, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), Folder::new());
    let (_forward, port) = forward_to(&server, &folder);
    let has_ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    let open = |at: usize| {
        let client = match has_ipv6 && at.is_multiple_of(2) {
            true => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).unwrap(),
            false => TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap(),
        };
        // Only one end is kept, to spare this process's descriptors. The tunnel stays half open.
        greet(&server, &client)
    };
    let held: Vec<_> = (0..500).map(open).collect();
    assert!(held.iter().all(|mut served| served.read(&mut [0]).unwrap() == 0));
}

#[test]
fn a_connection_that_was_reset_is_let_go_though_its_server_is_quiet() {
    let (server, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), Folder::new());
    let (forward, port) = forward_to(&server, &folder);
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", forward.0.id())).unwrap().count();
    let client = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    let mut served = greet(&server, &client);
    let connected = descriptors();
    // Closing with a byte unread sends a reset.
    served.write_all(b"?").unwrap();
    client.peek(&mut [0]).unwrap();
    drop(client);
    let end = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while descriptors() > connected - 2 {
        assert!(std::time::Instant::now() < end, "both of its sockets should have been closed");
        std::thread::yield_now();
    }
}
