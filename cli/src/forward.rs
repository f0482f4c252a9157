//! `eip forward`.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use envd_client::Session;
use envd_client::spec::Method;
use envd_client::spec::types::SessionKeepalive;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::output::{Printer, complain};

const BUFFER_BYTES: usize = 64 << 10;

pub(crate) async fn forward(session: &Session, ports: Vec<(u16, u16)>) -> Result<u8> {
    if !session.device().offers(Method::XPortConnect).await? {
        bail!("this daemon lacks the extension `x.port.connect`; `envd` has it");
    }
    // A connection takes up to three descriptors, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    // Under the old limit, fewer connections are held at once.
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let mut printer = Printer::new()?;
    for (local, remote) in ports {
        let listeners =
            listen(local).await.with_context(|| format!("cannot listen on port {local}"))?;
        printer.line(format_args!("{} leads to port {remote}", listeners[0].local_addr()?)).await?;
        for listener in listeners {
            tokio::spawn(accept(listener, session.queueing(), remote));
        }
    }
    printer.finish().await?;
    // There is no call in flight whose failure would say that the daemon has gone.
    loop {
        tokio::time::sleep(Duration::from_secs(10)).await;
        session.call(SessionKeepalive {}).await?;
    }
}

/// On both loopbacks, because `localhost` may mean either.
async fn listen(port: u16) -> io::Result<Vec<TcpListener>> {
    loop {
        let first = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        return match TcpListener::bind((Ipv6Addr::LOCALHOST, first.local_addr()?.port())).await {
            Ok(second) => Ok(vec![first, second]),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => match port {
                0 => continue,
                _ => Err(error),
            },
            // This machine has no IPv6.
            Err(_) => Ok(vec![first]),
        };
    }
}

async fn accept(listener: TcpListener, session: Session, port: u16) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) => drop(tokio::spawn(join(socket, session.clone(), port))),
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn join(mut socket: TcpStream, session: Session, port: u16) {
    // A connection works without it, only more slowly.
    _ = socket.set_nodelay(true);
    let (from_near, to_near) = socket.split();
    let (from_far, to_far) = match session.connect(port).await {
        Ok(tunnel) => tokio::io::split(tunnel),
        Err(error) => return complain(error),
    };
    let sending = async {
        match pass(from_near, to_far).await {
            // A server may answer and close before it has read all: its answer must still arrive.
            Err(Broken::Sink) => Ok(()),
            passed => passed,
        }
    };
    if tokio::try_join!(sending, pass(from_far, to_near)).is_err() {
        // A reset, so that a stream which was cut does not pass for a whole one.
        _ = socket.set_zero_linger();
    }
}

enum Broken {
    Source,
    Sink,
}

async fn pass(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Result<(), Broken> {
    let mut from = BufReader::with_capacity(BUFFER_BYTES, from);
    loop {
        let chunk = from.fill_buf().await.map_err(|_| Broken::Source)?;
        if chunk.is_empty() {
            return to.shutdown().await.map_err(|_| Broken::Sink);
        }
        to.write_all(chunk).await.map_err(|_| Broken::Sink)?;
        let len = chunk.len();
        from.consume(len);
    }
}
