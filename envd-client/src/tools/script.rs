//! Starting a model's script: where it runs, what it inherits, and how it gets to the shell.

use std::path::Path;

use eip_spec::ErrorType;
use eip_spec::types::Overflow;

use super::{Answer, Workbench};
use crate::{Command, Error, Result};

const MAX_SCRIPT_BYTES: usize = 1 << 20;
/// The kernel takes 128 KiB as one variable.
const PIECE_BYTES: usize = 120 << 10;
/// With a number, it names a variable that carries a piece of a script. It is no word to search for.
pub(super) const CARRIER: &str = "_s";

/// Without a terminal, nobody can leave an editor or a pager.
const UNATTENDED: [(&str, &str); 6] = [
    ("EDITOR", "true"),
    ("VISUAL", "true"),
    ("GIT_EDITOR", "true"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("MANPAGER", "cat"),
];

/// Where a script starts.
pub(super) struct Place {
    pub(super) directory: String,
    /// Shell text that must run first.
    pub(super) prelude: &'static str,
}

pub(super) fn check(script: &str) -> Answer<()> {
    if script.trim().is_empty() || script.contains('\0') {
        return Err("command must not be blank, or hold NUL".into());
    }
    if script.len() > MAX_SCRIPT_BYTES {
        return Err("command is longer than 1 MiB; write it to a file, and run that".into());
    }
    Ok(())
}

/// Shell text that gives programs an editor and a pager that return.
pub(super) fn unattended() -> String {
    format!("export {}; ", UNATTENDED.map(|(name, value)| format!("{name}={value}")).join(" "))
}

impl Workbench {
    /// Calls `start` in the working directory. If that is gone, it also gives a note that says so.
    ///
    /// The script then runs in `/proc`, where a relative path can neither make nor remove a file. It
    /// gets there from the nearest folder that is left, because the daemon may allow no other.
    pub(super) async fn in_directory<T, F: Future<Output = Result<T>>>(
        &self,
        start: impl Fn(Place) -> F,
    ) -> Result<(T, Option<String>)> {
        let own = self.directory.as_str();
        let refusal = match start(Place { directory: own.into(), prelude: "" }).await {
            Err(error) if is_about_the_directory(&error) => error,
            started => return Ok((started?, None)),
        };
        for above in Path::new(own).ancestors().skip(1).filter_map(Path::to_str) {
            let prelude = "cd /proc || exit; ";
            match start(Place { directory: above.into(), prelude }).await {
                Err(error) if is_about_the_directory(&error) => {}
                started => {
                    let note = format!(
                        "The working directory `{own}` is gone, so this started in `/proc`. Make it \
                         again, or use absolute paths"
                    );
                    return Ok((started?, Some(note)));
                }
            }
        }
        Err(refusal)
    }

    /// A command with one stream of output, of which no amount ends it.
    pub(super) fn command(&self, script: &str, place: &Place, has_terminal: bool) -> Command {
        let merge = if self.survey.has_extended_start { "" } else { "exec 2>&1; " };
        let prelude = [merge, place.prelude].concat();
        let mut command = match (self.survey.takes_variables, has_terminal) {
            (true, _) => self.carried_in_variables(&prelude, script),
            (false, true) => self.session.shell([&prelude, script].concat()),
            (false, false) => self.session.shell([&prelude, &unattended(), script].concat()),
        };
        if self.survey.takes_variables && !has_terminal {
            for (name, value) in UNATTENDED {
                command.env(name, value);
            }
        }
        if self.survey.has_extended_start {
            command.merge_stderr().overflow(Overflow::KeepNewest);
        }
        command.current_dir(&place.directory);
        command
    }

    /// Anyone can read a process's arguments, and there `pkill -f` would find the script that runs it.
    fn carried_in_variables(&self, prelude: &str, script: &str) -> Command {
        let mut pieces = Vec::new();
        let mut rest = script;
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            pieces.push((format!("{CARRIER}{}", pieces.len()), piece));
        }
        let names: Vec<_> = pieces.iter().map(|(name, _)| name.as_str()).collect();
        let mut command = self.session.shell(format!(
            "{prelude}{CARRIER}=${}; unset {}; eval \"${CARRIER}\"",
            names.join("$"),
            names.join(" ")
        ));
        for (name, piece) in pieces {
            command.env(name, piece);
        }
        command
    }
}

/// Another author's daemon does not say what is missing, but it cannot be the shell.
fn is_about_the_directory(error: &Error) -> bool {
    matches!(error, Error::Remote(refusal) if refusal.kind() == ErrorType::Denied
        && refusal.data.field.as_deref().is_none_or(|field| field == "cwd"))
}
