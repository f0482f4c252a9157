//! Reaching a guest: a container or a sandbox whose image has no daemon.
//!
//! A backend supplies two primitives, as a [`Guest`]. [`connect`] then puts the daemon there under a
//! name that holds its hash, runs `envd attach`, and speaks EIP over that program's pipes. When they
//! break, it runs `envd attach` again and carries on.

mod daemon;
pub(crate) mod scripted;
pub(crate) mod standby;

use std::io;
use std::pin::Pin;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use envd_client::{Device, Endpoint, ErrorType};
use futures_util::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio_util::io::{ReaderStream, StreamReader};

pub(crate) use self::daemon::{Daemon, chosen_daemon, on_path};
pub use self::daemon::{check_daemon, use_daemon};
use crate::{Connection, Error, Result};

/// A place where files can be put and programs started.
#[async_trait]
pub trait Guest: Send + Sync + 'static {
    /// The folder that the daemon may use. Its `run` subfolder must be writable, or possible to make.
    fn home(&self) -> String;

    /// Whether there is a file at `path`.
    async fn has_file(&self, path: &str) -> Result<bool>;

    /// The processor's name, as `uname -m` or an image manifest gives it.
    async fn architecture(&self) -> Result<String>;

    /// Puts an executable file at `path`, whole or not at all, and makes its folder.
    async fn put_program(&self, path: &str, content: Bytes) -> Result<()>;

    /// Starts a program. An error of the category `Missing` or `Conflict` says that the guest has
    /// gone or stopped, and ends all attempts to reconnect.
    async fn start(&self, argv: &[String]) -> Result<Pipes>;

    /// Whether a started program's stdin ends when its host has gone. If not, a host that has sent
    /// nothing for 90 seconds counts as gone, and its commands end after the usual grace.
    fn ends_stdin_with_host(&self) -> bool {
        true
    }
}

/// Three of a client's keepalives.
const SILENCE_SECONDS: &str = "90";
const MAX_NOISE_BYTES: u64 = 1 << 20;

/// A started program's stdout and stdin.
pub struct Pipes {
    stdout: Pin<Box<dyn AsyncRead + Send>>,
    stdin: Pin<Box<dyn AsyncWrite + Send>>,
}

/// A piece of a program's output.
#[derive(Debug)]
pub enum Printed {
    /// On stdout.
    Out(Bytes),
    /// On stderr.
    Err(Bytes),
}

impl Pipes {
    /// What the program prints on stderr becomes the error with which its stdout ends.
    pub fn new(
        output: impl Stream<Item = io::Result<Printed>> + Send + 'static,
        stdin: impl AsyncWrite + Send + 'static,
    ) -> Self {
        let stdout = futures_util::stream::try_unfold(
            (output.boxed(), Vec::new()),
            async |(mut output, mut complaint)| {
                loop {
                    match output.next().await.transpose()? {
                        Some(Printed::Out(bytes)) => return Ok(Some((bytes, (output, complaint)))),
                        Some(Printed::Err(bytes)) => keep_tail(&mut complaint, &bytes),
                        None if complaint.is_empty() => return Ok(None),
                        None => {
                            return Err(io::Error::other(
                                String::from_utf8_lossy(&complaint).trim(),
                            ));
                        }
                    }
                }
            },
        );
        Self { stdout: Box::pin(StreamReader::new(stdout)), stdin: Box::pin(stdin) }
    }

    /// Drops the output up to the line that ends in `marker`, such as a `.bashrc` has printed.
    pub(crate) fn after(self, marker: String) -> Self {
        let mut stdout = BufReader::new(self.stdout);
        let skipping = async move {
            let mut noise = Vec::new();
            while !noise.ends_with(format!("{marker}\n").as_bytes()) {
                let room = MAX_NOISE_BYTES - noise.len() as u64;
                if (&mut stdout).take(room).read_until(b'\n', &mut noise).await? == 0 {
                    let last = String::from_utf8_lossy(&noise[noise.len().saturating_sub(300)..]);
                    let why = format!("the shell there ran nothing, and printed {:?}", last.trim());
                    return Err(io::Error::other(why));
                }
            }
            Ok(ReaderStream::with_capacity(stdout, 256 << 10))
        };
        let stdout = futures_util::stream::once(skipping).try_flatten();
        Self { stdout: Box::pin(StreamReader::new(stdout)), stdin: self.stdin }
    }

    pub(crate) fn joined(self) -> impl AsyncRead + AsyncWrite + Send + Unpin {
        tokio::io::join(self.stdout, self.stdin)
    }

    /// Keeps stdin open until the program has ended, or the pipes have broken.
    pub(crate) async fn until_ended(mut self) -> io::Result<()> {
        tokio::io::copy(&mut self.stdout, &mut tokio::io::sink()).await.map(drop)
    }
}

/// The cause comes last, after any banner.
pub(crate) fn keep_tail(kept: &mut Vec<u8>, more: &[u8]) {
    kept.extend(more);
    kept.drain(..kept.len().saturating_sub(1024));
}

impl std::fmt::Debug for Pipes {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Pipes")
    }
}

/// Lets a provider refuse an image before it creates anything.
pub(crate) async fn check_architecture(architecture: &str) -> Result<()> {
    Daemon::get().await?.check_runs_on(architecture)
}

/// The daemon's path in the guest, whether or not it is there yet.
pub(crate) async fn daemon_in(guest: &impl Guest) -> Result<String> {
    Ok(format!("{}/bin/{}", guest.home(), Daemon::get().await?.file_name()))
}

/// That path, and the daemon's content if it is not there.
pub(crate) async fn program_for(guest: &impl Guest) -> Result<(String, Option<Bytes>)> {
    let (daemon, path) = (Daemon::get().await?, daemon_in(guest).await?);
    if guest.has_file(&path).await? {
        return Ok((path, None));
    }
    daemon.check_runs_on(&guest.architecture().await?)?;
    Ok((path, Some(daemon.content().await?)))
}

/// Puts the daemon in the guest unless it is there, and gives its path.
pub(crate) async fn install(guest: &impl Guest) -> Result<String> {
    let (path, lacking) = program_for(guest).await?;
    if let Some(content) = lacking {
        guest.put_program(&path, content).await?;
    }
    Ok(path)
}

/// Opens a Session on the guest's resident daemon. If that has to be started, it gets `settings`: the
/// keys of a config file, which are passed as an argument and so must hold no secret.
pub async fn connect(guest: impl Guest, settings: Value) -> Result<Connection> {
    let program = install(&guest).await?;
    open(resident(guest, program, settings, None).await?).await
}

pub(crate) async fn open(device: Device) -> Result<Connection> {
    let session = match device.open_session().await {
        // It may be new, or a command may have removed it.
        Err(error) if error.error_type() == Some(ErrorType::NotFoundOrDenied) => {
            let maker = device.open_session_in("/").await.map_err(|_| error)?;
            maker.create_dir_all(device.descriptor().default_working_directory.as_str()).await?;
            maker.close().await?;
            device.open_session().await
        }
        opened => opened,
    };
    Ok(Connection::new(session?).keeping_commands())
}

/// `former` is the settings that the first release gave this guest's daemon. That daemon is used for as
/// long as it runs, so that its commands are still found.
pub(crate) async fn resident(
    guest: impl Guest,
    program: String,
    settings: Value,
    former: Option<Value>,
) -> Result<Device> {
    let mut argv = vec![program, "attach".into(), "--dir".into(), format!("{}/run", guest.home())];
    argv.extend(["--config-json".into(), completed(settings)]);
    if let Some(former) = former {
        argv.extend(["--in-place-of".into(), completed(former)]);
    }
    if !guest.ends_stdin_with_host() {
        argv.extend(["--silence", SILENCE_SECONDS].map(String::from));
    }
    let shared = Arc::new((guest, argv));
    reach(move || {
        let shared = shared.clone();
        async move { shared.0.start(&shared.1).await }
    })
    .await
}

fn completed(mut settings: Value) -> String {
    // A background command may be a server, and has no reason to end after a day.
    if let Some(keys) = settings.as_object_mut()
        && let Some(limits) = keys.entry("limits").or_insert(serde_json::json!({})).as_object_mut()
    {
        limits.entry("max_operation_duration_ms").or_insert((366 * 86_400_000_u64).into());
    }
    settings.to_string()
}

/// Speaks EIP over what `start` gives, and calls it again whenever that breaks.
pub(crate) async fn reach<F>(start: impl Fn() -> F + Send + Sync + 'static) -> Result<Device>
where
    F: Future<Output = Result<Pipes>> + Send + 'static,
{
    // Apart from the rest, so that its error keeps its type.
    let first = Mutex::new(Some(start().await?));
    let endpoint = Endpoint::reconnecting(move || {
        let pipes = first.lock().take().ok_or_else(&start);
        async move {
            let pipes = match pipes {
                Ok(first) => Ok(first),
                Err(next) => next.await,
            };
            pipes.map(Pipes::joined).map_err(|error| match error.ends_reconnecting() {
                true => io::Error::new(io::ErrorKind::NotFound, error),
                false => io::Error::other(error),
            })
        }
    });
    (Device::connect(endpoint).await)
        .map_err(|error| Error::from(error).within("cannot reach the daemon in the guest"))
}
