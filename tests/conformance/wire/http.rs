//! HTTP/1.1, with a connection for each request. A library would refuse to send half of the cases.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use eip_spec::Token;
use eip_spec::frame::Message;
use rustls::pki_types::pem::PemObject;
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
    pub(crate) fn new(url: &str, token: Token, trusted: Option<Vec<u8>>) -> Result<Self, String> {
        let is_bare = |url: &url::Url| {
            url.scheme().starts_with("http")
                && url.as_str() == format!("{}/", url.origin().ascii_serialization())
        };
        let url = url::Url::parse(url)
            .ok()
            .filter(is_bare)
            .ok_or("the URL must be http(s)://HOST[:PORT], and no more")?;
        let tls = || {
            let mut roots = rustls::RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.add_parsable_certificates(
                CertificateDer::pem_slice_iter(&trusted.unwrap_or_default()).flatten(),
            );
            #[expect(deprecated, reason = "it takes ring, the one crypto provider of this project")]
            let builder = rustls::ClientConfig::builder();
            Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
        };
        let (host, port) =
            (url.host_str().unwrap_or_default().into(), url.port_or_known_default().unwrap_or(80));
        Ok(Self { host, port, token, tls: (url.scheme() == "https").then(tls) })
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
    let (mut socket, mut head) =
        (BufReader::new(socket.take(MAX_MESSAGE_BYTES as u64)), Vec::new());
    while !head.ends_with(b"\r\n\r\n") {
        if socket.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut fields = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Response::new(&mut fields);
    parsed.parse(&head).map_err(io::Error::other)?;
    let headers: Value = (parsed.headers.iter())
        .map(|field| (field.name.to_lowercase(), String::from_utf8_lossy(field.value)))
        .collect();
    let (status, mut body) = (parsed.code.unwrap_or_default(), Vec::new());
    if headers["transfer-encoding"] == "chunked" {
        loop {
            let mut line = String::new();
            socket.read_line(&mut line)?;
            let len =
                u64::from_str_radix(line.trim(), 16).map_err(|_| io::ErrorKind::UnexpectedEof)?;
            socket.by_ref().take(len).read_to_end(&mut body)?;
            if socket.read_line(&mut line).is_err() || len == 0 {
                break;
            }
        }
    } else if status != 204 {
        socket
            .take(
                headers["content-length"]
                    .as_str()
                    .and_then(|len| len.parse().ok())
                    .unwrap_or(u64::MAX),
            )
            .read_to_end(&mut body)?;
    }
    Ok(Response { status, headers, body })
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
                Err(cause) => Err(Silence::Garbled(cause.to_string())),
            })
        });
    }
}
