//! `envd attach`: a relay between stdio and the resident daemon, which it starts if there is none.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use sha2::{Digest, Sha256};

use super::args::Args;
use super::layers;
use super::resident::{self, SOCKET};
use super::variables::Variables;
use crate::runtime_dir::own_folder;
use crate::{Config, Error};

const LOG: &str = "log";

pub(super) fn attach(args: &Args, parent: Option<&Path>) -> Result<(), Error> {
    // An image may set the variables for a daemon of its own.
    let keys = layers::keys(args, &mut Variables::default())?;
    Config::from_json(keys.clone())?;
    let parent = parent.map_or_else(std::env::temp_dir, Into::into);
    // A daemon keeps the settings that it started with, so other settings get another.
    let name = format!(".envd-resident-{:.8x}", Sha256::digest(keys.to_string()));
    let folder = own_folder(&parent, &name).map_err(Error::during(format_args!(
        "cannot keep a daemon in {parent:?} (--dir chooses the place)"
    )))?;
    let (socket, started) = connect(&folder, &keys.to_string())
        .map_err(Error::during(format_args!("cannot reach a daemon in {folder:?}")))?;
    let was_silent = relay(socket).map_err(Error::during("cannot relay"))?;
    match started {
        Some(mut daemon) if was_silent && UnixStream::connect(folder.join(SOCKET)).is_err() => {
            _ = daemon.wait();
            let log = fs::read_to_string(folder.join(LOG)).unwrap_or_default();
            Err(Error(log.trim().trim_start_matches("envd: ").into()))
        }
        _ => Ok(()),
    }
}

/// Also gives the daemon, if this call started it.
fn connect(folder: &Path, keys: &str) -> io::Result<(UnixStream, Option<Child>)> {
    let turn = resident::turn(folder)?;
    turn.lock()?;
    // A socket's path may have only 107 bytes.
    let (mut path, held) = (folder.join(SOCKET), File::open(folder)?);
    if path.as_os_str().len() > 107 {
        path = crate::sys::path_of(&held).join(SOCKET);
    }
    match UnixStream::connect(&path) {
        Err(cause)
            if matches!(
                cause.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
            ) => {}
        connected => return connected.map(|socket| (socket, None)),
    }
    _ = fs::remove_file(&path);
    // Bound here, so that there is no moment at which the daemon has started and cannot be reached.
    let listener = UnixListener::bind(&path)?;
    let socket = UnixStream::connect(&path)?;
    let mut command = Command::new(std::env::current_exe()?);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| crate::command::environment::is_reserved(name))
    {
        command.env_remove(name);
    }
    command.arg("resident").arg(folder).env("A13N_ENVD_CONFIG_JSON", keys);
    command
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(File::create(folder.join(LOG))?);
    Ok((socket, Some(command.spawn()?)))
}

/// Tells whether the daemon said nothing at all.
fn relay(socket: UnixStream) -> io::Result<bool> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let upstream = socket.try_clone()?;
    std::thread::Builder::new().spawn(move || {
        pass(stdin, &upstream);
        upstream.shutdown(Shutdown::Write)
    })?;
    Ok(pass(&socket, stdout) == 0)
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
