//! Serving the stage over HTTP, and over the stdio of a relay that the client starts.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::BytesMut;
use eip_spec::frame::Message;
use eip_spec::stdio;
use serde_json::{Value, json};

use super::stage::{Cut, Stage};
use crate::daemon::TOKEN;
use crate::wire::Carrier;
use crate::wire::http::{headers_of, read_body, read_head};

const RELAY: &str = "--relay-to";
/// A client that sends nothing for this long is waiting for the daemon. If it is only slow, a case
/// sees less, and still judges it fairly.
const PAUSE: Duration = Duration::from_millis(300);

type Shared = Arc<Mutex<Stage>>;

/// It stops listening when it is dropped.
pub(super) struct Server {
    stage: Shared,
    /// The task that has a client connect to it.
    pub(super) task: Value,
}

fn lock(stage: &Shared) -> MutexGuard<'_, Stage> {
    stage.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Server {
    pub(super) fn start(carrier: Carrier, stage: Stage, folder: &Path) -> io::Result<Self> {
        let stage = Shared::new(stage.into());
        let task = if carrier == Carrier::Http {
            let listener = TcpListener::bind(("127.0.0.1", 0))?;
            listener.set_nonblocking(true)?;
            let url = format!("http://{}", listener.local_addr()?);
            listen(&stage, move || Ok(listener.accept()?.0), serve_http);
            json!({ "task": "connect", "url": url, "token": TOKEN })
        } else {
            let socket = folder.join("socket");
            let listener = UnixListener::bind(&socket)?;
            listener.set_nonblocking(true)?;
            listen(&stage, move || Ok(listener.accept()?.0), serve_stdio);
            let own = std::env::current_exe()?;
            json!({ "task": "connect", "command": [own.to_string_lossy(), RELAY, socket.to_string_lossy()] })
        };
        Ok(Self { stage, task })
    }

    pub(super) fn stage(&self) -> MutexGuard<'_, Stage> {
        lock(&self.stage)
    }
}

fn listen<S: Send + 'static>(
    stage: &Shared,
    accept: impl Fn() -> io::Result<S> + Send + 'static,
    serve: fn(S, &Shared) -> io::Result<()>,
) {
    let stage = Arc::downgrade(stage);
    std::thread::spawn(move || {
        while let Some(stage) = stage.upgrade() {
            match accept() {
                Ok(socket) => drop(std::thread::spawn(move || serve(socket, &stage))),
                Err(_) => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    });
}

fn serve_stdio(mut socket: UnixStream, stage: &Shared) -> io::Result<()> {
    socket.set_read_timeout(Some(PAUSE))?;
    let mut decoder = stdio::Decoder::new(1 << 20, 1 << 20);
    let mut input = BytesMut::new();
    let mut piece = vec![0; 1 << 16];
    loop {
        let output = match decoder.decode(&mut input).map_err(io::Error::other)? {
            Some(message) => {
                lock(stage).receive(message).map_err(|Cut| io::ErrorKind::ConnectionAborted)?
            }
            None => match socket.read(&mut piece) {
                Ok(0) => return Ok(()),
                Ok(len) => {
                    input.extend_from_slice(&piece[..len]);
                    continue;
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => lock(stage).pause(),
                Err(cause) => return Err(cause),
            },
        };
        for message in output {
            let mut head = Vec::new();
            let rest = stdio::encode(&message, &mut head);
            socket.write_all(&[&head, rest].concat())?;
        }
    }
}

/// One request on each connection.
fn serve_http(mut socket: TcpStream, stage: &Shared) -> io::Result<()> {
    let mut reader = BufReader::new((&socket).take(32 << 20));
    let head = read_head(&mut reader)?;
    let mut fields = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut fields);
    request.parse(&head).map_err(io::Error::other)?;
    let headers = headers_of(request.headers);
    let body = read_body(&mut reader, &headers, 0)?;
    let direction = headers["eip-transfer-direction"].as_str();
    let (status, body) = match (request.method, request.path, direction) {
        _ if headers["authorization"] != format!("Bearer {TOKEN}") => (401, Vec::new()),
        (Some("POST"), Some("/eip/control"), _) => {
            match lock(stage)
                .receive(Message::Control(String::from_utf8_lossy(&body).into()))
                .as_deref()
            {
                Ok([Message::Control(reply)]) => (200, reply.clone().into()),
                _ => return Ok(()),
            }
        }
        (Some("POST"), Some("/eip/transfer"), Some("read")) => (200, lock(stage).download()),
        (_, Some("/eip/transfer"), _) => {
            lock(stage).upload(&body);
            (204, Vec::new())
        }
        _ => (404, Vec::new()),
    };
    let kind = if direction.is_some() { "octet-stream" } else { "json" };
    let head = format!(
        "HTTP/1.1 {status} Answer\r\nConnection: close\r\nCache-Control: no-store\r\n\
         Content-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    socket.write_all(&[head.as_bytes(), &body].concat())
}

/// As the command that a client was told to start, this program passes its stdio on to the stage.
pub(crate) fn relay_if_asked() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == RELAY)?;
    let relay = |path| {
        let socket = UnixStream::connect(path)?;
        let upstream = socket.try_clone()?;
        std::thread::spawn(move || {
            pass(io::stdin(), &upstream).and(upstream.shutdown(Shutdown::Write))
        });
        pass(&socket, io::stdout())
    };
    Some(u8::from(relay(arguments.next()?).is_err()).into())
}

/// Not `io::copy`, which leaves the end of a message in stdout's buffer.
fn pass(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut piece = vec![0; 1 << 16];
    while let len @ 1.. = from.read(&mut piece)? {
        to.write_all(&piece[..len]).and_then(|()| to.flush())?;
    }
    Ok(())
}
