//! A launched daemon, and the leanest host that can drive it: one thread, and blocking calls.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use eip_spec::frame::{Address, Kind};
use eip_spec::{Class, Method, Scope};
use serde_json::{Value, json};

pub(crate) const TOKEN: &str = "bench-0123456789abcdef0123456789abcdef";

pub(crate) struct Daemon {
    pub(crate) child: Child,
    _folder: tempfile::TempDir,
}

/// Everything but the launch, which a job may want to time.
pub(crate) fn prepare(
    program: &Path,
    variables: &[(&str, &str)],
) -> impl FnOnce() -> Daemon + use<> {
    let folder = tempfile::tempdir().unwrap();
    // The reference daemon sets aside the most that a command could print.
    let limits = json!({ "max_spool_bytes": 64_u64 << 30, "max_device_spool_bytes": 64_u64 << 30 });
    fs::write(
        folder.path().join("config.json"),
        json!({ "device_id": "bench", "full_control": true, "limits": limits }).to_string(),
    )
    .unwrap();
    let token = folder.path().join("token");
    fs::write(&token, TOKEN).unwrap();
    let mut command = Command::new(program);
    command.arg("--config").arg(folder.path().join("config.json")).current_dir(folder.path());
    command
        .env("A13N_ENVD_RUNTIME_DIR", folder.path().join("runtime"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    for (name, value) in variables {
        command.env(
            if *name == "DISPLAY" { name.to_string() } else { format!("A13N_ENVD_{name}") },
            if name.ends_with("CREDENTIAL_FILE") { token.as_os_str() } else { value.as_ref() },
        );
    }
    move || Daemon { child: command.spawn().unwrap(), _folder: folder }
}

/// Also gives the address.
pub(crate) fn listening(program: &Path) -> (Daemon, String) {
    let address = free_address();
    let variables = [
        ("TRANSPORT", "http"),
        ("HTTP_BIND", &address.to_string()),
        ("HTTP_CREDENTIAL_FILE", ""),
        ("HTTP_PLAINTEXT_SCOPE", "loopback"),
    ];
    let mut daemon = prepare(program, &variables)();
    connect(address, &mut daemon.child);
    (daemon, address.to_string())
}

pub(crate) fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// Waits until `server` listens.
pub(crate) fn connect(address: SocketAddr, server: &mut Child) -> TcpStream {
    loop {
        if let Ok(socket) = TcpStream::connect(address) {
            socket.set_nodelay(true).unwrap();
            return socket;
        }
        assert!(server.try_wait().unwrap().is_none(), "the server did not start");
    }
}

/// Passes over the headers of a message, on stdio or HTTP, and reads its `body`.
pub(crate) fn read_message(input: &mut impl BufRead, body: &mut Vec<u8>) {
    let (mut line, mut len) = (String::new(), 0);
    while line != "\r\n" {
        line.clear();
        assert!(input.read_line(&mut line).unwrap() > 0, "the server has gone");
        len = line
            .to_lowercase()
            .strip_prefix("content-length:")
            .map_or(len, |given| given.trim().parse().unwrap());
    }
    body.resize(len, 0);
    input.read_exact(body).unwrap();
}

impl Daemon {
    /// In MiB, with every descendant that runs the daemon's own executable. `row` is one of
    /// `smaps_rollup`, such as `Pss:`.
    pub(crate) fn memory(&self, row: &str) -> f64 {
        let program = |pid: u32| fs::read_link(format!("/proc/{pid}/exe")).ok();
        let parent = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/stat"))
                .ok()?
                .rsplit(") ")
                .next()?
                .split(' ')
                .nth(1)?
                .parse()
                .ok()
        };
        let kib = |pid: u32| {
            let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
            text.lines()
                .find_map(|line| line.strip_prefix(row))?
                .split_whitespace()
                .next()?
                .parse::<f64>()
                .ok()
        };
        let (own, pids) = (
            self.child.id(),
            fs::read_dir("/proc")
                .unwrap()
                .flatten()
                .filter_map(|entry| entry.file_name().to_str()?.parse().ok()),
        );
        let family = pids.filter(|&pid| {
            program(pid) == program(own)
                && std::iter::successors(Some(pid), parent).any(|above| above == own)
        });
        family.filter_map(kib).sum::<f64>() / 1024.0
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(self.child.id().cast_signed()),
            nix::sys::signal::SIGTERM,
        );
        _ = self.child.wait();
    }
}

pub(crate) struct Subject {
    input: BufReader<File>,
    output: File,
    /// What precedes each request's length.
    head: String,
    generation: Value,
    is_controlled: bool,
    session: String,
    count: u64,
    /// The body of the last message.
    body: Vec<u8>,
    pub(crate) limits: Value,
    pub(crate) daemon: Daemon,
}

impl Subject {
    pub(crate) fn new(program: &Path) -> Self {
        Self::over_stdio(prepare(program, &[])())
    }

    pub(crate) fn over_stdio(mut daemon: Daemon) -> Self {
        let (input, output) =
            (daemon.child.stdout.take().unwrap().into(), daemon.child.stdin.take().unwrap().into());
        Self::ready(daemon, [input, output], String::new())
    }

    pub(crate) fn over_http(program: &Path) -> Self {
        let (daemon, address) = listening(program);
        let socket = TcpStream::connect(&address).unwrap();
        socket.set_nodelay(true).unwrap();
        let head = format!(
            "POST /eip/control HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: application/json\r\n"
        );
        Self::ready(daemon, [socket.try_clone().unwrap().into(), socket.into()], head)
    }

    fn ready(daemon: Daemon, [input, output]: [std::os::fd::OwnedFd; 2], head: String) -> Self {
        let (input, output) = (BufReader::new(input.into()), output.into());
        let mut subject = Self {
            input,
            output,
            head,
            generation: Value::Null,
            is_controlled: false,
            session: String::new(),
            count: 0,
            body: Vec::new(),
            limits: Value::Null,
            daemon,
        };
        let hello = json!({ "supported_protocol_versions": ["0.3"], "client": { "name": "bench", "version": "1" } });
        let device = subject.call("initialize", hello)["descriptor"].take();
        (subject.limits, subject.generation) =
            (device["limits"].clone(), device["generation"].clone());
        subject.is_controlled = device["boundary"]["egress"] == "controlled";
        subject.open_session();
        subject
    }

    pub(crate) fn open_session(&mut self) {
        let mut open = json!({ "expected_device_id": "bench", "expected_generation": self.generation, "protocol_version": "0.3" });
        if self.is_controlled {
            let secret = json!({ "env": "KEY", "value": "bench", "inject_hosts": ["a.test"] });
            open["egress"] = json!({ "destinations": { "mode": "public" }, "secrets": [secret] });
        }
        self.session =
            self.call("session.open", open)["descriptor"]["session_id"].as_str().unwrap().into();
        assert_eq!(self.call("environment.readiness", json!({}))["ready"], true);
    }

    pub(crate) fn send(&mut self, name: &str, mut params: Value) {
        self.count += 1;
        let method = Method::from_name(name).unwrap();
        if method.class() != Class::Exempt {
            params["context"] = json!({ "operation_id": self.count.to_string() });
        }
        let session = if method.scope() == Scope::Session {
            format!(r#""eip_session":"{}","#, self.session)
        } else {
            String::new()
        };
        let request = format!(
            r#"{{"jsonrpc":"2.0","id":{},{session}"method":"{name}","params":{params}}}"#,
            self.count
        );
        self.output
            .write_all(
                format!("{}Content-Length: {}\r\n\r\n{request}", self.head, request.len())
                    .as_bytes(),
            )
            .unwrap();
    }

    fn receive(&mut self) -> &[u8] {
        read_message(&mut self.input, &mut self.body);
        &self.body
    }

    pub(crate) fn result(&mut self) -> Value {
        let mut reply: Value = serde_json::from_slice(self.receive()).unwrap();
        assert!(reply["result"].is_object(), "{reply}");
        reply["result"].take()
    }

    pub(crate) fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params);
        self.result()
    }

    /// For a CHUNK, `payload` stands for the bytes of `kind`, which are not copied.
    pub(crate) fn send_frame(&mut self, handle: &Value, offset: usize, kind: Kind, payload: &[u8]) {
        let mut frame = Vec::new();
        Address::new(&self.session, handle.as_str().unwrap())
            .unwrap()
            .frame(offset as u64, kind)
            .encode_head(&mut frame);
        frame[20..24].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_be_bytes());
        let head = format!(
            "Content-Length: {}\r\nContent-Type: application/vnd.a13n.eip-data\r\n\r\n",
            frame.len() + payload.len()
        );
        self.output
            .write_all(&[head.as_bytes(), &frame].concat())
            .and_then(|()| self.output.write_all(payload))
            .unwrap();
    }

    /// The next frame's kind, offset and payload.
    pub(crate) fn frame(&mut self) -> (u8, usize, &[u8]) {
        let frame = self.receive();
        let number = |range: std::ops::Range<usize>| {
            frame[range].iter().fold(0, |number, &byte| number << 8 | usize::from(byte))
        };
        (frame[5], number(12..20), &frame[frame.len() - number(20..24)..])
    }
}
