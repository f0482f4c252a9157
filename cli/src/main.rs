//! The `eip` command. It parses arguments and prints; what a Rust host would need too is in the libraries.

#![forbid(unsafe_code)]

mod args;
mod call;
mod copy;
mod detached;
mod env;
mod forward;
mod grep;
mod home;
mod info;
mod listing;
mod local;
mod mcp;
mod named;
mod output;
mod run;
mod shell;
mod signals;
mod target;
mod throwaway;
mod watch;

use std::io::{self, Write as _};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};
use futures_util::FutureExt;

use self::args::{Action, Args, Subcommand};
use self::signals::Signals;
use self::target::Connection;
use self::throwaway::Throwaway;

/// `eip` itself failed. `run` uses a code that programs seldom do, as `env` and `timeout` do.
const FAILED: u8 = 2;
const RUN_FAILED: u8 = 125;
/// What a shell reports for death by SIGPIPE.
const READER_LEFT: u8 = 141;

fn main() -> ExitCode {
    let given = Args::command().get_matches();
    let Args { mut target, json, subcommand } =
        Args::from_arg_matches(&given).unwrap_or_else(|error| error.exit());
    let is_chosen = target.sandbox || given.value_source("on") != Some(ValueSource::DefaultValue);
    target.wants_metrics = matches!(subcommand, Subcommand::Action(Action::Info));
    let failed = if matches!(subcommand, Subcommand::Action(Action::Run(_) | Action::Shell { .. }))
    {
        RUN_FAILED
    } else {
        FAILED
    };
    let is_local = target.on == "local" && matches!(subcommand, Subcommand::Action(_));
    let result = match subcommand {
        _ if (target.sandbox || target.no_network) && !is_local => Err(anyhow::anyhow!(
            "--sandbox and --no-network are for `--on local`; another target has its own boundary"
        )),
        Subcommand::Action(Action::Mcp(_)) if !is_chosen => {
            mcp::CHOICES.lines().for_each(output::show);
            Ok(FAILED)
        }
        Subcommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "eip", &mut script);
            io::stdout().write_all(&script).map(|()| 0).map_err(Into::into)
        }
        Subcommand::Env(action) => block_on(async {
            Signals::listen()?
                .unless_ended(env::manage(&target, action, json))
                .await
                .unwrap_or_else(Ok)
        }),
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
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(eip_envd::Engine::MAX_THREADS)
        .build()?;
    let result = runtime.block_on(work);
    // A thread may be blocked on stdin for ever.
    runtime.shutdown_background();
    result
}

async fn connect_and_act(target: &args::Target, action: Action, json: bool) -> Result<u8> {
    let is_shell = matches!(action, Action::Shell { .. });
    let (mut signals, mut throwaway) = (Signals::listen()?, Throwaway::default());
    let result = match signals.unless_ended(Connection::open(target, &mut throwaway)).await {
        Ok(Ok(mut connection)) => {
            let result = match action {
                Action::Mcp(tools) => {
                    let serving = mcp::serve(target, &mut throwaway, &mut connection, tools);
                    signals.unless_ended(serving).await.unwrap_or_else(Ok)
                }
                action => tokio::select! {
                    result = act(&connection, action, json, &mut signals) => result,
                    never = connection.stay_alive() => match never {},
                },
            };
            // Whoever types `~.` may have a daemon that does not answer.
            let patience = if is_shell && matches!(result, Ok(shell::LEFT)) {
                Duration::from_millis(500)
            } else {
                Duration::MAX
            };
            _ = signals.unless_ended(tokio::time::timeout(patience, connection.close())).await;
            result
        }
        Ok(Err(error)) => Err(error),
        Err(code) => Ok(code),
    };
    _ = signals.unless_ended(throwaway.remove()).await;
    result
}

async fn act(
    connection: &Connection,
    mut action: Action,
    json: bool,
    signals: &mut Signals,
) -> Result<u8> {
    let session = &connection.session;
    match signals.unless_ended(home::expand(session, &mut action)).await {
        Ok(expanded) => expanded?,
        Err(code) => return Ok(code),
    }
    let work = match action {
        // It passes signals on.
        Action::Run(args) if !args.detach => return run::run(session, args, signals).await,
        Action::Run(args) => detached::start(connection, args).boxed_local(),
        Action::Shell { command } => shell::shell(session, command).boxed_local(),
        Action::Forward { ports } => forward::forward(session, ports).boxed_local(),
        Action::Watch(args) => watch::watch(session, args, json).boxed_local(),
        Action::Cp(args) => copy::copy(session, args).boxed_local(),
        Action::Cat { paths } => copy::cat(session, paths).boxed_local(),
        Action::Ls(args) => listing::ls(session, args, json).boxed_local(),
        Action::Find(args) => listing::find(session, args, json).boxed_local(),
        Action::Grep(args) => grep::grep(session, args, json).boxed_local(),
        Action::Ps => detached::ps(session, json).boxed_local(),
        Action::Logs { id, follow } => detached::logs(session, id, follow).boxed_local(),
        Action::Kill { ids } => detached::kill(session, ids).boxed_local(),
        Action::Mcp(_) => unreachable!("it may enter again, so it is served beside the connection"),
        Action::Info => info::info(session, json).boxed_local(),
        Action::Call(args) => call::call(session, args).boxed_local(),
    };
    signals.unless_ended(work).await.unwrap_or_else(Ok)
}
