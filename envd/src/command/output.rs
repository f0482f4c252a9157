//! One stream of a command's output: in memory while it is small, then in the spool.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use eip_spec::types::OutputInfo;
use eip_spec::{Data, Error, ErrorType};
use parking_lot::Mutex;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::quota::{Charge, Resource};
use crate::runtime_dir::RuntimeDir;
use crate::session::Session;
use crate::{Outcome, size, sys};

const MAX_IN_MEMORY: usize = 64 << 10;
const READ_BYTES: usize = 16 << 10;
const BUSY_PIPE_BYTES: i32 = 512 << 10;

#[derive(Debug)]
pub(super) struct Output {
    reference: String,
    spool_path: PathBuf,
    preview_bytes: u64,
    state: Mutex<State>,
    moved: Notify,
}

#[derive(Debug)]
struct State {
    store: Store,
    spool_bytes: Option<Charge>,
    produced: u64,
    retained: u64,
    is_complete: bool,
}

#[derive(Debug)]
enum Store {
    Memory(Vec<u8>, Charge),
    Writing(File),
    /// A finished stream holds no descriptor.
    Written,
    Released,
}

impl Output {
    pub(super) fn new(session: &Session, reference: String) -> Self {
        let store = Store::Memory(Vec::new(), session.account.overdraw(Resource::OutputMemory, 0));
        Self {
            spool_path: session.device.runtime.spool_path(&reference),
            preview_bytes: session.limits().max_output_preview_bytes,
            state: Mutex::new(State {
                store,
                spool_bytes: None,
                produced: 0,
                retained: 0,
                is_complete: false,
            }),
            moved: Notify::new(),
            reference,
        }
    }

    pub(super) fn info(&self) -> Outcome<OutputInfo> {
        let State { produced, retained, is_complete, .. } = *self.state.lock();
        // A command's status must stay known when its stored output has been lost.
        let preview = match self.read(0, retained.min(self.preview_bytes)) {
            Err(error) if error.kind() == ErrorType::ProviderUnavailable => Bytes::new(),
            preview => preview?,
        };
        Ok(OutputInfo {
            reference: self.reference.clone(),
            producer_complete: is_complete,
            content_complete: is_complete && produced == retained,
            produced_bytes: produced,
            retained_bytes: retained,
            preview: Data(preview),
        })
    }

    /// The range must be retained.
    pub(super) fn read(&self, offset: u64, len: u64) -> Outcome<Bytes> {
        let from_file = |file: &File| {
            let mut bytes = vec![0; size(len)];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        let bytes = match &self.state.lock().store {
            Store::Released => return Err(super::table::unknown_reference()),
            _ if len == 0 => Ok(Vec::new()),
            Store::Memory(bytes, _) => Ok(bytes[size(offset)..][..size(len)].to_vec()),
            Store::Writing(file) => from_file(file),
            Store::Written => File::open(&self.spool_path).and_then(|file| from_file(&file)),
        };
        bytes.map(Bytes::from).map_err(|cause| {
            Error::new(
                ErrorType::ProviderUnavailable,
                format!("cannot read the stored output: {cause}"),
            )
        })
    }

    /// Waits while `offset` is the end of an open stream.
    pub(super) async fn moves_from(&self, offset: u64) {
        loop {
            let moved = self.moved.notified();
            let State { retained, is_complete, .. } = *self.state.lock();
            if retained != offset || is_complete {
                return;
            }
            moved.await;
        }
    }

    pub(super) fn holds_bytes(&self) -> bool {
        self.state.lock().spool_bytes.is_some()
    }

    /// Deletes the bytes of a finished stream.
    pub(super) fn release(&self) {
        let mut state = self.state.lock();
        state.spool_bytes = None;
        if let Store::Writing(_) | Store::Written =
            std::mem::replace(&mut state.store, Store::Released)
        {
            _ = fs::remove_file(&self.spool_path);
        }
    }

    /// Stores what comes through `pipe`, until it closes. Once the `writers_gone`, it takes only what
    /// the pipe holds: a stranger may have been handed the other end.
    pub(super) async fn capture(
        &self,
        pipe: Receiver,
        session: &Session,
        writers_gone: &CancellationToken,
        fail: impl Fn(Error),
    ) {
        let cap = session.limits().max_output_bytes_per_stream;
        let mut last_bytes = None;
        while last_bytes != Some(0) {
            let room = self.room(cap);
            let taken = match writers_gone.run_until_cancelled(pipe.readable()).await {
                Some(ready) => ready.and_then(|()| pipe.try_io(|| self.take(&pipe, room))),
                None => {
                    last_bytes.get_or_insert_with(|| sys::capacity(&pipe) + 1);
                    self.take(&pipe, room)
                }
            };
            let (len, mut unwritten) = match taken {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && last_bytes.is_none() => {
                    continue;
                }
                Ok((0, _)) | Err(_) => break,
                Ok(taken) => taken,
            };
            last_bytes = last_bytes.map(|left| left.saturating_sub(len as u64));
            let kept = len.min(room);
            unwritten.truncate(kept);
            let stored = match kept {
                0 => None,
                _ => self.store(&unwritten, kept, &pipe, session).await.map_err(&fail).ok(),
            };
            self.count(len, stored.map(|charge| (kept, charge)));
            if kept < len {
                let why = format!(
                    "the command wrote more than {cap} bytes to one stream (max_output_bytes_per_stream)"
                );
                fail(Error::new(ErrorType::OutputLimitExceeded, why));
            }
            // A flood must not keep the thread from other work.
            tokio::task::yield_now().await;
        }
        let mut state = self.state.lock();
        state.is_complete = true;
        match &mut state.store {
            Store::Memory(bytes, _) => bytes.shrink_to_fit(),
            store => *store = Store::Written,
        }
        self.moved.notify_waiters();
    }

    /// How many more bytes may be stored. Those after a gap are only counted.
    fn room(&self, cap: u64) -> usize {
        let State { produced, retained, .. } = *self.state.lock();
        if produced == retained { size(cap - retained) } else { 0 }
    }

    /// Takes some bytes from the pipe. Gives their count, and those not spliced straight to the spool.
    fn take(&self, pipe: &Receiver, room: usize) -> io::Result<(usize, Vec<u8>)> {
        if let (State { store: Store::Writing(file), retained, .. }, 1..) =
            (&*self.state.lock(), room)
        {
            match sys::splice_into(pipe, file, *retained, room.min(1 << 20)) {
                // A plain read and write will tell whose fault it is.
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {}
                spliced => return spliced.map(|len| (len, Vec::new())),
            }
        }
        let mut buffer = [0; READ_BYTES];
        sys::read(pipe, &mut buffer).map(|len| (len, buffer[..len].to_vec()))
    }

    fn count(&self, produced: usize, retained: Option<(usize, Charge)>) {
        let mut state = self.state.lock();
        state.produced += produced as u64;
        if let Some((len, charge)) = retained {
            state.retained += len as u64;
            match &mut state.spool_bytes {
                Some(held) => held.absorb(charge),
                none => *none = Some(charge),
            }
        }
        self.moved.notify_waiters();
    }

    /// Pays for `len` more bytes, and appends `unwritten`: those of them that were not spliced.
    async fn store(
        &self,
        unwritten: &[u8],
        len: usize,
        pipe: &Receiver,
        session: &Session,
    ) -> Outcome<Charge> {
        let charge = (session.reserve(Resource::SpoolBytes, len as u64))
            .map_err(|limit| limit.into_error(ErrorType::OutputLimitExceeded))?;
        // While descriptors are short, the command waits on its pipe, and loses nothing.
        for tries_left in (0..200).rev() {
            match self.append(unwritten, pipe) {
                Ok(()) => break,
                Err(cause)
                    if sys::is_out_of_descriptors(&cause)
                        && tries_left > 0
                        && !session.closing.is_cancelled() =>
                {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                Err(cause) => {
                    let why = format!(
                        "the command was ended, because its output could not be stored: {cause}"
                    );
                    return Err(Error::new(ErrorType::UnknownOutcome, why));
                }
            }
        }
        Ok(charge)
    }

    fn append(&self, bytes: &[u8], pipe: &Receiver) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if let Store::Memory(held, charge) = &mut state.store {
            if held.len() + bytes.len() <= MAX_IN_MEMORY && charge.grow(bytes.len() as u64).is_ok()
            {
                held.extend_from_slice(bytes);
                return Ok(());
            }
            let file = RuntimeDir::create_spool_file(&self.spool_path)?;
            file.write_all_at(held, 0).inspect_err(|_| _ = fs::remove_file(&self.spool_path))?;
            sys::enlarge(pipe, BUSY_PIPE_BYTES);
            state.store = Store::Writing(file);
        }
        match &state.store {
            Store::Writing(file) => file.write_all_at(bytes, state.retained),
            _ => Ok(()),
        }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.release();
    }
}
