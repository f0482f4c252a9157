//! `eip forward`.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use envd_client::spec::Method;
use envd_client::spec::types::SessionKeepalive;
use envd_client::{ErrorType, Session};
use tokio::net::{TcpListener, TcpStream};

use crate::output::{Printer, complain};

pub(crate) async fn forward(session: &Session, ports: Vec<(u16, u16)>) -> Result<u8> {
    if !session.device().offers(Method::XPortConnect).await? {
        bail!("this daemon lacks the extension `x.port.connect`; `envd` has it");
    }
    let mut printer = Printer::new()?;
    for (local, remote) in ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local))
            .await
            .with_context(|| format!("cannot listen on port {local}"))?;
        printer.line(format_args!("{} leads to port {remote}", listener.local_addr()?)).await?;
        tokio::spawn(accept(listener, session.clone(), remote));
    }
    printer.finish().await?;
    // There is no call in flight whose failure would say that the daemon has gone.
    loop {
        tokio::time::sleep(Duration::from_secs(10)).await;
        session.call(SessionKeepalive {}).await?;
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
    _ = socket.set_nodelay(true);
    let mut tunnel = session.connect(port).await;
    // A browser opens many connections at once, and most are short.
    for _ in 0..200 {
        if !tunnel.as_ref().is_err_and(|error| error.error_type() == Some(ErrorType::Busy)) {
            break;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
        tunnel = session.connect(port).await;
    }
    let (mut from_near, mut to_near) = socket.split();
    let (mut from_far, mut to_far) = match tunnel {
        Ok(tunnel) => tokio::io::split(tunnel),
        Err(error) => return complain(error),
    };
    // A server may answer and close before it has read all: its answer must still arrive.
    let (sending, receiving) = (
        async {
            _ = pass(&mut from_near, &mut to_far).await;
            _ = tokio::io::AsyncWriteExt::shutdown(&mut to_far).await;
            Ok(())
        },
        pass(&mut from_far, &mut to_near),
    );
    if tokio::try_join!(sending, receiving).is_err() {
        // A reset, so that a stream which was cut does not pass for a whole one.
        _ = socket.set_zero_linger();
    }
}

async fn pass(
    from: impl tokio::io::AsyncRead + Unpin,
    mut to: impl tokio::io::AsyncWrite + Unpin,
) -> std::io::Result<()> {
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(64 << 10, from), &mut to).await?;
    tokio::io::AsyncWriteExt::shutdown(&mut to).await
}
