//! `x.port.listen` and its kin: connections that begin on the Device, and become tunnels.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use eip_spec::types::*;
use eip_spec::{Error, ErrorType};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::tunnel::Room;
use crate::base::quota::{Charge, Resource};
use crate::base::{Outcome, millis, tasks};
use crate::methods::{Op, port};

#[derive(Debug, Default)]
pub(crate) struct Listeners(HashMap<String, Listener>);

#[cfg(feature = "egress")]
impl Listeners {
    pub(super) fn misses(
        &mut self,
        handle: &str,
    ) -> Outcome<&mut Option<Arc<super::catcher::Misses>>> {
        self.0.get_mut(handle).map(|listener| &mut listener.misses).ok_or_else(gone)
    }
}

#[derive(Debug)]
struct Listener {
    arrivals: Arc<Mutex<mpsc::Receiver<Arrival>>>,
    /// It owns the sockets.
    task: AbortOnDropHandle<()>,
    /// It is here for `x.port.catch`.
    #[cfg(feature = "egress")]
    misses: Option<Arc<super::catcher::Misses>>,
    _slot: Charge,
}

#[derive(Debug)]
pub(super) struct Arrival {
    socket: TcpStream,
    pub(super) name: Option<String>,
    port: u16,
}

pub(super) struct Door {
    socket: TcpListener,
    pub(super) name: Option<String>,
    port: u16,
}

impl Door {
    pub(super) async fn open(address: IpAddr, port: u16, name: Option<&str>) -> Outcome<Self> {
        let socket = TcpListener::bind((address, port)).await;
        Ok(Self {
            socket: socket.map_err(|it| refusal(port, &it))?,
            name: name.map(Into::into),
            port,
        })
    }

    /// The next connection to any of them. Dropping the future loses none.
    pub(super) async fn next(doors: &[Self]) -> Arrival {
        loop {
            let accepted = std::future::poll_fn(|cx| {
                let ready = doors.iter().find_map(|door| match door.socket.poll_accept(cx) {
                    Poll::Ready(accepted) => Some((door, accepted)),
                    Poll::Pending => None,
                });
                ready.map_or(Poll::Pending, Poll::Ready)
            });
            match accepted.await {
                (door, Ok((socket, _))) => {
                    return Arrival { socket, name: door.name.clone(), port: door.port };
                }
                // There are no descriptors left.
                _ => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}

pub(super) fn refusal(port: u16, cause: &std::io::Error) -> Error {
    let kind = match cause.kind() {
        std::io::ErrorKind::AddrInUse => ErrorType::Conflict,
        _ => ErrorType::Denied,
    };
    let why = format!("cannot listen on port {port}: {}", eip_settings::in_words(cause));
    Error::new(kind, why).with_field("port")
}

pub(crate) async fn listen(op: Op, params: XPortListen) -> Outcome<XPortListenResult> {
    port::check_allowed(&op, params.port)?;
    let mut doors = vec![Door::open(Ipv4Addr::LOCALHOST.into(), params.port, None).await?];
    // `localhost` may mean either, and a Device may have no IPv6.
    match Door::open(Ipv6Addr::LOCALHOST.into(), params.port, None).await {
        Err(error) if error.kind() == ErrorType::Conflict => return Err(error),
        second => doors.extend(second),
    }
    register(&op, |arrivals| async move {
        while arrivals.send(Door::next(&doors).await).await.is_ok() {}
    })
}

pub(super) fn register<F: Future<Output = ()> + Send + 'static>(
    op: &Op,
    serve: impl FnOnce(mpsc::Sender<Arrival>) -> F,
) -> Outcome<XPortListenResult> {
    let _slot = op.resources.reserve(Resource::Tunnels, 1)?;
    let (sender, arrivals) = mpsc::channel(1);
    let task = AbortOnDropHandle::new(tasks::spawn(serve(sender)));
    let handle = format!("listener-{}", op.common().next_serial());
    let listener = Listener {
        arrivals: Arc::new(arrivals.into()),
        task,
        #[cfg(feature = "egress")]
        misses: None,
        _slot,
    };
    op.resources.listeners.lock().0.insert(handle.clone(), listener);
    Ok(XPortListenResult::new(handle))
}

pub(super) fn gone() -> Error {
    Error::new(ErrorType::InvalidHandle, "this Session has no such listener").with_field("listener")
}

pub(crate) async fn accept(op: Op, params: XPortAccept) -> Outcome<XPortAcceptResult> {
    let arrivals =
        op.resources.listeners.lock().0.get(&params.listener).map(|it| it.arrivals.clone());
    let (arrivals, room) = (arrivals.ok_or_else(gone)?, Room::reserve(&op)?);
    let until = op.deadline.min(Instant::now() + millis(params.wait_ms));
    let next = timeout_at(until, async { arrivals.lock().await.recv().await });
    let Ok(arrival) = op.unless_interrupted(next).await? else {
        return Ok(XPortAcceptResult::new(None));
    };
    let Arrival { socket, name, port } = arrival.ok_or_else(gone)?;
    let (reader, writer) = room.open(&op, socket)?;
    Ok(XPortAcceptResult::new(Some(Accepted::new(reader, writer, name, port))))
}

/// Its ports are free when it is answered.
pub(crate) async fn close_listener(op: Op, params: XPortClose) -> Outcome<XDone> {
    let listener = op.resources.listeners.lock().0.remove(&params.listener);
    if let Some(Listener { task, .. }) = listener {
        task.abort();
        // It says only that it was cancelled.
        _ = task.await;
    }
    Ok(XDone::new())
}
