//! `~`.

use std::time::Duration;

use crate::{Error, Result, Session};

impl Session {
    /// Replaces the `~` of `~` or `~/…` with the home folder that commands have. Any other path is given
    /// back as it is, at no cost. No other call expands a path.
    pub async fn expand_home(&self, path: impl AsRef<str>) -> Result<String> {
        let path = path.as_ref();
        let rest = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'));
        let Some(rest) = rest else { return Ok(path.into()) };
        let unknown =
            |why| Error::Invalid(format!("cannot expand {path:?}: {why}; spell the folder out"));
        if !self.has_shell() {
            return Err(unknown("the environment runs no commands, so it has no home folder"));
        }
        let mut ask = self.shell(r"printf '\0%s' ~");
        let output = ask.timeout(Duration::from_secs(60)).output().await?;
        // A shell's start-up file may have printed something first.
        match String::from_utf8_lossy(&output.stdout).rsplit_once('\0') {
            Some((_, home)) if home.starts_with('/') => Ok(format!("{home}{rest}")),
            _ => Err(unknown("HOME is not set in the environment")),
        }
    }
}
