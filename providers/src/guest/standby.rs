//! A stream to a guest that outlasts a call of `eip`, so that the next call needs no exec.
//!
//! ```text
//! eip ── private socket ── eip stand-by ── exec stream ── envd stand-by ── a program
//! ```
//!
//! It runs one program at a time. Whoever finds it busy, silent or gone starts theirs in the usual way.
//! The frames are those of `envd stand-by`. A caller sends a line with its argv, and then plain input.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener as StdListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};
use tokio_util::io::ReaderStream;

use super::{Pipes, Printed};
use crate::sockets;

const PRINTED: u8 = b'o';
const ENDED: u8 = b'e';

/// A stream that is silent for this long may have died with a change of network.
const PATIENCE: Duration = Duration::from_secs(2);

type Frames<R> = FramedRead<R, LengthDelimitedCodec>;
type FrameSink<W> = FramedWrite<W, LengthDelimitedCodec>;

/// A caller's way to a standby, which may not be there.
#[derive(Clone)]
pub(crate) struct Standby {
    /// The program that stands by.
    pub(crate) eip: PathBuf,
    socket: PathBuf,
    /// What has broken is not mended through it, since it may be the cause.
    is_tried: Arc<AtomicBool>,
}

impl Standby {
    /// Callers share one only if they give the same `identity`.
    pub(crate) fn of(eip: &Path, identity: &str) -> Option<Self> {
        let socket = sockets::path("standby", identity)?;
        Some(Self { eip: eip.into(), socket, is_tried: Arc::default() })
    }

    /// Only the first call tries. If that gives up too soon, the program may still start, and finds its
    /// input empty.
    pub(crate) async fn start(&self, argv: &[String]) -> Option<Pipes> {
        if self.is_tried.swap(true, Relaxed) {
            return None;
        }
        let (output, mut input) = UnixStream::connect(&self.socket).await.ok()?.into_split();
        let mut frames = Frames::new(output, LengthDelimitedCodec::new());
        let starting = async {
            input.write_all(format!("{}\n", serde_json::json!(argv)).as_bytes()).await.ok()?;
            frames.next().await?.ok()
        };
        timeout(PATIENCE, starting).await.ok()??;
        tracing::debug!("a standby has started the program");
        let printed = frames.map(|frame| {
            let frame = frame?.freeze();
            match frame.first() {
                Some(&PRINTED) => Ok(Printed::Out(frame.slice(1..))),
                Some(&ENDED) => Ok(Printed::Err(frame.slice(1..))),
                _ => Err(ErrorKind::InvalidData.into()),
            }
        });
        Some(Pipes::new(printed, input))
    }

    /// Unless there is one, starts a `program` that calls [`serve`].
    pub(crate) async fn leave(&self, program: &mut Command) -> io::Result<()> {
        match UnixStream::connect(&self.socket).await.map_err(|cause| cause.kind()) {
            Err(ErrorKind::NotFound) => {}
            Err(ErrorKind::ConnectionRefused) => std::fs::remove_file(&self.socket)?,
            _ => return Ok(()),
        }
        // Bound here, so that a call which follows at once waits for it.
        let listener = OwnedFd::from(StdListener::bind(&self.socket)?);
        program.stdin(listener).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
    }
}

/// Serves the listener that is this process's stdin, through the `envd stand-by` that `start` gives. It
/// ends with that program, or when nobody has called for a while.
pub(crate) async fn serve(start: impl Future<Output = crate::Result<Pipes>>) -> io::Result<()> {
    let listener = StdListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let listener = UnixListener::from_std(listener)?;
    let served = async {
        let guest = start.await.map_err(io::Error::other)?;
        // Or the caller's folder could not be unmounted.
        std::env::set_current_dir("/")?;
        take_turns(&listener, guest).await
    };
    let served = served.await;
    address.as_pathname().map_or(Ok(()), std::fs::remove_file).and(served)
}

async fn take_turns(listener: &UnixListener, guest: Pipes) -> io::Result<()> {
    let mut from_guest = Frames::new(guest.stdout, LengthDelimitedCodec::new());
    let mut to_guest = FrameSink::new(guest.stdin, LengthDelimitedCodec::new());
    loop {
        let (caller, _) = tokio::select! {
            accepted = listener.accept() => accepted?,
            _ = from_guest.next() => return Ok(()),
            () = sleep(sockets::IDLE_TIME) => return Ok(()),
        };
        if !is_neighbour(&caller) {
            continue;
        }
        let (input, output) = caller.into_split();
        let (mut input, mut argv) = (BufReader::new(input), String::new());
        // One that says nothing has only looked whether we are here.
        _ = timeout(PATIENCE, input.read_line(&mut argv)).await;
        if !argv.ends_with('\n') {
            continue;
        }
        to_guest.send(Bytes::from(argv)).await?;
        let mut printing = std::pin::pin!(pass_output(&mut from_guest, output));
        let mut feeding = std::pin::pin!(pass_input(input, &mut to_guest));
        // Whoever comes after this caller has left is worth the short wait, and is not turned away.
        tokio::select! {
            biased;
            fed = &mut feeding => {
                fed?;
                timeout(PATIENCE, printing).await??
            }
            printed = &mut printing => {
                printed?;
                timeout(PATIENCE, feeding).await??
            }
            never = turn_away(listener) => match never? {},
        }
    }
}

/// A container that has the home folder mounted can reach the socket, and must get into no other by it.
fn is_neighbour(caller: &UnixStream) -> bool {
    let mounts = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let pid = caller.peer_cred().ok().and_then(|peer| peer.pid());
    pid.is_some_and(|pid| mounts(&pid.to_string()) == mounts("self"))
}

async fn pass_input(
    caller: BufReader<OwnedReadHalf>,
    guest: &mut FrameSink<impl AsyncWrite + Unpin>,
) -> io::Result<()> {
    let mut pieces = ReaderStream::with_capacity(caller, 256 << 10);
    while let Some(Ok(piece)) = pieces.next().await {
        guest.send(piece).await?;
    }
    guest.send(Bytes::new()).await
}

async fn pass_output(
    guest: &mut Frames<impl AsyncRead + Unpin>,
    caller: OwnedWriteHalf,
) -> io::Result<()> {
    let mut caller = Some(FrameSink::new(caller, LengthDelimitedCodec::new()));
    loop {
        let frame = guest.try_next().await?.ok_or(ErrorKind::UnexpectedEof)?;
        let is_last = frame.first() == Some(&ENDED);
        // What a caller no longer reads must still be taken, or the next one would get it.
        if let Some(sink) = &mut caller
            && sink.send(frame.freeze()).await.is_err()
        {
            caller = None;
        }
        if is_last {
            return Ok(());
        }
    }
}

async fn turn_away(listener: &UnixListener) -> io::Result<Infallible> {
    loop {
        listener.accept().await?;
    }
}
