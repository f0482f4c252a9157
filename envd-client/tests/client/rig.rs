//! An engine in a scratch folder, and a Session on it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use eip_envd::{Config, Dial, Engine};
use envd_client::{Device, Endpoint, Host, Session, Token};
use tokio::net::{TcpListener, TcpStream};

use crate::relay::Relay;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Carrier {
    Pipe,
    Http,
    WebSocket,
}

pub(crate) const CARRIERS: [Carrier; 3] = [Carrier::Pipe, Carrier::Http, Carrier::WebSocket];

pub(crate) fn token() -> Token {
    "client-test-token".parse().unwrap()
}

pub(crate) struct Rig {
    pub(crate) session: Session,
    pub(crate) relay: Relay,
    carrier: Carrier,
    engine: Arc<Engine>,
    folder: tempfile::TempDir,
}

impl Rig {
    pub(crate) async fn new(carrier: Carrier) -> Self {
        Self::with(carrier, Config::full_control(), Duration::from_secs(60)).await
    }

    /// Also gives the folder that has them.
    pub(crate) async fn with_checkpoints(carrier: Carrier) -> (Self, tempfile::TempDir) {
        let stores = tempfile::tempdir().unwrap();
        let keys =
            serde_json::json!({ "full_control": true, "checkpoint_directory": stores.path() });
        (
            Self::with(carrier, Config::from_json(keys).unwrap(), Duration::from_secs(60)).await,
            stores,
        )
    }

    pub(crate) async fn with(
        carrier: Carrier,
        config: Config,
        reconnect_timeout: Duration,
    ) -> Self {
        Self::start(carrier, config, reconnect_timeout, None).await
    }

    /// Its daemon seems to have no extensions.
    pub(crate) async fn standard(carrier: Carrier) -> Self {
        Self::standard_with(carrier, Config::full_control(), Duration::from_secs(60)).await
    }

    pub(crate) async fn standard_with(
        carrier: Carrier,
        config: Config,
        reconnect_timeout: Duration,
    ) -> Self {
        let rig =
            Self::start(carrier, config, reconnect_timeout, Some(["x.describe", "x.absent.."]))
                .await;
        assert!(rig.session.device().extensions().await.unwrap().is_none());
        rig
    }

    /// Its daemon seems to lack one extension, whose name is replaced with the other text.
    pub(crate) async fn lacking(hidden: [&'static str; 2]) -> Self {
        let reconnect_timeout = Duration::from_secs(60);
        Self::start(Carrier::Pipe, Config::full_control(), reconnect_timeout, Some(hidden)).await
    }

    async fn start(
        carrier: Carrier,
        config: Config,
        reconnect_timeout: Duration,
        hidden: Option<[&'static str; 2]>,
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let engine = Arc::new(Engine::start(config.working_directory(folder.path())).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Relay::to(listener.local_addr().unwrap()).await;
        let address = relay.address;
        hidden.inspect(|[name, other]| relay.rewrite(name, other));
        let connect = async || {
            let endpoint = endpoint(carrier, address).reconnect_timeout(reconnect_timeout);
            Device::connect(endpoint).await.unwrap()
        };
        let device = match carrier {
            Carrier::Pipe => {
                serve_pipes(engine.clone(), listener);
                connect().await
            }
            Carrier::Http => {
                tokio::spawn(engine.serve_http(listener, token(), None));
                connect().await
            }
            Carrier::WebSocket => {
                let host = Host::new(token());
                mount(&host, listener);
                dial(&engine, address);
                host.wait_for(engine.device_id()).await
            }
        };
        Self { session: device.open_session().await.unwrap(), relay, carrier, engine, folder }
    }

    /// Puts another start of the same Device behind the relay.
    pub(crate) async fn restart(&mut self) {
        self.engine.shutdown().await.unwrap();
        let config = Config::full_control().device_id(self.engine.device_id());
        self.engine = Engine::start(config.working_directory(self.folder.path())).unwrap().into();
        self.relay.cut();
        if self.carrier == Carrier::WebSocket {
            return dial(&self.engine, self.relay.address);
        }
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        self.relay.lead_to(listener.local_addr().unwrap());
        match self.carrier {
            Carrier::Http => drop(tokio::spawn(self.engine.serve_http(listener, token(), None))),
            _ => serve_pipes(self.engine.clone(), listener),
        }
    }

    pub(crate) fn local(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn get(&self, name: &str) -> String {
        std::fs::read_to_string(self.local(name)).unwrap_or_default()
    }
}

/// For a carrier on which the host connects.
pub(crate) fn endpoint(carrier: Carrier, address: SocketAddr) -> Endpoint {
    match carrier {
        Carrier::Http => Endpoint::http(format!("http://{address}"), token()),
        _ => Endpoint::reconnecting(move || async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true).map(|()| socket)
        }),
    }
}

fn serve_pipes(engine: Arc<Engine>, listener: TcpListener) {
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let (input, output) = socket.into_split();
            tokio::spawn(engine.serve_pipe(input, output));
        }
    });
}

fn dial(engine: &Engine, host: SocketAddr) {
    tokio::spawn(engine.dial(Dial::new(&format!("ws://{host}/eip"), token()).unwrap()));
}

pub(crate) fn mount(host: &Host, listener: TcpListener) {
    let app = axum::Router::new().route("/eip", host.route());
    tokio::spawn(async {
        axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), app).await
    });
}

/// Bytes with no short period, so that a lost or repeated chunk shows.
pub(crate) fn noise(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at ^ at >> 8 ^ at >> 16).to_le_bytes()[0]).collect()
}

/// A socket that a script holds open for as long as it lives.
pub(crate) struct Tether(TcpListener);

impl Tether {
    pub(crate) async fn new() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub(crate) fn script(&self) -> String {
        format!("exec 3<>/dev/tcp/127.0.0.1/{}; sleep 600", self.0.local_addr().unwrap().port())
    }

    /// Waits for the script to start, and gives a future that waits for it to die.
    pub(crate) async fn started(&self) -> impl Future<Output = ()> + use<> {
        let (mut socket, _) = self.0.accept().await.unwrap();
        async move {
            let mut byte = [0];
            let closed = tokio::io::AsyncReadExt::read(&mut socket, &mut byte);
            assert_eq!(
                tokio::time::timeout(Duration::from_secs(60), closed).await.unwrap().unwrap(),
                0
            );
        }
    }
}
