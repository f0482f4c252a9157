//! One ssh connection for the entries that follow each other, kept by OpenSSH's own master.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::Path;

use tokio::io::AsyncReadExt;
use tokio::process::Command;

use crate::{piped, settings, sockets};

/// What a socket's address holds everywhere, less the suffix under which ssh makes it.
const MAX_PATH_BYTES: usize = 86;

pub(super) struct Sharing {
    /// The command, with the options that share.
    pub(super) words: Vec<String>,
    /// Whether an earlier entry has left a connection, so that no login is needed.
    pub(super) is_open: bool,
}

/// `plain` ends in `--` and the host. None if a connection cannot or must not be shared.
pub(super) async fn of(plain: &[String]) -> Option<Sharing> {
    let with = |options: &[String]| {
        let (before, destination) = plain.split_at(plain.len() - 2);
        [before, options, destination].concat()
    };
    let in_effect = output(&with(&["-G".into()])).await?;
    let value = |key| in_effect.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    // A master forwards the agent of the call that started it, and for as long as it lasts.
    if value("controlpath").is_some_and(|path| path != "none") || value("forwardagent")? != "no" {
        return None;
    }
    // Whoever would log in another way gets another connection.
    let surroundings = (std::env::var_os("SSH_AUTH_SOCK"), std::env::var_os("KRB5CCNAME"));
    let socket = sockets::path("ssh", &format!("{plain:?} {surroundings:?} {in_effect}"))?;
    let path = socket.to_str().filter(|path| {
        path.len() <= MAX_PATH_BYTES && !path.contains(['"', '%', '$', '\\', '\n'])
    })?;
    let options = [
        "-oControlMaster=auto".into(),
        format!("-oControlPersist={}", sockets::IDLE_TIME.as_secs()),
        format!("-oControlPath=\"{path}\""),
    ];
    let is_open = socket.exists();
    (is_open || can_be_made(&socket)).then(|| Sharing { words: with(&options), is_open })
}

async fn output(argv: &[String]) -> Option<String> {
    let mut command = Command::new(settings::host_path(&argv[0]).ok()?);
    let (process, stdin, mut stdout, _stderr) = piped::spawn(command.args(&argv[1..])).ok()?;
    drop(stdin);
    let mut said = String::new();
    stdout.read_to_string(&mut said).await.ok()?;
    process.let_exit().await?.success().then_some(said)
}

/// In the way that ssh does, which gives up the login on a file system that has no sockets or no links.
fn can_be_made(socket: &Path) -> bool {
    let trials = [(); 2].map(|()| socket.with_file_name(crate::random_name()));
    let made = UnixListener::bind(&trials[0]).and_then(|_| fs::hard_link(&trials[0], &trials[1]));
    // One that was not made is not there.
    trials.iter().for_each(|trial| _ = fs::remove_file(trial));
    made.is_ok()
}
