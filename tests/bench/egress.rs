//! The gateway, before servers of the benchmark's own on the loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use eip_providers::{Catalog, Options, Spec};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::json;

use crate::carriers::runtime;
use crate::fixture::{BIG_BYTES, Fixture, output};
use crate::{Job, repeated, timed};

pub(crate) const JOBS: &[Job] = &[Job::new("gateway: a streamed event", |fixture, daemon| {
    streamed_event(fixture, |port, certificate| {
        let mut eip = Command::new(daemon.with_file_name("eip"));
        eip.current_dir(certificate.with_file_name("work")).env("KEY", "of-the-benchmark");
        eip.args(["--sandbox", "--allow-host", &format!("a.test:{port}")]);
        eip.args(["--resolve=a.test=127.0.0.1", "--secret=KEY@a.test", "--ca-file"]);
        eip.arg(certificate).args(["run", "--no-stdin", "--", "curl"]);
        eip
    })
})
.floor(|fixture| {
    streamed_event(fixture, |port, certificate| {
        let mut curl = Command::new("curl");
        curl.args(["--noproxy", "*", "--resolve", &format!("a.test:{port}:127.0.0.1")]);
        curl.arg("--cacert").arg(certificate);
        curl
    })
})
.ours()];

pub(crate) const DOCKER_JOBS: &[Job] =
    &[Job::new("gateway: 96 MiB into Docker", |fixture, _| download(fixture, Route::Gateway))
        .unit("MB/s")
        .floor(|fixture| download(fixture, Route::Tunnel))
        .ours()];

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn answer(stream: &mut (impl Read + Write), fields: &str) {
    let mut lines = BufReader::new(&mut *stream).lines();
    while !lines.next().unwrap().unwrap().is_empty() {}
    stream.write_all(format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\n").as_bytes()).unwrap();
}

/// From the server's write to the line that `curl` prints, for a host that gets a secret.
fn streamed_event(fixture: &Fixture, curl: impl FnOnce(u16, &Path) -> Command) -> f64 {
    let folder = fixture.made("a.test", |folder| {
        std::fs::create_dir_all(folder.join("work")).unwrap();
        let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a.test \
                     -addext subjectAltName=DNS:a.test -addext basicConstraints=CA:FALSE -keyout key -out certificate";
        output(Command::new("openssl").current_dir(folder).args(words.split_whitespace()));
    });
    let (certificate, key) = (folder.join("certificate"), folder.join("key"));
    let chain = vec![CertificateDer::from_pem_file(&certificate).unwrap()];
    let config = ServerConfig::builder_with_provider(eip_tls::provider())
        .with_safe_default_protocol_versions()
        .and_then(|it| {
            it.with_no_client_auth()
                .with_single_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap())
        });
    let (listener, port) = listen();
    let mut curl = curl(port, &certificate);
    curl.args(["-sSN", &format!("https://a.test:{port}")]).stdout(Stdio::piped());
    let mut curl = curl.spawn().unwrap();
    let mut printed = BufReader::new(curl.stdout.take().unwrap());
    let accepting = thread::spawn(move || {
        let socket = listener.accept().unwrap().0;
        socket.set_nodelay(true).unwrap();
        let tls = ServerConnection::new(config.unwrap().into()).unwrap();
        let mut server = StreamOwned::new(tls, socket);
        answer(&mut server, "Content-Type: text/event-stream\r\nTransfer-Encoding: chunked");
        server.write_all(b"1\r\n\n\r\n").unwrap();
        server
    });
    // If curl fails, this ends the benchmark, which would else wait for its connection.
    printed.read_exact(&mut [0]).unwrap();
    let mut server = accepting.join().unwrap();
    let delay = repeated(200, || {
        let mut event = [0; 10];
        server.write_all(b"a\r\ndata: ab\n\n\r\n").unwrap();
        printed.read_exact(&mut event).unwrap();
        assert_eq!(&event, b"data: ab\n\n");
    });
    server.write_all(b"0\r\n\r\n").unwrap();
    assert!(curl.wait().unwrap().success());
    delay
}

enum Route {
    Gateway,
    /// As `eip forward --reverse`.
    Tunnel,
}

fn download(fixture: &Fixture, route: Route) -> f64 {
    let ((listener, port), bytes) = (listen(), fixture.big().1.to_vec());
    let serving = thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        answer(&mut socket, &format!("Content-Length: {BIG_BYTES}"));
        socket.write_all(&bytes).unwrap();
    });
    let rules =
        json!({ "allow_hosts": [format!("a.test:{port}")], "resolve": ["a.test=127.0.0.1"] });
    let (host, key, value) = match route {
        Route::Gateway => ("a.test", "egress", rules),
        Route::Tunnel => ("127.0.0.1", "disable_network", true.into()),
    };
    let configuration = json!({ "image": fixture.image, "pids_limit": 64, key: value });
    let spec = Spec::new("docker", configuration).unwrap();
    let options = Options::new(format!("eip-bench-{}", std::process::id()));
    let environment = || Catalog::builtin().environment(&spec, options.clone()).unwrap();
    let runtime = runtime();
    let entered = runtime.block_on(environment().enter()).unwrap();
    if let Route::Tunnel = route {
        let listener = runtime.block_on(entered.session().listen(port)).unwrap();
        runtime.spawn(async move { listener.lead_to(port).await });
    }
    // It fails if the body is short.
    let (wget, mut fetched) = (
        entered.session().shell(format!("wget -Y off -qO - http://{host}:{port} > /dev/null")),
        None,
    );
    let milliseconds = timed(|| fetched = Some(runtime.block_on(wget.output())));
    runtime.block_on(environment().destroy()).unwrap();
    let fetched = fetched.unwrap().unwrap();
    assert!(fetched.status.success(), "{}", String::from_utf8_lossy(&fetched.stderr));
    serving.join().unwrap();
    BIG_BYTES as f64 / 1e3 / milliseconds
}
