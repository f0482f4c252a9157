//! A guest for a backend that can only start a program. The rest is done by scripts, in its `sh`.

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use eip_spec::shell_quoted;
use envd_client::Device;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::{Guest, Pipes};
use crate::{Error, Result};

/// Machines may share a home folder, and must not share a socket.
pub(crate) const USUAL_HOME: &str =
    r#"${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/eip/$(uname -n | cksum | cut -d" " -f1)"#;
/// In another's container, the home may be absent or read-only.
pub(crate) const BORROWED_HOME: &str = r#"$([ "${HOME:-/}" != / ] && [ -w "$HOME" ] && echo "$HOME/.cache/eip" || echo "${TMPDIR:-/tmp}/.eip-$(id -u)")"#;
/// Puts another folder in `home` if no program can run from it, as on a `noexec` mount. Anyone can
/// write beside those others, so one must be this user's own.
const FIND_HOME: &str = concat!(
    r#"runs() { for p in "$1"/bin/*; do [ -x "$p" ] && return; done; p=$1/probe.$$; "#,
    r#"(umask 077; mkdir -p "$1" && : > "$p" && chmod 700 "$p" && [ -x "$p" ]); r=$?; rm -f "$p"; return $r; }; "#,
    r#"runs "$home" 2>/dev/null || for d in /var/tmp /tmp /dev/shm; do d=$d/.eip-$(id -u); "#,
    r#"{ mkdir -m 700 "$d"; [ -O "$d" ] && [ ! -L "$d" ] && runs "$d"; } 2>/dev/null && home=$d && break; done"#,
);
/// A script's last line. Not every backend tells an exit code.
const DONE: &str = "done";

#[async_trait]
pub(crate) trait Starter: Send + Sync + 'static {
    async fn start(&self, argv: &[String]) -> Result<Pipes>;

    /// For the shell that makes the survey.
    async fn start_for_survey(&self, argv: &[String]) -> Result<Pipes> {
        self.start(argv).await
    }

    /// How long that shell gets to answer, before one is started in the usual way.
    fn survey_patience(&self) -> Option<Duration> {
        None
    }

    /// Whether that shell waits, and becomes the first program. That saves a start.
    fn keeps_surveyor(&self) -> bool {
        false
    }

    /// For a program whose input is large, and no secret.
    async fn start_for_upload(&self, argv: &[String]) -> Result<Pipes> {
        self.start(argv).await
    }

    /// As [`Guest::ends_stdin_with_host`].
    fn ends_stdin_with_host(&self) -> bool {
        true
    }
}

pub(crate) struct Scripted<S> {
    starter: S,
    architecture: String,
    home: String,
    /// What `HOME` holds there.
    pub(crate) users_home: String,
    /// Where its programs start.
    directory: String,
    programs: Vec<String>,
    /// The survey's shell, while it waits for a line to run.
    surveyor: Mutex<Option<Pipes>>,
}

impl<S: Starter> Scripted<S> {
    /// Asks all that there is to know at once, since each question may cost a login. `home` is a
    /// shell's word for the folder that the daemon may use.
    pub(crate) async fn survey(starter: S, home: &str) -> Result<Self> {
        let survey = format!(
            r#"(home={home}; {FIND_HOME}; uname -m && echo "$home" && echo "$HOME" && pwd && for p in "$home"/bin/*; do echo "$p"; done)"#
        );
        let mut argv = script(&survey);
        if starter.keeps_surveyor() {
            argv[2] += r#" && read -r _eip_next && eval "exec $_eip_next""#;
        }
        let mut surveyor = starter.start_for_survey(&argv).await?;
        let patience = starter.survey_patience().unwrap_or(Duration::MAX);
        let said = match tokio::time::timeout(patience, report(&mut surveyor, &[])).await {
            Ok(said) => said?,
            Err(_) => {
                surveyor = starter.start(&argv).await?;
                report(&mut surveyor, &[]).await?
            }
        };
        let surveyor = Mutex::new(starter.keeps_surveyor().then_some(surveyor));
        match said.lines().collect::<Vec<_>>()[..] {
            [architecture, home, users_home, directory, ref programs @ ..]
                if home.starts_with('/') =>
            {
                Ok(Self {
                    starter,
                    architecture: architecture.into(),
                    home: home.into(),
                    users_home: users_home.into(),
                    directory: directory.into(),
                    programs: programs.iter().map(|&program| program.into()).collect(),
                    surveyor,
                })
            }
            _ => Err(Error::failure(format_args!(
                "the shell there must print nothing of its own, and gave {said:.200?}"
            ))),
        }
    }

    /// Reaches the guest's resident daemon.
    pub(crate) async fn resident(self, settings: Value) -> Result<Device> {
        self.resident_in_place_of(settings, None).await
    }

    /// `former` is as for [`resident`](super::resident).
    pub(crate) async fn resident_in_place_of(
        self,
        mut settings: Value,
        former: Option<Value>,
    ) -> Result<Device> {
        // Or Sessions would start wherever the daemon's first user happened to be.
        if settings.get("default_working_directory").is_none() {
            settings["default_working_directory"] = self.directory.clone().into();
        }
        let program = super::install(&self).await?;
        super::resident(self, program, settings, former).await
    }
}

#[async_trait]
impl<S: Starter> Guest for Scripted<S> {
    fn home(&self) -> String {
        self.home.clone()
    }

    async fn has_file(&self, path: &str) -> Result<bool> {
        Ok(self.programs.iter().any(|program| program == path))
    }

    async fn architecture(&self) -> Result<String> {
        Ok(self.architecture.clone())
    }

    async fn put_program(&self, path: &str, content: Bytes) -> Result<()> {
        // It would wait for as long as the upload takes, and a backend may allow one program at a time.
        *self.surveyor.lock() = None;
        // Not every backend can end a program's input, and a lost connection looks like that end.
        let put = format!(
            r#"umask 077; p={0}; d=$p.{1}; mkdir -p "${{p%/*}}" && head -c {2} > "$d" && [ $(wc -c < "$d") = {2} ] && chmod 700 "$d" && mv "$d" "$p" || {{ rm -f "$d"; false; }}"#,
            shell_quoted(path),
            crate::random_name(),
            content.len()
        );
        report(&mut self.starter.start_for_upload(&script(&put)).await?, &content).await.map(drop)
    }

    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        let line = command_line(argv);
        let surveyor = self.surveyor.lock().take().filter(|_| !line.contains('\n'));
        if let Some(mut pipes) = surveyor
            && pipes.stdin.write_all(format!("{line}\n").as_bytes()).await.is_ok()
            && pipes.stdin.flush().await.is_ok()
        {
            return Ok(pipes);
        }
        self.starter.start(argv).await
    }

    fn ends_stdin_with_host(&self) -> bool {
        self.starter.ends_stdin_with_host()
    }
}

fn script(text: &str) -> [String; 3] {
    ["sh".into(), "-c".into(), format!("{text} && echo {DONE}")]
}

pub(crate) fn command_line(argv: &[String]) -> String {
    argv.iter().map(|word| shell_quoted(word)).collect::<Vec<_>>().join(" ")
}

/// What a script prints before its last line.
async fn report(Pipes { stdout, stdin }: &mut Pipes, input: &[u8]) -> Result<String> {
    let (mut said, mut stdout) = (Vec::new(), BufReader::new(stdout.take(1 << 20)));
    let hearing = async {
        let mut line_start = 0;
        while stdout.read_until(b'\n', &mut said).await? > 0
            && said[line_start..].trim_ascii_end() != DONE.as_bytes()
        {
            line_start = said.len();
        }
        std::io::Result::Ok(())
    };
    let feeding = async {
        // A script that stops reading tells why by its output and its exit code.
        _ = stdin.write_all(input).await.and(stdin.flush().await);
        std::future::pending().await
    };
    let ended = tokio::select! {
        ended = hearing => ended,
        never = feeding => never,
    };
    let said = String::from_utf8_lossy(&said);
    said.trim_end().strip_suffix(DONE).map(String::from).ok_or_else(|| {
        match ended.map_err(std::io::Error::downcast) {
            Err(Ok(error)) => error,
            Err(Err(cause)) => Error::unavailable(format_args!(
                "cannot run a script there: {}",
                cause.to_string().replace("\r\n", "; ")
            )),
            Ok(()) => Error::unavailable("a script there ended early, and said nothing"),
        }
    })
}
