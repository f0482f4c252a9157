//! The worker's end: confine this process, and serve one Session on stdio.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::types::Boundary;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::carrier::pipe::{self, AtEnd};
use crate::device::{Device, Share};
use crate::files::FenceRules;
use crate::sys::confine::Confinement;
use crate::sys::keeper::Parent;
use crate::sys::{self, Shared};
use crate::{Config, Error};

/// The first thing on a worker's socket, after its length. The pages of counters come with that.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub(super) confinement: Confinement,
    pub(super) keys: Value,
    pub(super) fence: Option<FenceRules>,
    pub(super) private: PathBuf,
    pub(super) device_id: String,
    pub(super) generation: u64,
    pub(super) boundary: Boundary,
    pub(super) first_serial: u64,
    /// It is only to say, with one byte, that it could start.
    pub(super) is_probe: bool,
}

/// Gives the exit code.
pub(crate) fn main() -> u8 {
    work().inspect_err(|error| _ = writeln!(io::stderr(), "{error}")).is_err().into()
}

fn work() -> Result<(), Error> {
    const TASK: &str = "cannot start a worker";
    let (assignment, pages) = receive().map_err(Error::during(TASK))?;
    let inside = assignment.confinement.enter(&assignment.private)?;
    let config = Config::from_json(assignment.keys)?.device_id(assignment.device_id);
    let mut settings = config.runtime_dir(sys::path_of(&inside.runtime)).resolve()?;
    (settings.boundary, settings.fence) = (assignment.boundary, assignment.fence.into());
    if assignment.is_probe {
        return own_socket()
            .and_then(|mut socket| socket.write_all(b"."))
            .map_err(Error::during(TASK));
    }
    let [device_counters, session_counters] =
        pages.map(|page| Shared::open(page).map_err(Error::during(TASK)));
    let share = Share {
        generation: assignment.generation,
        first_serial: assignment.first_serial,
        device_counters: device_counters?,
        session_counters: session_counters?,
    };
    let device = Arc::new(Device::for_worker(settings, share)?);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime
        .enable_all()
        .thread_keep_alive(Duration::from_secs(2))
        .build()
        .map_err(Error::during(TASK))?;
    let served = runtime.block_on(async {
        if let Some(socket) = inside.keepers_parent {
            device.keepers.adopt(Parent::adopt(socket).map_err(Error::during(TASK))?);
        }
        let (input, output) = (
            sys::stdin().map_err(Error::during(TASK))?,
            sys::stdout().map_err(Error::during(TASK))?,
        );
        let served = pipe::serve(device.clone(), input, output, AtEnd::Stop).await;
        served.and(device.shutdown().await)
    });
    runtime.shutdown_background();
    served
}

fn own_socket() -> io::Result<UnixStream> {
    io::stdin().as_fd().try_clone_to_owned().map(Into::into)
}

fn receive() -> io::Result<(Assignment, [std::os::fd::OwnedFd; 2])> {
    let (mut socket, mut len) = (own_socket()?, [0; size_of::<usize>()]);
    let pages =
        sys::keeper::receive_with(&socket, &mut len).and_then(|pages| pages.try_into().ok());
    let pages = pages.ok_or(io::ErrorKind::UnexpectedEof)?;
    let mut text = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut text)?;
    Ok((serde_json::from_slice(&text)?, pages))
}
