//! One carrier to one daemon, from which each case takes a fresh host.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::Token;
use serde_json::{Value, json};

use crate::args::Args;
use crate::daemon::{Daemon, TOKEN};
use crate::guest::Guest;
use crate::host::{Host, items, text, with};
use crate::verdict::{Check, Stop, skip_unless};
use crate::wire::http::{Http, Origin};
use crate::wire::websocket::Door;
use crate::wire::{Carrier, Pipes, Wire};

pub(crate) struct Lab {
    pub(crate) carrier: Carrier,
    pub(crate) patience: Duration,
    pub(crate) token: Token,
    /// The methods of EIP 0.3 and the extensions.
    pub(crate) offered: Vec<String>,
    pub(crate) guest: Guest,
    runs_slow_cases: bool,
    target: Target,
    /// On a running daemon's machine.
    scratch: String,
    folders: AtomicU32,
}

enum Target {
    Program(Vec<OsString>),
    Listening(Origin),
    Dialling(Arc<Door>),
}

pub(crate) fn random_name() -> String {
    format!("{:016x}", getrandom::u64().expect("the system supplies random bytes"))
}

impl Lab {
    /// Gives at least one, or fails. Each has reached a daemon that opens a Session.
    pub(crate) fn all(args: &Args, program: Option<&Path>) -> Result<Vec<Self>, String> {
        let token = match &args.token_file {
            Some(path) => {
                let read = eip_settings::read_bytes(path, 1 << 20).map_err(eip_settings::in_words);
                let token =
                    read.and_then(|bytes| Token::from_bytes(&bytes).map_err(|it| it.to_string()));
                token.map_err(|cause| format!("{path:?}: {cause}"))?
            }
            None => own_token(),
        };
        let lab = |carrier, target| Self::new(args, carrier, target, token.clone());
        if let Some(program) = program {
            let launched = |carrier| lab(carrier, Target::Program(args.command_line(program)));
            let hint = |why| args.with_carrier_hint(why);
            return args.carriers().map(launched).collect::<Result<_, _>>().map_err(hint);
        }
        let lab = if let Some(address) = args.listen {
            let door = Door::new(address, token.clone())
                .map_err(|cause| format!("cannot listen on {address}: {cause}"))?;
            eprintln!("Waiting for a daemon to dial ws://{}", door.address);
            lab(Carrier::Websocket, Target::Dialling(door.into()))
        } else {
            let trusted = args.ca_file.as_deref().map(eip_tls::read_certificates).transpose()?;
            let origin =
                Origin::new(args.url.as_deref().unwrap_or_default(), token.clone(), trusted)?;
            lab(Carrier::Http, Target::Listening(origin))
        };
        Ok(vec![lab?])
    }

    fn new(args: &Args, carrier: Carrier, target: Target, token: Token) -> Result<Self, String> {
        let parent = args.scratch.as_str().trim_end_matches('/');
        let mut lab = Self {
            carrier,
            patience: Duration::from_secs(args.timeout.into()),
            token,
            offered: Vec::new(),
            guest: Guest::default(),
            runs_slow_cases: args.slow,
            target,
            scratch: format!("{parent}/eip-conformance-{}", random_name()),
            folders: 0.into(),
        };
        let trial =
            lab.session().and_then(|mut host| Ok((host.offered()?, Guest::survey(&mut host))));
        let why = |stop| format!("no Session over {}: {stop}", carrier.name());
        (lab.offered, lab.guest) =
            trial.map_err(|stop| why(stop).replace(lab.token.expose(), "<token>"))?;
        // It is offered only under a setting.
        if lab.controlled().is_ok() {
            lab.offered.push("egress.update".into());
        }
        Ok(lab)
    }

    pub(crate) fn slow(&self) -> Check {
        skip_unless(self.runs_slow_cases, "it takes half a minute; add --slow")
    }

    pub(crate) fn framed(&self) -> Check {
        skip_unless(self.carrier != Carrier::Http, "HTTP keeps no order and no connection")
    }

    /// A Session that is ready, in an empty folder.
    pub(crate) fn session(&self) -> Check<Host> {
        self.ready(self.connect()?)
    }

    /// Likewise on a daemon with these settings, if it can be launched and takes them.
    pub(crate) fn session_with(&self, settings: Value) -> Check<Host> {
        let launched = self.launch(settings.clone());
        let host =
            launched.and_then(|mut host| host.initialize().map(|()| host)).map_err(|stop| {
                match stop {
                    Stop::Fail { came, .. } => Stop::Unable(format!(
                        "it needs the settings {settings}, which were refused: {came}"
                    )),
                    skip => skip,
                }
            })?;
        match ignored_setting(&settings, &host.device) {
            Some(key) => Err(Stop::Unable(format!(
                "it needs the settings {settings}, and the descriptor shows that `{key}` was not taken"
            ))),
            None => self.ready(host),
        }
    }

    /// A daemon that is launched to control egress, with no Session yet.
    pub(crate) fn controlled(&self) -> Check<Host> {
        let launched = self.launch(json!({ "egress": { "mode": "controlled" } }));
        let mut host = launched.and_then(|mut host| host.initialize().map(|()| host))?;
        host.needs("egress.update").map(|()| host)
    }

    pub(crate) fn limited(&self, limits: Value) -> Check<Host> {
        self.session_with(json!({ "limits": limits }))
    }

    /// A connection on which nothing has been sent.
    pub(crate) fn connect(&self) -> Check<Host> {
        match &self.target {
            Target::Program(_) => self.launch(json!({})),
            Target::Listening(origin) => Ok(Host::new(
                Wire::Http(Http::new(origin.clone(), self.patience)),
                None,
                self.patience,
            )),
            // A daemon may wait this long between attempts.
            Target::Dialling(door) => Ok(Host::new(
                door.admit(None, self.patience + Duration::from_secs(60))?,
                None,
                self.patience,
            )),
        }
    }

    fn launch(&self, settings: Value) -> Check<Host> {
        if settings != json!({}) {
            crate::exchange::needed(&settings);
        }
        let settings = with(json!({ "full_control": true }), settings);
        let (wire, daemon) = match self.carrier {
            Carrier::Stdio => {
                let mut daemon = self.start(&settings, |_| Vec::new())?;
                (Wire::Stdio(Pipes::of(&mut daemon.child)), daemon)
            }
            // Another program can take the port before the daemon does.
            Carrier::Http => self.listening(&settings).or_else(|_| self.listening(&settings))?,
            Carrier::Websocket => {
                let (door, mut daemon) = self.dialling(&settings)?;
                (door.admit(Some(&mut daemon), self.patience)?, daemon)
            }
        };
        Ok(Host::new(wire, Some(daemon), self.patience))
    }

    fn start(
        &self,
        settings: &Value,
        variables: impl FnOnce(&Path) -> Vec<(&'static str, PathBuf)>,
    ) -> Check<Daemon> {
        let Target::Program(command_line) = &self.target else {
            return Err(Stop::Skip("it needs --daemon".into()));
        };
        Daemon::launch(command_line, settings, variables)
            .map_err(|cause| Stop::fail("nothing", "that it starts", eip_settings::in_words(cause)))
    }

    fn listening(&self, settings: &Value) -> Check<(Wire, Daemon)> {
        // Below the range from which the kernel hands out ports.
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let candidates = (0..1000).map(|_| {
            format!(
                "127.0.0.1:{}",
                10_000 + (std::process::id() * 997 + NEXT.fetch_add(1, Relaxed)) % 22_000
            )
        });
        let address = candidates
            .into_iter()
            .find(|address| std::net::TcpStream::connect(address).is_err())
            .unwrap_or_default();
        let mut daemon = self.start(settings, |folder| {
            let scope = ("HTTP_PLAINTEXT_SCOPE", "loopback".into());
            vec![
                ("TRANSPORT", "http".into()),
                ("HTTP_BIND", (&address).into()),
                ("HTTP_CREDENTIAL_FILE", folder.join("token")),
                scope,
            ]
        })?;
        let origin =
            Origin::new(&format!("http://{address}"), own_token(), None).map_err(Stop::Skip)?;
        origin.await_listener(&mut daemon, self.patience)?;
        Ok((Wire::Http(Http::new(origin, self.patience)), daemon))
    }

    /// A daemon whose first attempt to dial has not been answered.
    pub(crate) fn dialling(&self, settings: &Value) -> Check<(Arc<Door>, Daemon)> {
        let door = Arc::new(Door::new(([127, 0, 0, 1], 0).into(), own_token())?);
        let url = ("REVERSE_WS_URL", format!("ws://{}/eip", door.address).into());
        let daemon = self.start(settings, |folder| {
            vec![
                ("TRANSPORT", "reverse_websocket".into()),
                url,
                ("REVERSE_WS_CREDENTIAL_FILE", folder.join("token")),
            ]
        })?;
        Ok((door, daemon))
    }

    fn ready(&self, mut host: Host) -> Check<Host> {
        if host.device.is_null() {
            host.initialize()?;
        }
        if let Some(daemon) = &host.daemon {
            host.folder = daemon.path("work").display().to_string();
        } else {
            host.open_session()?;
            let folder = format!("{}/{}", self.scratch, self.folders.fetch_add(1, Relaxed));
            host.ok("file.mkdir", json!({ "path": { "path": folder }, "parents": true }))?;
            host.ok("session.close", json!({}))?;
            host.folder = folder;
        }
        host.open_session()?;
        // The daemon has resolved it.
        host.folder = text(&host.descriptor["working_directory"]);
        Ok(host)
    }

    pub(crate) fn clear_up(&self) {
        let remove = || {
            let tree = json!({ "path": { "path": self.scratch }, "expected_kind": "directory", "recursive": true, "max_entries": 100_000 });
            let mut host = self.connect()?;
            host.initialize()
                .and_then(|()| host.open_session())
                .and_then(|_| host.ok("file.remove", tree))
        };
        if !matches!(self.target, Target::Program(_)) && remove().is_err() {
            eprintln!(
                "eip-conformance: {} could not be removed from the daemon's machine",
                self.scratch
            );
        }
    }
}

/// A key of `settings` for which the Device's descriptor shows another value.
fn ignored_setting<'a>(settings: &'a Value, device: &Value) -> Option<&'a str> {
    let differs = |asked: &'a Value, shown: &Value| {
        let mut keys = asked.as_object().into_iter().flatten();
        keys.find(|(key, value)| shown.get(key).is_some_and(|it| it != *value))
            .map(|(key, _)| &**key)
    };
    let runs_commands = items(&device["available_methods"]).contains(&json!("shell.exec"));
    differs(&settings["limits"], &device["limits"])
        .or_else(|| differs(settings, &device["lifecycle"]))
        .or((settings["full_control"] == false && runs_commands).then_some("full_control"))
}

fn own_token() -> Token {
    TOKEN.parse().expect("it is a token")
}
