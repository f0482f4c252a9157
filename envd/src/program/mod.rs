//! The `envd` program: arguments in, an engine on one carrier, an exit code out.

mod args;
mod attach;
mod connect;
mod copies;
mod flags;
mod folders;
mod health;
mod layers;
mod lease;
mod log;
mod probe;
mod resident;
mod ssh_agent;
mod standby;
mod transport;
mod variables;
mod worker;

use std::ffi::{OsStr, OsString};
use std::io::Write as _;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::args::{Args, Checked, Isolation, Mode};
use self::transport::{Purpose, Transport};
use self::variables::Variables;
use crate::base::tasks;
use crate::{Config, Engine, Error, sys};

const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(2);

/// Runs the `envd` program with this process's arguments and environment.
///
/// Unlike [`Engine`], it takes the process over: signals, logging and the descriptor limit.
pub fn main() -> ExitCode {
    let mut args = match Args::try_parse() {
        Ok(args) => args,
        Err(error) => {
            // The exit code tells the same.
            _ = error.print();
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    if args.version {
        // Whoever asked has left.
        _ = writeln!(
            std::io::stdout(),
            "{}",
            version(&std::env::args_os().next().unwrap_or_default())
        );
        return ExitCode::SUCCESS;
    }
    let is_check = matches!(args.mode, Some(Mode::Check { .. }));
    if let Some(Mode::Check { carrier }) = args.mode {
        args.mode = match carrier {
            Some(Checked::Serve(serve)) => Some(Mode::Serve(serve)),
            Some(Checked::Dial(dial)) => Some(Mode::Dial(dial)),
            // With that variable, it stands for a start without a subcommand.
            None => std::env::var_os("A13N_ENVD_TRANSPORT").is_none().then_some(Mode::Stdio),
        };
    }
    let log = log::start(&args);
    let token = sys::take_secret_variable(c"EIP_TOKEN");
    let result = match &args.mode {
        Some(Mode::Attach(options)) => attach::attach(&args, options),
        Some(Mode::Hold { folder }) => lease::hold(folder),
        Some(Mode::StandBy) => standby::serve().map_err(Error::during("cannot stand by")),
        Some(Mode::Isolation(Isolation::Probe { json })) => probe::probe(&args, *json),
        Some(Mode::Idle(limits)) => until_signalled(async |stop| {
            stop.run_until_cancelled(lease::until_time_is_up(limits)).await.unwrap_or(Ok(()))
        }),
        Some(Mode::Tidy) => {
            copies::remove_unused();
            Ok(())
        }
        Some(Mode::Health { address }) => until_signalled(async |_| health::ask(address).await),
        _ if is_check => check(&args, token.as_deref()),
        _ => run(&args, token.as_deref()),
    };
    if let Err(error) = &result {
        log.say(format!("envd: {error}\n"));
    }
    log.finish();
    ExitCode::from(u8::from(result.is_err()))
}

/// Hosts run `a13n-envd --version`, and accept only the release of their own client.
fn version(invoked_as: &OsString) -> String {
    let name = Path::new(invoked_as).file_name().unwrap_or_default().to_string_lossy();
    match name.strip_prefix("a13n-envd").map(|rest| rest.strip_prefix('-').ok_or(rest)) {
        Some(Err("")) => "a13n-envd 0.5.1".into(),
        Some(Ok(release)) if release.starts_with(|first: char| first.is_ascii_digit()) => {
            format!("a13n-envd {release}")
        }
        _ => concat!("envd ", env!("CARGO_PKG_VERSION")).into(),
    }
}

/// `token` is what the variable `EIP_TOKEN` held.
fn prepare(args: &Args, token: Option<&OsStr>) -> Result<(Config, Variables), Error> {
    let mut variables = Variables::from_env()?;
    let config = layers::config(args, &mut variables)?;
    let mut lacks = config.lacks();
    lacks.extend(transport::lack(args.mode.as_ref(), token));
    if !lacks.is_empty() {
        let lacks = lacks.join("\n  ");
        return Err(Error(format!("cannot start without writing to:\n  {lacks}")));
    }
    Ok((config, variables))
}

fn check(args: &Args, token: Option<&OsStr>) -> Result<(), Error> {
    let (config, mut variables) = prepare(args, token)?;
    Transport::choose(args.mode.as_ref(), &config, token, &mut variables, Purpose::Check)?
        .check()?;
    variables.refuse_unused()?;
    config.check()?;
    // The exit code tells the same.
    _ = writeln!(
        std::io::stdout(),
        "The settings are valid. No port was opened, and no sandbox was tried."
    );
    Ok(())
}

fn run(args: &Args, token: Option<&OsStr>) -> Result<(), Error> {
    let (mut config, mut variables) = prepare(args, token)?;
    let transport =
        Transport::choose(args.mode.as_ref(), &config, token, &mut variables, Purpose::Start)?;
    variables.refuse_unused()?;
    config = args
        .config
        .iter()
        .cloned()
        .chain(transport.secret_files())
        .fold(config, Config::private_file);
    match transport {
        Transport::Stdio => config = config.without_parking(),
        Transport::Dial(..) | Transport::Connect(..) | Transport::Http(_) => {
            sys::resolve_hosts_without_plugins()
        }
        Transport::Resident(_) => {
            sys::leave_session();
            config.pass_telemetry_settings_on();
            copies::remove_unused();
        }
    }
    // The variables may be meant for another program, so a fault in them stops only the export.
    #[cfg(feature = "otlp")]
    let exporter =
        matches!(transport, Transport::Dial(..) | Transport::Connect(..) | Transport::Http(_))
            .then(crate::server::metrics::otlp::Exporter::from_env)
            .and_then(|it| {
                it.inspect_err(|error| tracing::warn!(%error, "no metrics go out by OTLP")).ok()?
            })
            .inspect(|_| config.turn_monitoring_on());
    sys::raise_descriptor_limit();

    until_signalled(async |stop| {
        sys::survive_file_size_limit().map_err(Error::during("cannot handle signals"))?;
        let engine = Engine::start(config)?;
        #[cfg(feature = "otlp")]
        exporter.map(|exporter| tasks::spawn(exporter.run(engine.device.clone())));
        let sessions = engine.device.sessions.clone();
        tasks::spawn(async move {
            stop.cancelled().await;
            // A second signal cuts the wait short.
            if let Ok(mut again) = StopSignals::listen() {
                tokio::select! {
                    () = sessions.wind_down() => {}
                    () = again.next() => {}
                }
            }
            sessions.stopping.cancel();
        });
        let mut closings = engine.device.sessions.closings();
        tasks::spawn(async move {
            while closings.changed().await.is_ok() {
                // Once for a whole burst of them.
                tokio::time::sleep(Duration::from_secs(1)).await;
                sys::return_free_memory();
                // A thread keeps some of what it has freed, until it ends.
                tokio::time::sleep(THREAD_KEEP_ALIVE).await;
                sys::return_free_memory();
            }
        });
        let served = transport.serve(&engine).await;
        served.and(engine.shutdown().await)
    })
}

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn listen() -> Result<Self, Error> {
        Ok(Self([listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

fn listen_for(kind: SignalKind) -> Result<Signal, Error> {
    signal(kind).map_err(Error::during("cannot handle signals"))
}

/// Gives `work` a token that SIGTERM and SIGINT cancel.
fn until_signalled(
    work: impl AsyncFnOnce(CancellationToken) -> Result<(), Error>,
) -> Result<(), Error> {
    // One thread moves all messages. Whatever may block gets a thread of its own, for a short while.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(Engine::MAX_THREADS)
        .thread_keep_alive(THREAD_KEEP_ALIVE)
        .build()
        .map_err(Error::during("cannot start"))?;
    let result = runtime.block_on(async {
        let mut signals = StopSignals::listen()?;
        if std::process::id() == 1 {
            tasks::spawn(sys::reap_orphans());
        }
        let stop = CancellationToken::new();
        let signalled = stop.clone();
        tasks::spawn(async move {
            signals.next().await;
            signalled.cancel();
        });
        work(stop).await
    });
    // A thread may still be blocked on a terminal's stdin.
    runtime.shutdown_background();
    result
}
