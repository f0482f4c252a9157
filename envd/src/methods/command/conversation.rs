//! What the daemon and a lasting shell say to each other.
//!
//! The shell's stdin is a socket. Each script goes down it as one quoted word for `eval`, so nothing in
//! it can reach the lines around it. The exit code comes back up the same socket, which the script does
//! not have. So output needs no marker, and cannot forge one.

use std::io;

use eip_spec::shell_quoted;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::sys::keeper::Newcomers;

const MAX_REPORT_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub(super) struct Conversation {
    socket: BufReader<UnixStream>,
    /// Starts the report on the script that is running.
    mark: String,
    received: Vec<u8>,
    /// `set -x` is on only within a script, so that the lines around it are not traced.
    is_tracing: bool,
}

/// What the shell says after a script.
pub(super) struct Report {
    pub(super) exit_code: i32,
    pub(super) directory: String,
}

impl Conversation {
    pub(super) fn new(socket: UnixStream) -> Self {
        let socket = BufReader::new(socket);
        Self { socket, mark: String::new(), received: Vec::new(), is_tracing: false }
    }

    /// Runs a script of which nothing is reported.
    pub(super) async fn set_up(&mut self, script: &str) -> io::Result<()> {
        let line = format!("\\command eval {} </dev/null\n\n", shell_quoted(script));
        self.socket.write_all(line.as_bytes()).await
    }

    pub(super) async fn send(&mut self, script: &str) -> io::Result<()> {
        self.mark = crate::sys::random_name();
        let mark = &self.mark;
        let signal = Newcomers::SIGNAL.as_str().trim_start_matches("SIG");
        let unwind = shell_quoted(&unwind(mark));
        let script =
            shell_quoted(&[if self.is_tracing { "set -x; " } else { "" }, script].concat());
        // `command` keeps a syntax error from ending the shell. A backslash keeps an alias off a word.
        // After an open quote, bash needs the empty line before it knows `{` again.
        let lines = format!(
            "\\command trap {unwind} {signal}; \\command eval {script} </dev/null\n\n\
             {{ \\command printf '\\000{mark} %s -%s %s\\0' \"$?\" \"$-\" \"${{PWD-}}\" >&0; \
             \\command set +euvx; \\command trap - {signal}; }} 2>/dev/null\n"
        );
        self.socket.write_all(lines.as_bytes()).await
    }

    /// Cancel-safe. It fails if the shell closes its socket first.
    pub(super) async fn report(&mut self) -> io::Result<Report> {
        loop {
            let mut limited = (&mut self.socket).take(MAX_REPORT_BYTES);
            if limited.read_until(0, &mut self.received).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let received = std::mem::take(&mut self.received);
            if let Some(report) = self.parse(&String::from_utf8_lossy(&received)) {
                return Ok(report);
            }
        }
    }

    fn parse(&mut self, report: &str) -> Option<Report> {
        let fields = report.strip_prefix(&self.mark)?.strip_prefix(' ')?.strip_suffix('\0')?;
        let (exit_code, fields) = fields.split_once(' ')?;
        let (options, directory) = fields.split_once(' ')?;
        self.is_tracing = options.contains('x');
        Some(Report { exit_code: exit_code.parse().ok()?, directory: directory.into() })
    }
}

/// A trap that makes the shell leave its script, from any depth, and go on to the report.
///
/// In dash and busybox, an error in an expansion unwinds as far as `command`. Bash would only go on
/// to the next line, so there a debugger's hook skips every command before the one that has `mark`.
/// It cannot skip the redirection of a group, but `set -C` keeps that from emptying a file.
fn unwind(mark: &str) -> String {
    let skip = format!(
        "{{ if [[ $BASH_COMMAND == *{mark}* ]]; then trap - DEBUG; shopt -u extdebug; set +C; \
         elif [[ ${{FUNCNAME-}} ]]; then return 2; else break 9999; ! :; fi; }} 2>&-"
    );
    format!(
        "{{ set +eux; if [ \"${{BASH_VERSION-}}\" ]; then set -C; shopt -s extdebug; trap {} DEBUG; \
         else : \"${{_{mark}?}}\"; fi; }} 2>/dev/null",
        shell_quoted(&skip)
    )
}
