//! Starting a worker, and clearing up after it. All of this blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::channel::{Assignment, Task};
use crate::base::fence::Fence;
use crate::base::quota::Account;
use crate::base::runtime_dir::private_folder;
use crate::config::{Confined, Gateway};
use crate::methods::Common;
use crate::sys::Shared;
use crate::sys::confine::{Catch, Caught, Confinement};
use crate::{Error, sys};

/// Each worker numbers its handles from another multiple of this.
const SERIALS: u64 = 1_000_000;
const EXIT_PATIENCE_MS: u16 = 5000;

pub(super) struct Process {
    child: Child,
    pub(super) account: Arc<Account>,
    /// Its network, if a gateway is to serve that.
    pub(super) sockets: Option<(TcpListener, UdpSocket)>,
    /// The variables that make its commands trust that gateway.
    pub(super) trust: BTreeMap<String, String>,
    _netfilter: Option<OwnedFd>,
    private: Private,
}

/// A worker's runtime directory, and its `/tmp` and home.
struct Private(PathBuf);

impl Drop for Private {
    fn drop(&mut self) {
        crate::base::runtime_dir::sweep_worker(&self.0);
        if let Err(cause) = sys::remove_tree(&self.0)
            && cause.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%cause, "cannot remove a Session's private folder");
        }
    }
}

/// Confines one worker, so that a boundary that cannot be enforced stops the start.
pub(in crate::session) fn probe(common: &Common, confined: &Confined) -> Result<(), Error> {
    let (process, mut socket) =
        Process::start(common, confined, &common.settings.fence, None, Task::Probe)
            .map_err(Error::during("cannot start a worker"))?;
    let holds = socket.read_exact(&mut [0]).is_ok();
    drop(socket);
    let complaint = process.finish();
    holds
        .then_some(())
        .ok_or_else(|| Error(format!("the boundary cannot be enforced: {complaint}")))
}

impl Process {
    pub(super) fn start(
        common: &Common,
        confined: &Confined,
        fence: &Fence,
        gateway: Option<&Gateway>,
        task: Task,
    ) -> io::Result<(Self, UnixStream)> {
        let counters = common.account.shared().ok_or(io::ErrorKind::Unsupported)?;
        let mut confinement = confined.confinement();
        let private = Private(common.runtime.spool_path(&crate::sys::random_name()));
        for folder in Confinement::PRIVATE.map(|name| private.0.join(name)) {
            private_folder().recursive(true).create(&folder)?;
            confinement
                .identity
                .iter()
                .try_for_each(|user| chown(&folder, Some(user.uid), Some(user.gid)))?;
        }
        let catch = confinement.catch.clone();
        let has_checkpoints = cfg!(feature = "checkpoints") && matches!(task, Task::Serve { .. });
        let stores = || common.settings.lend_checkpoint_stores(&mut confinement);
        // Without them, only the calls that need them fail.
        let checkpoints = has_checkpoints.then(stores).and_then(Result::ok);
        let assignment = serde_json::to_vec(&Assignment {
            confinement,
            keys: confined.keys.clone(),
            fence: fence.rules().cloned(),
            private: private.0.clone(),
            checkpoints,
            device_id: common.settings.device_id.clone(),
            generation: common.generation,
            boundary: confined.boundary.clone(),
            first_serial: common.next_serial() * SERIALS,
            task,
        })?;
        let ((mut near, far), own_counters) = (UnixStream::pair()?, Shared::new()?);
        let pages = [counters, &own_counters].map(|page| page.as_fd().as_raw_fd());
        sys::keeper::send_with(&near, &assignment.len().to_ne_bytes(), &pages)?;
        let child = sys::own_program(common.settings.helper.as_deref(), "envd-worker", sys::WORKER)
            .envs(&confined.variables)
            .stdin(OwnedFd::from(far.try_clone()?))
            .stdout(OwnedFd::from(far))
            .stderr(Stdio::piped())
            .spawn()?;
        // A worker that has failed is found out by whoever reads from it.
        _ = near.write_all(&assignment);
        let account = Account::for_session(&common.account, Some(own_counters));
        let (sockets, trust, _netfilter) = Default::default();
        let mut process = Self { child, account, sockets, trust, _netfilter, private };
        if let Some(catch) = catch
            && let Err(cause) = process.meet(&catch, gateway, confined.trust_folder(), &near)
        {
            drop(near);
            process.finish();
            return Err(cause);
        }
        Ok((process, near))
    }

    /// Makes the authority and the files while the worker makes its namespaces, and then takes its sockets.
    fn meet(
        &mut self,
        catch: &Catch,
        gateway: Option<&Gateway>,
        trust_folder: &str,
        worker: &UnixStream,
    ) -> io::Result<()> {
        let trust = gateway.map(|gateway| gateway.trust(trust_folder)).transpose();
        let trust = trust.map_err(io::Error::other)?.unwrap_or_default();
        catch.write_files(&self.private.0, &trust.files)?;
        self.trust = trust.variables;
        (self.sockets, self._netfilter) =
            Caught::receive(worker).map(|it| ((it.listener, it.dns), it.netfilter)).unzip();
        Ok(())
    }

    /// For a worker that will not leave by itself. All that it ran goes with it.
    pub(super) fn kill(&mut self) {
        // It may have exited.
        _ = self.child.kill();
    }

    /// For a worker whose socket is closed. Gives what it said on stderr.
    pub(super) fn finish(mut self) -> String {
        let mut said = Vec::new();
        if let Some(stderr) = self.child.stderr.take().map(OwnedFd::from).map(File::from) {
            // The pipe hangs up when the worker has exited.
            _ = poll(
                &mut [PollFd::new(stderr.as_fd(), PollFlags::empty())],
                PollTimeout::from(EXIT_PATIENCE_MS),
            );
            // What cannot be read leaves the complaint shorter.
            _ = sys::set_nonblocking(&stderr)
                .and_then(|()| stderr.take(4096).read_to_end(&mut said));
        }
        self.kill();
        // Its status adds nothing to what it has said.
        _ = self.child.wait();
        self.account.write_off();
        String::from_utf8_lossy(&said).trim().into()
    }
}
