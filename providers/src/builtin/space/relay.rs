//! Pipes to a program, where the API has no stdin.
//!
//! The program reads a FIFO, and each write to it is a short command of its own. A write whose fate is
//! unknown is never sent again. The program is ended instead, and the client starts another, with
//! another FIFO, and asks the daemon's ledger what became of its calls.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::*;
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::api::{Api, Command};
use crate::guest::scripted::Starter;
use crate::guest::{Pipes, Printed};
use crate::{Error, Result};

/// A stream that is silent for this long may be dead. Starting another costs little.
const SILENCE: Duration = Duration::from_secs(300);
/// Opened for writing too, so that it does not end between writes. The empty line says that it is there.
const READ_FIFO: &str = r#"mkfifo -m 600 "$0" && exec 0<>"$0" && echo && exec "$@""#;
const WRITE_FIFO: &str = r#"[ -p "$0" ] && printf %s "$@" "$P0" "$P1" "$P2" "$P3" "$P4" "$P5" "$P6" "$P7" | base64 -d 1<>"$0""#;

pub(super) struct Relays {
    pub(super) api: Arc<Api>,
    pub(super) feeders: TaskTracker,
    /// How long entering may take. An upload whose host has gone waits no longer.
    pub(super) patience: Duration,
}

/// Where a write's bytes travel.
#[derive(Clone, Copy)]
enum Carried {
    /// Other users cannot read them there. SPACE takes 8 KiB in each, and 64 KiB in all.
    InVariables,
    /// It takes 96 KiB in each, and 256 KiB in all.
    InArguments,
}

impl Carried {
    /// How many pieces a command has, and the bytes in each before base64.
    fn pieces(self) -> (usize, usize) {
        match self {
            Self::InVariables => (8, 6000),
            Self::InArguments => (3, 63_000),
        }
    }
}

#[async_trait]
impl Starter for Relays {
    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        self.start_with(argv, Carried::InVariables, Duration::MAX).await
    }

    async fn start_for_upload(&self, argv: &[String]) -> Result<Pipes> {
        self.start_with(argv, Carried::InArguments, self.patience).await
    }

    fn ends_stdin_with_host(&self) -> bool {
        false
    }
}

impl Relays {
    async fn start_with(
        &self,
        argv: &[String],
        carried: Carried,
        lifetime: Duration,
    ) -> Result<Pipes> {
        let fifo = format!("/tmp/.eip-input-{}", crate::random_name());
        let mut events = self.api.start(script(READ_FIFO, &fifo, argv, lifetime)).await?;
        let (count, bytes) = carried.pieces();
        let (stdin, input) = tokio::io::duplex(count * bytes);
        let feeder = Feeder { api: self.api.clone(), fifo, carried };
        let (process_id, (report, failure)) =
            (events.process_id.clone(), tokio::sync::oneshot::channel());
        self.feeders.spawn(async move {
            if let Err(error) = feeder.feed(input).await {
                // The reader may have left.
                _ = report.send(error);
            }
            feeder.api.kill(&process_id).await;
            // An empty FIFO that stays in /tmp harms nothing.
            _ = feeder
                .run(script(r#"rm -f "$0""#, &feeder.fifo, &[], feeder.api.settings.timeout))
                .await;
        });
        let first = match crate::remote::within(
            self.api.settings.timeout,
            "the sandbox started nothing",
            events.next(),
        )
        .await?
        {
            Some(Printed::Out(first)) if first.starts_with(b"\n") => Printed::Out(first.slice(1..)),
            Some(Printed::Out(said) | Printed::Err(said)) => {
                return Err(Error::failure(format_args!(
                    "cannot make a FIFO in the sandbox: {:.300}",
                    String::from_utf8_lossy(&said).trim()
                )));
            }
            None => return Err(Error::failure("the sandbox cannot run `sh`")),
        };
        let rest = stream::try_unfold((events, failure), async |(mut events, mut failure)| {
            let next = tokio::select! {
                next = timeout(SILENCE, events.next()) => next?,
                failed = &mut failure => failed.map_or(Ok(None), Err),
            };
            Ok(next.map_err(io::Error::other)?.map(|printed| (printed, (events, failure))))
        });
        Ok(Pipes::new(stream::iter([Ok(first)]).chain(rest), stdin))
    }
}

struct Feeder {
    api: Arc<Api>,
    fifo: String,
    carried: Carried,
}

impl Feeder {
    /// Each write is two round trips, so all that is waiting goes in one.
    async fn feed(&self, mut input: DuplexStream) -> Result<()> {
        let (count, bytes) = self.carried.pieces();
        let mut buffer = vec![0; count * bytes];
        while let Ok(len @ 1..) = input.read(&mut buffer).await {
            let mut write = script(WRITE_FIFO, &self.fifo, &[], self.api.settings.timeout);
            let mut pieces = buffer[..len].chunks(bytes).map(|piece| BASE64_STANDARD.encode(piece));
            if let Carried::InArguments = self.carried {
                write.argv.extend(&mut pieces);
            }
            // All are set, or the sandbox's own variables could stand in.
            write.variables =
                (0..8).map(|at| (format!("P{at}"), pieces.next().unwrap_or_default())).collect();
            self.run(write).await?;
        }
        Ok(())
    }

    async fn run(&self, command: Command) -> Result<()> {
        let patience = command.timeout + self.api.settings.timeout;
        let mut events = self.api.start(command).await?;
        let ending = async {
            while events.next().await?.is_some() {}
            Ok(())
        };
        if let Err(error) = crate::remote::within(patience, "a write did not end", ending).await {
            self.api.kill(&events.process_id).await;
            return Err(error);
        }
        (events.exit == Some(true))
            .then_some(())
            .ok_or_else(|| Error::unavailable("a write failed; the sandbox needs `base64`"))
    }
}

/// The values come as arguments, so that the shell reads none of them.
fn script(text: &str, fifo: &str, arguments: &[String], timeout: Duration) -> Command {
    let argv = ["/bin/sh", "-c", text, fifo]
        .map(String::from)
        .into_iter()
        .chain(arguments.iter().cloned());
    Command { argv: argv.collect(), variables: Default::default(), timeout }
}
