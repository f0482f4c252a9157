//! The variables of an image as its author meant them: after its entrypoint and its login profile.
//!
//! Both run once, when the daemon starts, so no command pays for them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::{Keys, invalid};
use crate::base::environment;
use crate::{Error, sys};

/// A host waits 30 seconds for the daemon's first answer.
const PATIENCE: Duration = Duration::from_secs(20);
/// A profile may print anything, so this marks where the variables start.
const MARK: &str = "the variables follow";
/// What a shell sets for itself.
const SHELLS_OWN: [&str; 4] = ["_", "OLDPWD", "PWD", "SHLVL"];
/// A profile that sets `PATH` afresh lists these.
const USUAL_FOLDERS: [&str; 8] = [
    "/bin",
    "/sbin",
    "/usr/bin",
    "/usr/games",
    "/usr/local/bin",
    "/usr/local/games",
    "/usr/local/sbin",
    "/usr/sbin",
];

type Variables = BTreeMap<String, OsString>;

pub(super) fn variables(keys: &Keys) -> Result<Variables, Error> {
    let mut variables = environment::inherited();
    if !keys.entrypoint.is_empty() {
        let words = keys.entrypoint.iter().map(String::as_str).chain(["/bin/sh", "-c"]);
        variables = after(words, &variables, keys).map_err(|cause| invalid("entrypoint", cause))?;
    }
    if keys.login_profile {
        let bash = ["/bin/bash", "/usr/bin/bash"]
            .into_iter()
            .find(|it| sys::is_executable_file(it.as_ref()));
        match after([bash.unwrap_or("/bin/sh"), "-l", "-c"], &variables, keys) {
            Ok(mut login) => {
                let [own, profiles] =
                    [&variables, &login].map(|it| it.get("PATH").cloned().unwrap_or_default());
                login.insert("PATH".into(), merged(&own, &profiles));
                variables = login;
            }
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => {
                return Err(invalid("login_profile", cause));
            }
            // An image may have no shell, or a profile that is only for people.
            Err(cause) => tracing::warn!(%cause, "commands do without the login profile"),
        }
    }
    Ok(variables)
}

/// The variables with which `shell` runs the script that is added to its words.
fn after<'a>(
    shell: impl IntoIterator<Item = &'a str>,
    before: &Variables,
    keys: &Keys,
) -> io::Result<Variables> {
    // A file, because what it leaves running may keep a pipe open.
    let mut printed = sys::memory_file()?;
    let mut words = shell.into_iter();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).arg(format!(r"printf '\0%s\0' '{MARK}'; /bin/cat /proc/self/environ"));
    command.env_clear().envs(before).stdin(Stdio::null());
    keys.default_working_directory
        .iter()
        .filter(|it| it.is_dir())
        .for_each(|it| _ = command.current_dir(it));
    let mut child = command.stdout(printed.try_clone()?).stderr(printed.try_clone()?).spawn()?;
    let began = Instant::now();
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() < PATIENCE => std::thread::sleep(began.elapsed() / 8),
            None => {
                child.kill().and(child.wait())?;
                return Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "it did not finish within 20 s",
                ));
            }
        }
    };
    let mut bytes = Vec::new();
    printed.rewind().and(printed.take(16 << 20).read_to_end(&mut bytes))?;
    let mut entries = bytes.split(|&byte| byte == 0);
    if !status.success() || !entries.any(|entry| entry == MARK.as_bytes()) {
        return Err(io::Error::other(format!(
            "it ended ({status}) without running the command that it was given"
        )));
    }
    let pairs = entries.filter_map(|entry| {
        let at = entry.iter().position(|&byte| byte == b'=')?;
        Some((
            str::from_utf8(&entry[..at]).ok()?.to_owned(),
            OsStr::from_bytes(&entry[at + 1..]).into(),
        ))
    });
    Ok(pairs
        .filter(|(name, _)| {
            !environment::is_reserved(name.as_ref()) && !SHELLS_OWN.contains(&&**name)
        })
        .collect())
}

/// What the profile has added comes first, and then the image's own folders, which a profile may drop.
fn merged(own: &OsStr, profiles: &OsStr) -> OsString {
    let [own, profiles] =
        [own, profiles].map(|path| std::env::split_paths(path).collect::<Vec<_>>());
    let is_usual = |folder: &PathBuf| USUAL_FOLDERS.iter().any(|usual| folder == Path::new(usual));
    let added = profiles.iter().take_while(|folder| !is_usual(folder));
    let mut all = Vec::new();
    for folder in added.chain(&own).chain(&profiles) {
        if folder.is_absolute() && !all.contains(&folder) {
            all.push(folder);
        }
    }
    std::env::join_paths(all).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_has_the_profiles_additions_and_then_the_images_own() {
        let path = merged(
            "/cargo/bin:/usr/bin".as_ref(),
            "/conda/bin:/usr/local/bin:/usr/bin:/late".as_ref(),
        );
        assert_eq!(path, "/conda/bin:/cargo/bin:/usr/bin:/usr/local/bin:/late");
    }
}
