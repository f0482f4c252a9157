//! `eip forward`.

use std::time::Duration;

use anyhow::{Result, ensure};
use eip_providers::Target;
use envd_client::Session;
use envd_client::spec::types::SessionKeepalive;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::output::Printer;

fn allow_many_connections() {
    // A connection takes up to three descriptors, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    // Under the old limit, fewer connections are held at once.
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

pub(crate) async fn forward(
    target: &Target,
    session: &Session,
    ports: Vec<(u16, u16)>,
) -> Result<u8> {
    allow_many_connections();
    let (mut printer, mut forwards) = (Printer::new()?, Vec::new());
    for (local, remote) in ports {
        let forward = target.forward(session, local, remote).await?;
        printer.line(format_args!("{} leads to port {remote}", forward.address())).await?;
        forwards.push(forward);
    }
    printer.finish().await?;
    // There is no call in flight whose failure would say that the daemon has gone.
    loop {
        tokio::time::sleep(Duration::from_secs(10)).await;
        session.call(SessionKeepalive {}).await?;
    }
}

pub(crate) async fn reverse(session: &Session, ports: Vec<(u16, u16)>) -> Result<u8> {
    allow_many_connections();
    let (mut printer, mut leading) = (Printer::new()?, Vec::new());
    for (local, remote) in ports {
        ensure!(
            local != 0,
            "with --reverse, the local port is that of a server here, and cannot be 0"
        );
        let listener = session.listen(remote).await?;
        printer.line(format_args!("port {remote} there leads to localhost:{local}")).await?;
        leading.push(Box::pin(async move { listener.lead_to(local).await }));
    }
    printer.finish().await?;
    Err(futures_util::future::select_all(leading).await.0.into())
}
