//! `envd attach`: a relay between stdio and the resident daemon, which it starts if there is none.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::args::{Args, AttachArgs};
use super::folders::Folder;
use super::layers;
use super::ssh_agent;
use super::variables::Variables;
use crate::{Config, Error, config, sys};

/// A daemon that this `attach` has started.
struct Started {
    daemon: Child,
    home: Folder,
    /// Where its lines start in the log.
    log_start: u64,
}

pub(super) fn attach(args: &Args, options: &AttachArgs) -> Result<(), Error> {
    // An image may set the variables for a daemon of its own.
    let keys = layers::keys(args, &mut Variables::default())?;
    Config::from_json(keys.clone())?;
    let keys = keys.to_string();
    let known_by = options
        .in_place_of
        .as_deref()
        .map(|former| layers::keys_with(args, Some(former), &mut Variables::default()));
    let known_by = known_by.transpose()?.map_or_else(|| keys.clone(), |former| former.to_string());
    let parent = options.dir.clone().unwrap_or_else(std::env::temp_dir);
    let reached = Folder::usual(&parent, &known_by)
        .and_then(|usual| Ok((connect(args, usual.clone(), &keys)?, usual)));
    let ((socket, started), usual) = reached.map_err(|cause| match is_full(&cause) {
        true => Error(format!("cannot start a daemon: the disk that holds {parent:?} is full")),
        false => Error::during(format_args!(
            "cannot keep a daemon in {parent:?} (--dir chooses the place)"
        ))(cause),
    })?;
    // It shows a throw-away container that its host is there, until that starts `envd hold`.
    let _held = options.dir.as_deref().map(super::lease::visit);
    let _agent = ssh_agent::Offer::make(&usual.0);
    let silence = options.silence.map(|seconds| Duration::from_secs(seconds.into()));
    let was_silent = relay(socket, silence).map_err(Error::during("cannot relay"))?;
    match started {
        Some(started) if was_silent && started.home.connect().is_err() => Err(started.failure()),
        _ => Ok(()),
    }
}

fn is_full(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn connect(args: &Args, usual: Folder, keys: &str) -> io::Result<(UnixStream, Option<Started>)> {
    let take = |folder: &Folder| folder.turn().and_then(|turn| turn.lock().map(|()| turn));
    // Each is taken in the same order by everyone, and held until a daemon listens.
    let mut turns = Vec::new();
    let mut folders = Vec::new();
    for folder in [usual.clone()].into_iter().chain(usual.spares()) {
        let turn = take(&folder);
        let is_usable = turn.is_ok();
        match turn {
            Ok(turn) => turns.push(turn),
            Err(cause) if folder.0 == usual.0 && !is_full(&cause) => return Err(cause),
            Err(cause) if !is_full(&cause) => continue,
            Err(_) => {}
        }
        match is_usable.then(|| folder.connect()) {
            Some(Ok(socket)) => return Ok((socket, None)),
            Some(Err(cause)) if cause.kind() == ErrorKind::ConnectionRefused => {
                fs::remove_file(folder.socket())?;
            }
            Some(Err(cause)) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
        folders.push(folder);
    }
    start(args, &usual, folders, keys).map(|(socket, started)| (socket, Some(started)))
}

/// The daemon keeps its log and its commands' output in the first of `folders` that has room.
fn start(
    args: &Args,
    usual: &Folder,
    mut folders: Vec<Folder>,
    keys: &str,
) -> io::Result<(UnixStream, Started)> {
    folders.iter().for_each(Folder::sweep_beside);
    let roomy = folders.iter().position(|folder| folder.check_room().is_ok());
    folders.swap(0, roomy.unwrap_or(0));
    let home = folders[0].clone();
    home.turn()?;
    // Bound here, so that there is no moment at which the daemon has started and cannot be reached.
    let listener = home.bind()?;
    let socket = home.connect()?;
    let mut command = Command::new(std::env::current_exe()?);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| crate::base::environment::is_reserved(name))
    {
        command.env_remove(name);
    }
    command.arg("resident").args(folders.iter().map(|folder| &folder.0));
    // With no room to keep a new id, the Device has one for this start only.
    if roomy == Some(0) || config::has_identity(&usual.0) {
        command.arg("--identity-in").arg(&usual.0);
    }
    if let Some(level) = args.log_level {
        command.args(["--log-level", &level.to_string()]);
    }
    if args.log_format == Some(eip_log::Format::Json) {
        command.args(["--log-format", "json"]);
    }
    command.env("A13N_ENVD_CONFIG_JSON", keys);
    command.envs(ssh_agent::link_in(&usual.0).map(|link| (ssh_agent::VARIABLE, link)));
    let log = home.open_log()?;
    let log_start = log.metadata()?.len();
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(log);
    Ok((socket, Started { daemon: command.spawn()?, home, log_start }))
}

impl Started {
    /// Why the daemon ended before it said anything.
    fn failure(mut self) -> Error {
        let ending = self.daemon.wait().map(|status| format!(" ({status})")).unwrap_or_default();
        let log = fs::read(self.home.log()).unwrap_or_default();
        let log =
            String::from_utf8_lossy(log.get(crate::base::size(self.log_start)..).unwrap_or(&log));
        let folder = &self.home.0;
        Error(match log.split_once("envd: ").map_or(&*log, |(_, last_words)| last_words).trim() {
            "" if self.home.check_room().is_err_and(|cause| is_full(&cause)) => {
                format!("cannot start a daemon: the disk that holds {folder:?} is full")
            }
            "" => format!("the daemon in {folder:?} ended{ending}, and did not say why"),
            said => said.into(),
        })
    }
}

/// Tells whether the daemon said nothing at all.
fn relay(socket: UnixStream, silence: Option<Duration>) -> io::Result<bool> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let upstream = socket.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        pass(Host { stdin, silence }, &upstream);
        upstream.shutdown(Shutdown::Write)
    })?;
    Ok(pass(&socket, stdout) == 0)
}

/// What the host sends. The process exits if that is nothing for the length of `silence`.
struct Host {
    stdin: File,
    silence: Option<Duration>,
}

impl Read for Host {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(silence) = self.silence
            && sys::stays_silent(&self.stdin, silence)?
        {
            // The other thread may be stuck in a write that nobody reads.
            std::process::exit(0);
        }
        self.stdin.read(buffer)
    }
}

/// Not `io::copy`: its `splice` holds a pipe's lock while it waits, and so stalls the other end.
fn pass(mut from: impl Read, mut to: impl Write) -> usize {
    let (mut buffer, mut passed) = (vec![0; 256 << 10], 0_usize);
    loop {
        match from.read(&mut buffer) {
            Ok(len @ 1..) if to.write_all(&buffer[..len]).is_ok() => {
                passed = passed.saturating_add(len)
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            _ => return passed,
        }
    }
}
