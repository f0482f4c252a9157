//! HTTP/1.1, with a connection for each request. A library would refuse to send half of the cases.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use eip_spec::Token;
use eip_spec::frame::Message;
use rustls::pki_types::{CertificateDer, ServerName};
use serde_json::{Value, json};

use super::{MAX_MESSAGE_BYTES, Silence};
use crate::daemon::Daemon;
use crate::verdict::{Check, Stop};

pub(crate) const CONTROL: &str = "POST /eip/control";
pub(crate) const JSON: &str = "Content-Type: application/json\r\n";

#[derive(Clone)]
pub(crate) struct Origin {
    host: String,
    port: u16,
    token: Token,
    tls: Option<Arc<rustls::ClientConfig>>,
}

pub(crate) trait Socket: Read + Write + Send {}
impl<S: Read + Write + Send> Socket for S {}

pub(crate) struct Response {
    pub(crate) status: u16,
    /// With names in lower case.
    pub(crate) headers: Value,
    pub(crate) body: Vec<u8>,
}

impl Origin {
    pub(crate) fn new(
        url: &str,
        token: Token,
        trusted: Option<Vec<CertificateDer<'static>>>,
    ) -> Result<Self, String> {
        let is_bare = |url: &url::Url| {
            url.scheme().starts_with("http")
                && url.as_str() == format!("{}/", url.origin().ascii_serialization())
        };
        let url = url::Url::parse(url)
            .ok()
            .filter(is_bare)
            .ok_or("the URL must be http(s)://HOST[:PORT], and no more")?;
        let tls = (url.scheme() == "https").then(|| eip_tls::client(trusted.unwrap_or_default()));
        let tls = tls.transpose().map_err(|cause| format!("--ca-file: {cause}"))?.map(Arc::new);
        let (host, port) =
            (url.host_str().unwrap_or_default().into(), url.port_or_known_default().unwrap_or(80));
        Ok(Self { host, port, token, tls })
    }

    pub(crate) fn await_listener(&self, daemon: &mut Daemon, patience: Duration) -> Check {
        let deadline = Instant::now() + patience;
        while TcpStream::connect((&*self.host, self.port)).is_err() {
            if daemon.wait(Duration::from_millis(2)).is_some() || Instant::now() > deadline {
                return Err(Stop::fail(
                    "nothing",
                    "that the daemon listens",
                    daemon.obituary().unwrap_or_else(|| "nothing in time".into()),
                ));
            }
        }
        Ok(())
    }

    pub(crate) fn authorization(&self) -> String {
        format!("Authorization: {}\r\n", self.token.authorization())
    }

    /// Sends a request whose stated length need not be its true one.
    pub(crate) fn begin(
        &self,
        line: &str,
        headers: &str,
        len: u64,
        body: &[u8],
        patience: Duration,
    ) -> io::Result<Box<dyn Socket>> {
        let name = self.host.trim_matches(['[', ']']);
        let socket = TcpStream::connect((name, self.port))?;
        socket
            .set_nodelay(true)
            .and(socket.set_read_timeout(Some(patience)))
            .and(socket.set_write_timeout(Some(patience)))?;
        let mut socket: Box<dyn Socket> = match &self.tls {
            None => Box::new(socket),
            Some(tls) => {
                let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
                Box::new(rustls::StreamOwned::new(
                    rustls::ClientConnection::new(tls.clone(), name).map_err(io::Error::other)?,
                    socket,
                ))
            }
        };
        let head = format!(
            "{line} HTTP/1.1\r\nHost: {}:{}\r\nContent-Length: {len}\r\n{headers}\r\n",
            self.host, self.port
        );
        socket.write_all(&[head.as_bytes(), body].concat()).map(|()| socket)
    }
}

pub(crate) fn read_response(socket: impl Read) -> io::Result<Response> {
    let mut socket = BufReader::new(socket.take(MAX_MESSAGE_BYTES as u64));
    let head = read_head(&mut socket)?;
    let mut fields = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Response::new(&mut fields);
    parsed.parse(&head).map_err(io::Error::other)?;
    let status = parsed.code.unwrap_or_default();
    let headers = headers_of(parsed.headers);
    let body = if status == 204 { Vec::new() } else { read_body(&mut socket, &headers, u64::MAX)? };
    Ok(Response { status, headers, body })
}

pub(crate) fn read_head(socket: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if socket.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

/// With names in lower case.
pub(crate) fn headers_of(fields: &[httparse::Header]) -> Value {
    fields
        .iter()
        .map(|field| (field.name.to_lowercase(), String::from_utf8_lossy(field.value)))
        .collect()
}

/// `unstated` is its length if the headers give none.
pub(crate) fn read_body(
    socket: &mut impl BufRead,
    headers: &Value,
    unstated: u64,
) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    if headers["transfer-encoding"] != "chunked" {
        let len = headers["content-length"].as_str().and_then(|len| len.parse().ok());
        return socket.take(len.unwrap_or(unstated)).read_to_end(&mut body).map(|_| body);
    }
    loop {
        let mut line = String::new();
        socket.read_line(&mut line)?;
        let len = u64::from_str_radix(line.trim(), 16).map_err(|_| io::ErrorKind::UnexpectedEof)?;
        socket.take(len).read_to_end(&mut body)?;
        if socket.read_line(&mut line).is_err() || len == 0 {
            return Ok(body);
        }
    }
}

pub(crate) struct Http {
    pub(crate) origin: Origin,
    patience: Duration,
    replies: mpsc::Sender<Result<Message, Silence>>,
    pub(super) inbox: mpsc::Receiver<Result<Message, Silence>>,
}

impl Http {
    pub(crate) fn new(origin: Origin, patience: Duration) -> Self {
        let (replies, inbox) = mpsc::channel();
        Self { origin, patience, replies, inbox }
    }

    pub(super) fn send(&self, text: &str) {
        let headers = self.origin.authorization() + JSON;
        // It may be a call that waits for as long as its case runs.
        let socket = self.origin.begin(
            CONTROL,
            &headers,
            text.len() as u64,
            text.as_bytes(),
            self.patience * 10,
        );
        let (replies, request) =
            (self.replies.clone(), serde_json::from_str::<Value>(text).unwrap_or_default());
        std::thread::spawn(move || {
            replies.send(match socket.and_then(read_response) {
                Ok(Response { status: 200, body, .. }) => String::from_utf8(body).map(Message::Control).map_err(|cause| Silence::Garbled(cause.to_string())),
                // It stands for this reply (HTTP-4).
                Ok(Response { status: 429, .. }) => {
                    let busy = eip_spec::Error::new(eip_spec::ErrorType::Busy, "HTTP status 429");
                    Ok(Message::Control(json!({ "jsonrpc": "2.0", "id": request["id"], "eip_session": request["eip_session"], "error": busy }).to_string()))
                }
                Ok(Response { status, .. }) => Err(Silence::Garbled(format!("HTTP status {status}"))),
                Err(cause) => Err(Silence::Garbled(eip_tls::explain(&cause))),
            })
        });
    }
}
