//! Transfers over HTTP and WebSocket, through `envd-client`, which verifies each digest.

use std::path::Path;

use axum::serve::ListenerExt;
use envd_client::{Device, Endpoint, Host, Session, Token};
use futures_util::TryStreamExt;
use tokio::runtime::Runtime;

use crate::fixture::{BIG_BYTES, Fixture};
use crate::subject::{Daemon, TOKEN, listening, prepare};
use crate::{Job, repeated, timed};

pub(crate) const JOBS: &[Job] = &[
    Job::new("read a small file over HTTP", |fixture, daemon| http(daemon).read_small(fixture)),
    Job::new("read a small file over WebSocket", |fixture, daemon| {
        websocket(daemon).read_small(fixture)
    }),
    Job::new("download 96 MiB over HTTP", |fixture, daemon| http(daemon).download(fixture)),
    Job::new("download 96 MiB over WebSocket", |fixture, daemon| {
        websocket(daemon).download(fixture)
    }),
    Job::new("upload 96 MiB over HTTP", |fixture, daemon| http(daemon).upload(fixture)),
    Job::new("upload 96 MiB over WebSocket", |fixture, daemon| websocket(daemon).upload(fixture)),
];

struct Connected {
    session: Session,
    runtime: Runtime,
    _daemon: Daemon,
}

pub(crate) fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn token() -> Token {
    TOKEN.parse().unwrap()
}

fn http(program: &Path) -> Connected {
    let (runtime, (daemon, address)) = (runtime(), listening(program));
    let device = runtime
        .block_on(Device::connect(Endpoint::http(format!("http://{address}"), token())))
        .unwrap();
    Connected {
        session: runtime.block_on(device.open_session()).unwrap(),
        runtime,
        _daemon: daemon,
    }
}

fn websocket(program: &Path) -> Connected {
    let (runtime, host) = (runtime(), Host::new(token()));
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (url, app) = (
        format!("ws://{}", listener.local_addr().unwrap()),
        axum::Router::new().fallback(host.route()),
    );
    runtime.spawn(async {
        axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), app).await
    });
    let daemon = prepare(
        program,
        &[
            ("TRANSPORT", "reverse_websocket"),
            ("REVERSE_WS_URL", &url),
            ("REVERSE_WS_CREDENTIAL_FILE", ""),
        ],
    )();
    Connected {
        session: runtime
            .block_on(async { host.wait_for_any().await.open_session().await })
            .unwrap(),
        runtime,
        _daemon: daemon,
    }
}

pub(crate) async fn download_big(session: &Session, path: &str) {
    let chunks = session.open_file(path).await.unwrap();
    assert_eq!(
        chunks.try_fold(0, async |len, chunk| Ok(len + chunk.len())).await.unwrap(),
        BIG_BYTES
    );
}

impl Connected {
    fn read_small(&self, fixture: &Fixture) -> f64 {
        let path = fixture.join("small");
        std::fs::write(&path, [7; 1000]).unwrap();
        repeated(20, || {
            assert_eq!(
                self.runtime.block_on(self.session.read(path.to_string_lossy())).unwrap(),
                [7; 1000]
            )
        })
    }

    fn download(&self, fixture: &Fixture) -> f64 {
        let path = fixture.big().0;
        repeated(1, || self.runtime.block_on(download_big(&self.session, &path.to_string_lossy())))
    }

    fn upload(&self, fixture: &Fixture) -> f64 {
        let (path, bytes) = (fixture.join("uploaded"), fixture.big().1);
        let took = timed(|| {
            self.runtime.block_on(self.session.write(path.to_string_lossy(), bytes)).unwrap()
        });
        assert!(std::fs::read(&path).unwrap() == bytes);
        std::fs::remove_file(path).unwrap();
        took
    }
}
