//! A machine on which a program of the host's runs scripts.

use async_trait::async_trait;
use bytes::Bytes;
use eip_spec::{DevicePath, shell_quoted};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::guest::{Guest, Pipes};
use crate::{Error, Result, piped};

/// Machines may share a home folder, and must not share a socket.
const SURVEY: &str = r#"home=${XDG_CACHE_HOME:-${HOME:-/tmp}/.cache}/eip/$(uname -n | cksum | cut -d" " -f1); uname -m; echo "$home"; ls "$home/bin" 2>/dev/null; true"#;

pub(super) struct Machine {
    prefix: Vec<String>,
    architecture: String,
    home: String,
    programs: Vec<String>,
}

/// The words that run a script there, and the folder that the URL names.
pub(super) fn ssh(url: &str) -> Result<(Vec<String>, Option<DevicePath>)> {
    let refuse = |why| Error::spec(format_args!("`configuration.ssh`: {why}"));
    let form = "must be ssh://[USER@]HOST[:PORT][/FOLDER]";
    let rest = url.strip_prefix("ssh://").ok_or_else(|| refuse(form))?;
    let (authority, folder) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    if authority.rsplit_once('@').is_some_and(|(user, _)| user.contains(':')) {
        return Err(refuse("must hold no password; use a key"));
    }
    let is_plain = |next: char| next.is_alphanumeric() || "@:[]._-".contains(next);
    if authority.is_empty() || !authority.chars().all(is_plain) || url::Url::parse(url).is_err() {
        return Err(refuse(form));
    }
    let program = std::env::var("EIP_SSH").unwrap_or_else(|_| "ssh".into());
    let mut words =
        (shlex::split(&program).filter(|words| !words.is_empty())).ok_or_else(|| {
            Error::spec("EIP_SSH must be a program and its options, with every quote closed")
        })?;
    // There is no terminal on which it could ask.
    words.extend(["-T", "-oBatchMode=yes", "-oServerAliveInterval=15", "--"].map(String::from));
    words.push(format!("ssh://{authority}"));
    let folder = (!folder.is_empty()).then(|| format!("/{}", folder.trim_matches('/')));
    Ok((words, folder.map(DevicePath::try_from).transpose().map_err(|_| refuse(form))?))
}

impl Machine {
    /// Asks all at once, since each question costs a login.
    pub(super) async fn survey(prefix: Vec<String>) -> Result<Self> {
        let said = run(&with_script(&prefix, SURVEY), &[]).await?;
        let mut lines = said.lines().map(String::from);
        match (lines.next(), lines.next()) {
            (Some(architecture), Some(home)) if home.starts_with('/') => {
                Ok(Self { prefix, architecture, home, programs: lines.collect() })
            }
            _ => Err(Error::failure(format_args!(
                "the shell there must print nothing of its own, and gave {said:.200?}"
            ))),
        }
    }
}

#[async_trait]
impl Guest for Machine {
    fn home(&self) -> String {
        self.home.clone()
    }

    async fn has_file(&self, path: &str) -> Result<bool> {
        Ok(self.programs.iter().any(|name| format!("{}/bin/{name}", self.home) == path))
    }

    async fn architecture(&self) -> Result<String> {
        Ok(self.architecture.clone())
    }

    async fn put_program(&self, path: &str, content: Bytes) -> Result<()> {
        // A lost connection looks to `cat` like the end of the file.
        let script = format!(
            r#"umask 077; p={}; mkdir -p "${{p%/*}}" && cat > "$p.$$" && [ $(wc -c < "$p.$$") = {} ] && chmod 700 "$p.$$" && mv "$p.$$" "$p" || {{ rm -f "$p.$$"; exit 1; }}"#,
            shell_quoted(path),
            content.len()
        );
        run(&with_script(&self.prefix, &script), &content).await.map(drop)
    }

    async fn start(&self, argv: &[String]) -> Result<Pipes> {
        let words: Vec<_> = argv.iter().map(|word| shell_quoted(word)).collect();
        super::start(&with_script(&self.prefix, &format!("exec {}", words.join(" "))))
    }
}

/// The user's own shell there may not be a POSIX one.
fn with_script(prefix: &[String], script: &str) -> Vec<String> {
    [prefix, &[format!("exec sh -c {}", shell_quoted(script))]].concat()
}

async fn run(argv: &[String], input: &[u8]) -> Result<String> {
    async fn text(pipe: impl AsyncRead + Unpin) -> String {
        let mut bytes = Vec::new();
        _ = pipe.take(1 << 20).read_to_end(&mut bytes).await;
        String::from_utf8_lossy(&bytes).into()
    }
    let (mut process, mut stdin, stdout, stderr) = piped::spawn(&mut super::command(argv))?;
    let feeding = async move { _ = stdin.write_all(input).await };
    let ((), said, complaint) = tokio::join!(feeding, text(stdout), text(stderr));
    match process.wait().await? {
        status if status.success() => Ok(said),
        status => Err(Error::unavailable(format_args!(
            "{} failed ({status}): {:.1000}",
            argv[0],
            complaint.trim().replace("\r\n", "; ")
        ))),
    }
}
