//! The `eip` command. It parses arguments and prints; what a Rust host would need too is in the libraries.

#![forbid(unsafe_code)]

mod args;
mod call;
mod copy;
mod info;
mod listing;
mod output;
mod run;
mod signals;
mod target;

use std::io::{self, Write as _};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use self::args::{Action, Args, Subcommand};
use self::signals::Signals;
use self::target::Connection;

/// `eip` itself failed. `run` uses a code that programs seldom do, as `env` and `timeout` do.
const FAILED: u8 = 2;
const RUN_FAILED: u8 = 125;
/// What a shell reports for death by SIGPIPE.
const READER_LEFT: u8 = 141;

fn main() -> ExitCode {
    let Args { target, json, subcommand } = Args::parse();
    let failed =
        if matches!(subcommand, Subcommand::Action(Action::Run(_))) { RUN_FAILED } else { FAILED };
    let result = match subcommand {
        Subcommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "eip", &mut script);
            io::stdout().write_all(&script).map(|()| 0).map_err(Into::into)
        }
        Subcommand::Action(action) => block_on(connect_and_act(&target, action, json)),
    };
    ExitCode::from(result.unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return READER_LEFT;
        }
        output::complain(format_args!("{error:#}"));
        failed
    }))
}

fn block_on(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A thread may be blocked on stdin for ever.
    runtime.shutdown_background();
    result
}

async fn connect_and_act(target: &args::Target, action: Action, json: bool) -> Result<u8> {
    let mut signals = Signals::listen()?;
    let connection = match signals.unless_ended(Connection::open(target)).await {
        Ok(connection) => connection?,
        Err(code) => return Ok(code),
    };
    let session = &connection.session;
    let result = match action {
        Action::Run(args) => Ok(run::run(session, args, &mut signals).await),
        Action::Cp(args) => signals.unless_ended(copy::copy(session, args)).await,
        Action::Cat { paths } => signals.unless_ended(copy::cat(session, paths)).await,
        Action::Ls(args) => signals.unless_ended(listing::ls(session, args, json)).await,
        Action::Find(args) => signals.unless_ended(listing::find(session, args, json)).await,
        Action::Grep(args) => signals.unless_ended(listing::grep(session, args, json)).await,
        Action::Info => signals.unless_ended(info::info(session, json)).await,
        Action::Call(args) => signals.unless_ended(call::call(session, args)).await,
    };
    _ = signals.unless_ended(connection.close()).await;
    result.unwrap_or_else(Ok)
}
