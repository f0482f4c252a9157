//! Printing what an environment sent, which is not to be trusted with a terminal.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Write};
use std::os::fd::AsFd;

use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufWriter};

/// A standard stream without the line buffer, written from a thread: a reader that stalls must not
/// stop keepalives or signals.
pub(crate) fn raw(stream: impl AsFd) -> io::Result<File> {
    Ok(std::fs::File::from(stream.as_fd().try_clone_to_owned()?).into())
}

pub(crate) fn complain(message: impl Display) {
    show(&format!("eip: {}", eip_settings::in_words(message)));
}

/// The message of an error that ends in lines of a log.
#[derive(Debug)]
struct Lines(String);

impl Display for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Has [`report`] keep an error's lines apart.
pub(crate) fn in_lines(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    let text = format!("{error:#}");
    if text.contains('\n') { anyhow::Error::msg(Lines(text)) } else { error }
}

pub(crate) fn report(error: &anyhow::Error) {
    let Some(Lines(text)) = error.downcast_ref() else {
        return complain(format_args!("{error:#}"));
    };
    let mut lines = text.lines();
    complain(lines.next().unwrap_or_default());
    lines.for_each(show);
}

/// One line on stderr.
pub(crate) fn show(line: &str) {
    // With stderr gone, there is nowhere to say so.
    _ = writeln!(io::stderr(), "{}", defused(line));
}

/// Asks on the terminal. Without one it fails, and names the `flag` that says yes.
pub(crate) async fn confirm(question: String, flag: &str) -> anyhow::Result<bool> {
    // Stdin may be meant for a command. An MCP client's own terminal is not ours to ask on.
    let is_watched =
        io::stdin().is_terminal() || io::stderr().is_terminal() && io::stdout().is_terminal();
    let Some(mut terminal) = std::fs::File::options()
        .read(true)
        .write(true)
        .open("/dev/tty")
        .ok()
        .filter(|_| is_watched)
    else {
        anyhow::bail!("there is no terminal to ask on; give {flag}");
    };
    write!(terminal, "{} [y/N] ", defused(&question))?;
    let answer = tokio::task::spawn_blocking(|| io::BufReader::new(terminal).lines().next())
        .await?
        .transpose()?;
    Ok(answer.is_some_and(|answer| matches!(&*answer.trim().to_lowercase(), "y" | "yes")))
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

    /// One line for each row, whatever its cells hold.
    pub(crate) async fn table<const N: usize>(
        &mut self,
        heads: [&str; N],
        rows: &[[String; N]],
    ) -> io::Result<()> {
        let rows = rows.iter().map(|row| row.each_ref().map(|cell| defused(cell)));
        let rows: Vec<_> = [heads.map(Cow::from)].into_iter().chain(rows).collect();
        let widths: [_; N] = std::array::from_fn(|at| {
            rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0).min(60)
        });
        for row in rows {
            let cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            self.line(cells.join("  ").trim_end()).await?;
        }
        Ok(())
    }

    pub(crate) async fn json(&mut self, value: &impl serde::Serialize) -> io::Result<()> {
        self.line(serde_json::to_string(value)?).await
    }

    pub(crate) async fn finish(mut self) -> io::Result<()> {
        self.out.flush().await
    }
}
