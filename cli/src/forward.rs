//! `eip forward`.

use std::time::Duration;

use anyhow::Result;
use envd_client::Session;
use envd_client::spec::types::SessionKeepalive;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::output::Printer;

pub(crate) async fn forward(session: &Session, ports: Vec<(u16, u16)>) -> Result<u8> {
    // A connection takes up to three descriptors, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    // Under the old limit, fewer connections are held at once.
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    let (mut printer, mut forwards) = (Printer::new()?, Vec::new());
    for (local, remote) in ports {
        let forward = session.forward(local, remote).await?;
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
