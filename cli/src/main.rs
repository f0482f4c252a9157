//! The `eip` command. It parses arguments and prints; what a Rust host would need too is in the libraries.

#![forbid(unsafe_code)]

mod access;
mod args;
mod call;
mod checkpoints;
mod copy;
mod detached;
mod doctor;
mod env;
mod exec;
mod fleet;
mod forward;
mod grep;
mod home;
mod hub;
mod info;
mod init;
mod listing;
mod mcp;
mod openenv;
mod output;
mod run;
mod screenshot;
mod sessions;
mod shell;
mod signals;
mod standby;
mod stdio;
mod watch;

use std::io::{self, Write as _};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches};
use eip_log::{Format, Level};
use eip_providers::Target;
use envd_client::Session;
use futures_util::FutureExt;

use self::args::hub::Hub;
use self::args::{Action, Args, Connection, Env, Subcommand, Tools};
use self::signals::Signals;

/// `eip` itself failed. `run` uses a code that programs seldom do, as `env` and `timeout` do.
const FAILED: u8 = 2;
const RUN_FAILED: u8 = 125;
/// What a shell reports for death by SIGPIPE.
const READER_LEFT: u8 = 141;

fn main() -> ExitCode {
    if cfg!(target_feature = "crt-static") {
        eip_envd::resolve_hosts_without_plugins();
    }
    let given = Args::command().get_matches();
    let Args { connection, json, verbose, log_format, subcommand } =
        Args::from_arg_matches(&given).unwrap_or_else(|error| error.exit());
    let server_log = matches!(subcommand, Subcommand::Hub(Hub::Serve(_)))
        .then(|| eip_log::for_server(verbose.then_some(Level::DEBUG), log_format));
    match (verbose, log_format) {
        _ if server_log.is_some() => {}
        (false, None) => eip_log::pass_warnings_to(|line| output::complain(line)),
        (true, format) => eip_log::to_stderr(Level::DEBUG, format.unwrap_or(Format::Text)),
        (false, Some(format)) => eip_log::to_stderr(Level::WARN, format),
    }
    let is_chosen =
        connection.sandbox || given.value_source("on") != Some(ValueSource::DefaultValue);
    let failed = if matches!(
        subcommand,
        Subcommand::Action(Action::Run(_) | Action::Exec(_) | Action::Shell { .. })
    ) {
        RUN_FAILED
    } else {
        FAILED
    };
    let starts_a_service = match &subcommand {
        Subcommand::Env(Env::Info { name }) => env::is_openenv(name),
        other => matches!(other, Subcommand::OpenEnv(_)),
    };
    let is_local = connection.on == "local"
        && (starts_a_service || matches!(subcommand, Subcommand::Action(_) | Subcommand::Doctor));
    // `EIP_TARGET` may be set for other commands, so only the flag counts.
    let names_one = given.value_source("on") == Some(ValueSource::CommandLine)
        || connection.image.is_some()
        || connection.url.is_some();
    let takes_egress = starts_a_service
        || matches!(
            subcommand,
            Subcommand::Action(_) | Subcommand::Doctor | Subcommand::Env(Env::Create { .. })
        );
    let result = match subcommand {
        Subcommand::StandBy { orders } => standby::leave_caller().and_then(|()| {
            block_on(async { Ok(eip_providers::stand_by(&orders).await.map(|()| 0)?) })
        }),
        _ if (connection.sandbox || connection.no_network) && !is_local => Err(anyhow::anyhow!(
            "--sandbox and --no-network are for `--on local`; another target has its own boundary"
        )),
        _ if !takes_egress && connection.setup().local.egress.is_set() => Err(anyhow::anyhow!(
            "this command takes no --allow-host, --secret, --resolve or --egress-…; a manifest for Docker or local_envd has [configuration.egress]"
        )),
        Subcommand::Action(Action::Forward { reverse: true, .. }) if is_local => {
            Err(anyhow::anyhow!(
                "--reverse is for another target; a sandbox reaches this machine with --allow-host localhost:PORT"
            ))
        }
        Subcommand::Env(Env::Prune { .. } | Env::List { all: true, .. }) if names_one => {
            Err(anyhow::anyhow!(
                "--on, --image and --url do not narrow `eip env prune` or `eip env list --all`; choose with --label, \
                 --older-than or --provider, or remove one environment with `eip env destroy`"
            ))
        }
        Subcommand::Hub(_) if names_one => Err(anyhow::anyhow!(
            "--on, --image and --url are not for `eip hub`; --hub names another hub, and --label chooses Devices"
        )),
        Subcommand::Hub(action) => block_on(hub::hub(&connection, action, json)),
        _ if connection.hub.is_some() && !connection.on.starts_with("hub:") => {
            Err(anyhow::anyhow!("--hub is for `--on hub:NAME`, and for `eip hub`"))
        }
        Subcommand::Action(Action::Mcp(_)) if !is_chosen => {
            mcp::CHOICES.lines().for_each(output::show);
            Ok(FAILED)
        }
        Subcommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "eip", &mut script);
            io::stdout().write_all(&script).map(|()| 0).map_err(Into::into)
        }
        // It sees to signals itself, so that the service is not left behind.
        Subcommand::Env(action) if starts_a_service => {
            block_on(env::manage(&connection, action, json))
        }
        Subcommand::OpenEnv(action) => block_on(openenv::openenv(&connection, action)),
        Subcommand::Env(action) => block_on(async {
            Signals::listen()?
                .unless_ended(env::manage(&connection, action, json))
                .await
                .unwrap_or_else(Ok)
        }),
        Subcommand::Init { name } => init::init(&name, connection.image.as_deref()),
        Subcommand::Doctor => block_on(doctor::doctor(&connection, json)),
        Subcommand::Action(Action::Mcp(tools)) => block_on(serve_tools(&connection, tools)),
        Subcommand::Action(action) => block_on(connect_and_act(&connection, action, json)),
    };
    server_log.iter().for_each(eip_log::Queue::finish);
    ExitCode::from(result.unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return READER_LEFT;
        }
        output::report(&error);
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

/// It enters the target by itself, so that its client need not wait for that.
async fn serve_tools(connection: &Connection, tools: Tools) -> Result<u8> {
    let mut signals = Signals::listen()?;
    let target = Arc::new(connection.target(None)?);
    let served = signals.unless_ended(mcp::serve(target.clone(), tools)).await.unwrap_or_else(Ok);
    // A signal skips the wait, and the exit code stays that of the work.
    _ = signals.unless_ended(target.close()).await;
    served
}

async fn connect_and_act(connection: &Connection, action: Action, json: bool) -> Result<u8> {
    let is_shell = matches!(action, Action::Shell { .. });
    let mut signals = Signals::listen()?;
    let target = connection.target(Some(&action))?;
    let result = match signals.unless_ended(target.enter()).await {
        Ok(Ok(session)) => {
            act(connection, &target, &session.session(), action, json, &mut signals).await
        }
        Ok(Err(error))
            if matches!(action, Action::Ps) && error.code() == "provider_target_not_running" =>
        {
            output::complain(error);
            Ok(0)
        }
        Ok(Err(error)) => Err(error.into()),
        Err(code) => Ok(code),
    };
    // Whoever types `~.` may have a daemon that does not answer.
    let has_left = is_shell && matches!(result, Ok(shell::LEFT));
    let patience = if has_left { Duration::from_millis(500) } else { Duration::MAX };
    // A signal skips one step, and the exit code stays that of the work.
    _ = signals.unless_ended(tokio::time::timeout(patience, target.leave())).await;
    _ = signals.unless_ended(target.close()).await;
    result
}

async fn act(
    connection: &Connection,
    target: &Target,
    session: &Session,
    mut action: Action,
    json: bool,
    signals: &mut Signals,
) -> Result<u8> {
    match signals.unless_ended(home::expand(session, &mut action)).await {
        Ok(expanded) => expanded?,
        Err(code) => return Ok(code),
    }
    let work = match action {
        // It passes signals on.
        Action::Run(args) if !args.detach => return run::run(target, session, args, signals).await,
        Action::Stdio => return stdio::serve(session, signals).await,
        Action::Exec(args) => return exec::exec(target, session, args, json, signals).await,
        Action::Run(args) => detached::start(target, session, args).boxed_local(),
        Action::Shell { command } => shell::shell(session, command).boxed_local(),
        Action::Forward { ports, reverse: false } => {
            forward::forward(target, session, ports).boxed_local()
        }
        Action::Forward { ports, reverse: true } => forward::reverse(session, ports).boxed_local(),
        Action::Watch(args) => watch::watch(session, args, json).boxed_local(),
        Action::Cp(args) => copy::copy(session, args).boxed_local(),
        Action::Sync(args) => checkpoints::sync(session, args, json).boxed_local(),
        Action::Checkpoint(args) => {
            checkpoints::checkpoint(connection, session, args, json).boxed_local()
        }
        Action::Diff(args) => checkpoints::diff(session, args, json).boxed_local(),
        Action::Cat { paths } => copy::cat(session, paths).boxed_local(),
        Action::Ls(args) => listing::ls(session, args, json).boxed_local(),
        Action::Find(args) => listing::find(session, args, json).boxed_local(),
        Action::Grep(args) => grep::grep(session, args, json).boxed_local(),
        Action::Ps => detached::ps(session, json).boxed_local(),
        Action::Logs { id: Some(id), follow, .. } => {
            detached::logs(session, id, follow).boxed_local()
        }
        Action::Logs { id: None, .. } => info::daemon_log(session).boxed_local(),
        Action::Kill { ids } => detached::kill(session, ids).boxed_local(),
        Action::Sessions { end: None } => sessions::list(session, json).boxed_local(),
        Action::Sessions { end: Some(id) } => sessions::end(session, id).boxed_local(),
        Action::Mcp(_) => unreachable!("`serve_tools` takes it"),
        Action::Screenshot(args) => screenshot::screenshot(session, args).boxed_local(),
        Action::Info => info::info(session, json).boxed_local(),
        Action::Call(args) => call::call(session, args).boxed_local(),
    };
    signals.unless_ended(work).await.unwrap_or_else(Ok)
}
