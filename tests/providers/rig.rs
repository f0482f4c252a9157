//! One environment of any provider, and what stands behind it.

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use axum::serve::ListenerExt;
use eip_providers::{
    Catalog, Entered, Environment, Error, Module, Options, Spec, State, StateCell,
};
use envd_client::{Host, Session, Token};
use futures_util::FutureExt;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};

use crate::docker::engine;
use crate::stand_in::e2b::{API_KEY, StandIn};
use crate::stand_in::space;

pub(crate) const TOKEN: &str = "provider-test-token";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Direct,
    Local,
    Http,
    WebSocket,
    Docker,
    /// The stand-in.
    E2b,
    RealE2b,
    Kubernetes,
    /// The stand-in.
    Space,
    Ssh,
    /// The example.
    Module,
}

impl Kind {
    pub(crate) const GUESTS: [Self; 3] = [Self::Docker, Self::E2b, Self::RealE2b];
    pub(crate) const OTHERS: [Self; 4] = [Self::Direct, Self::Local, Self::Http, Self::WebSocket];

    pub(crate) fn is_available(self) -> bool {
        match self {
            Self::Docker => engine::is_available(),
            Self::RealE2b => std::env::var_os("E2B_API_KEY").is_some(),
            Self::Kubernetes => crate::kubernetes::kubeconfig().is_some(),
            Self::Ssh => eip_testing::Sshd::is_available(),
            _ => true,
        }
    }
}

/// A program of this workspace.
pub(crate) fn program(name: &str) -> PathBuf {
    eip_testing::programs().join(name)
}

pub(crate) async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

pub(crate) fn serve(listener: TcpListener, app: axum::Router) {
    tokio::spawn(async {
        axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), app).await
    });
}

pub(crate) struct Rig {
    pub(crate) kind: Kind,
    pub(crate) catalog: Catalog,
    pub(crate) key: &'static str,
    pub(crate) configuration: Value,
    pub(crate) options: Options,
    pub(crate) e2b: Option<StandIn>,
    pub(crate) space: Option<space::StandIn>,
    folder: tempfile::TempDir,
    daemon: Option<Child>,
}

impl Rig {
    /// Clears up after the case, however it ends.
    pub(crate) async fn run(kind: Kind, case: impl AsyncFnOnce(&mut Self)) {
        let mut rig = Self::new(kind).await;
        let ended =
            AssertUnwindSafe(tokio::time::timeout(Duration::from_secs(180), case(&mut rig)))
                .catch_unwind()
                .await;
        match kind {
            Kind::Docker => engine::remove_containers(&rig.options.environment_id),
            Kind::Ssh | Kind::Space => rig.end_daemons(),
            Kind::RealE2b | Kind::Kubernetes => rig.environment().destroy().await.unwrap(),
            _ => rig.e2b.iter().for_each(StandIn::kill_all),
        }
        ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).expect("the case hangs");
    }

    async fn new(kind: Kind) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let options = Options::new(format!(
            "eiptest-{}-{:03}",
            std::process::id(),
            COUNT.fetch_add(1, Relaxed)
        ));
        let folder = tempfile::tempdir().unwrap();
        let mut rig = Self {
            kind,
            catalog: Catalog::builtin(),
            key: "",
            configuration: json!({}),
            options,
            e2b: None,
            space: None,
            folder,
            daemon: None,
        };
        let (work, token) = (rig.path("work"), TOKEN.parse::<Token>().unwrap());
        std::fs::create_dir(&work).unwrap();
        std::fs::write(rig.path("token"), TOKEN).unwrap();
        match kind {
            Kind::Direct => {
                rig.key = "direct-local";
                rig.configuration = json!({
                    "root": { "path": work },
                    "shell_profiles": [{ "profile_id": "sh", "executable": "/bin/sh" }],
                    "allowed_executables": ["/bin/cat"],
                    "allowed_environment_keys": ["GIVEN"],
                });
            }
            Kind::Local => {
                (rig.key, rig.configuration) =
                    ("a13n.local-envd", json!({ "working_directory": work }));
                rig.options.backend =
                    json!({ "executable": program("envd"), "full_control": true });
            }
            Kind::Http => {
                let stdout =
                    rig.start_daemon(&["serve", "--listen", "127.0.0.1:0"]).stdout.take().unwrap();
                let line = BufReader::new(stdout).lines().next_line().await.unwrap().unwrap();
                let address = line.split(' ').nth(2).unwrap().trim_end_matches('.');
                (rig.key, rig.options.backend) =
                    ("a13n.http-envd", json!({ "endpoint": format!("http://{address}") }));
                rig.options.credential = Some(token.into());
            }
            Kind::WebSocket => {
                let (host, (listener, address)) = (Host::new(token), listen().await);
                serve(listener, axum::Router::new().fallback(host.route()));
                rig.start_daemon(&["dial", &format!("ws://{address}")]);
                (rig.key, rig.options.host) = ("websocket_envd", Some(host));
            }
            Kind::Docker => {
                (rig.key, rig.configuration) = ("docker", json!({ "image": engine::image() }))
            }
            Kind::E2b => {
                let stand_in = StandIn::start().await;
                (rig.key, rig.configuration) = ("e2b", json!({ "root": work.join("home") }));
                rig.options.backend =
                    json!({ "api_url": stand_in.url, "sandbox_url": stand_in.url });
                rig.options.credential = Some(API_KEY.parse::<Token>().unwrap().into());
                rig.e2b = Some(stand_in);
            }
            Kind::Ssh => {
                let (client, url) = crate::ssh::serve(&rig.path("ssh")).await;
                rig.key = "command";
                rig.configuration =
                    json!({ "shell": [client, "--", url], "working_directory": work });
            }
            Kind::Kubernetes => {
                (rig.key, rig.configuration) = ("kubernetes", crate::kubernetes::configuration());
                rig.options.backend = json!({ "kubeconfig": crate::kubernetes::kubeconfig() });
            }
            Kind::Space => {
                let stand_in = space::StandIn::start(rig.path("cache")).await;
                (rig.key, rig.configuration) =
                    ("space", json!({ "sandbox_id": space::SANDBOX, "working_directory": work }));
                rig.options.backend =
                    json!({ "api_url": stand_in.url, "data_plane_url": stand_in.url });
                rig.options.credential = Some(space::TOKEN.parse::<Token>().unwrap().into());
                rig.space = Some(stand_in);
            }
            Kind::Module => {
                rig.catalog =
                    rig.catalog.with(Module::load(crate::modules::example()).unwrap()).unwrap();
                (rig.key, rig.configuration) =
                    ("example.scratch", json!({ "parent": work, "daemon": program("envd") }));
            }
            Kind::RealE2b => {
                (rig.key, rig.configuration) = ("e2b", json!({ "timeout_seconds": 300 }));
                rig.options.credential =
                    Some(std::env::var("E2B_API_KEY").unwrap().parse::<Token>().unwrap().into());
            }
        }
        if rig.daemon.is_some() {
            rig.options.state =
                StateCell::new(Some(State::for_device(&rig.spec(), "rig").unwrap()));
        }
        rig
    }

    /// The resident daemons whose folders are in this rig's.
    fn end_daemons(&self) {
        let own = format!("\0resident\0{}", self.path("").display());
        for entry in std::fs::read_dir("/proc").unwrap().flatten() {
            if std::fs::read_to_string(entry.path().join("cmdline"))
                .is_ok_and(|line| line.contains(&own))
                && let Ok(id) = entry.file_name().to_string_lossy().parse()
            {
                _ = nix::sys::signal::kill(
                    nix::unistd::Pid::from_raw(id),
                    nix::sys::signal::SIGKILL,
                );
            }
        }
    }

    fn start_daemon(&mut self, arguments: &[&str]) -> &mut Child {
        let mut daemon = Command::new(program("envd"));
        daemon.args(arguments).args(["--device-id", "rig", "--token-file"]).arg(self.path("token"));
        daemon.current_dir(self.path("work")).env("TMPDIR", self.folder.path());
        self.daemon.insert(
            daemon.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap(),
        )
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(name)
    }

    pub(crate) fn spec(&self) -> Spec {
        Spec::new(self.key, self.configuration.clone()).unwrap()
    }

    pub(crate) fn environment(&self) -> Environment {
        self.catalog.environment(&self.spec(), self.options.clone()).unwrap()
    }

    pub(crate) async fn enter(&self) -> Entered {
        self.environment().enter().await.unwrap()
    }

    /// Why the environment cannot be made or entered.
    pub(crate) async fn refusal(&self) -> Error {
        match self.catalog.environment(&self.spec(), self.options.clone()) {
            Ok(environment) => environment.enter().await.unwrap_err(),
            Err(error) => error,
        }
    }

    pub(crate) fn lose_state(&mut self) {
        self.options.state = StateCell::default();
    }
}

/// Runs a script that must succeed, and gives its stdout.
pub(crate) async fn sh(session: &Session, script: &str) -> String {
    let output = session.shell(script).output().await.unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) async fn first_line(child: &envd_client::Child) -> String {
    BufReader::new(child.stdout()).lines().next_line().await.unwrap().unwrap()
}

/// The case's own limit ends a wait that is in vain.
pub(crate) async fn until(mut has_happened: impl FnMut() -> bool) {
    while !has_happened() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
