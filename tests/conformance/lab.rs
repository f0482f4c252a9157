//! One carrier to one daemon, from which each case takes a fresh host.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use eip_spec::Token;
use serde_json::{Value, json};

use crate::args::Args;
use crate::daemon::{Daemon, TOKEN};
use crate::host::{Host, with};
use crate::verdict::{Check, Stop, skip_unless};
use crate::wire::http::{Http, Origin};
use crate::wire::websocket::Door;
use crate::wire::{Carrier, Pipes, Wire};

pub(crate) struct Lab {
    pub(crate) carrier: Carrier,
    pub(crate) patience: Duration,
    runs_slow_cases: bool,
    target: Target,
    /// On a running daemon's machine.
    scratch: String,
    folders: AtomicU32,
}

enum Target {
    Program(PathBuf),
    Listening(Origin),
    Dialling(Arc<Door>),
}

pub(crate) fn random_name() -> String {
    format!("{:016x}", getrandom::u64().expect("the system supplies random bytes"))
}

impl Lab {
    /// Fails unless each reaches a daemon that opens a Session.
    pub(crate) fn all(args: &Args) -> Result<Vec<Self>, String> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|cause| format!("cannot read {path:?}: {cause}"))
        };
        let token = || {
            Token::from_bytes(&read(args.token_file.as_ref().ok_or("a token is needed")?)?)
                .map_err(|cause| cause.to_string())
        };
        let targets = if let Some(url) = &args.url {
            vec![(
                Carrier::Http,
                Target::Listening(Origin::new(
                    url,
                    token()?,
                    args.ca_file.as_ref().map(read).transpose()?,
                )?),
            )]
        } else if let Some(address) = args.listen {
            let door = Door::new(address, token()?)
                .map_err(|cause| format!("cannot listen on {address}: {cause}"))?;
            eprintln!("Waiting for a daemon to dial ws://{}", door.address);
            vec![(Carrier::Websocket, Target::Dialling(door.into()))]
        } else {
            let program = args.daemon.clone().unwrap_or_default();
            let program = if program.components().count() > 1 || program.is_file() {
                std::path::absolute(&program).unwrap_or(program)
            } else {
                program
            };
            let chosen = Carrier::ALL
                .into_iter()
                .filter(|carrier| args.carrier.is_empty() || args.carrier.contains(carrier));
            chosen.map(|carrier| (carrier, Target::Program(program.clone()))).collect()
        };
        let lab = |(carrier, target)| {
            let scratch = format!(
                "{}/eip-conformance-{}",
                args.scratch.as_str().trim_end_matches('/'),
                random_name()
            );
            let patience = Duration::from_secs(args.timeout.into());
            // So that a program which is no daemon is found out quickly.
            let trial = Self {
                carrier,
                patience: patience * 3 / 10,
                runs_slow_cases: args.slow,
                target,
                scratch,
                folders: 0.into(),
            };
            match trial.session().map(drop) {
                Ok(()) => Ok(Self { patience, ..trial }),
                Err(Stop::Skip(why)) => Err(format!("over {}: {why}", carrier.name())),
                Err(Stop::Fail { expected, came, .. }) => Err(format!(
                    "no Session over {}: expected {expected}; came: {came}",
                    carrier.name()
                )),
            }
        };
        targets.into_iter().map(lab).collect()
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
        match self.launch(settings).and_then(|mut host| host.initialize().map(|()| host)) {
            Ok(host) => self.ready(host),
            Err(Stop::Fail { came, .. }) => {
                Err(Stop::Skip(format!("it needs settings that were refused: {came}")))
            }
            Err(skip) => Err(skip),
        }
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
        let Target::Program(program) = &self.target else {
            return Err(Stop::Skip("it needs --daemon".into()));
        };
        Daemon::launch(program, settings, variables)
            .map_err(|cause| Stop::fail("nothing", format_args!("that {program:?} starts"), cause))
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
        host.folder = crate::host::text(&host.descriptor["working_directory"]);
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

fn own_token() -> Token {
    TOKEN.parse().expect("it is a token")
}
