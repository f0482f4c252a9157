//! Printing what an environment sent, which is not to be trusted with a terminal.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufWriter};

/// A standard stream without the line buffer, written from a thread: a reader that stalls must not
/// stop keepalives or signals.
pub(crate) fn raw(stream: impl AsFd) -> io::Result<File> {
    Ok(std::fs::File::from(stream.as_fd().try_clone_to_owned()?).into())
}

pub(crate) fn complain(message: impl Display) {
    _ = writeln!(io::stderr(), "eip: {}", defused(&message.to_string()));
}

fn defused(text: &str) -> Cow<'_, str> {
    let is_unsafe = |next: char| next.is_control() && next != '\t';
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(
            |next| {
                if is_unsafe(next) { next.escape_default().collect() } else { String::from(next) }
            },
        )
        .collect()
}

/// Lines on stdout. On a terminal each shows at once, with control characters spelled out.
pub(crate) struct Printer {
    out: BufWriter<File>,
    is_terminal: bool,
}

impl Printer {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self {
            out: BufWriter::new(raw(io::stdout())?),
            is_terminal: io::stdout().is_terminal(),
        })
    }

    pub(crate) async fn line(&mut self, line: impl Display) -> io::Result<()> {
        let line = line.to_string();
        let shown = if self.is_terminal {
            defused(line.trim_end_matches('\r'))
        } else {
            line.as_str().into()
        };
        self.out.write_all(format!("{shown}\n").as_bytes()).await?;
        if self.is_terminal { self.out.flush().await } else { Ok(()) }
    }

    pub(crate) async fn json(&mut self, value: &impl serde::Serialize) -> io::Result<()> {
        self.line(serde_json::to_string(value)?).await
    }

    pub(crate) async fn finish(mut self) -> io::Result<()> {
        self.out.flush().await
    }
}
