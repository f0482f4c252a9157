//! The command line for `ssh://`.

use crate::{Error, Result};

/// The words that run a script there, and the folder that the URL names.
pub(super) fn words(url: &str) -> Result<(Vec<String>, Option<String>)> {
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
    let folder = match folder.trim_matches('/') {
        _ if folder.is_empty() => None,
        in_home if in_home.starts_with('~') => Some(in_home.into()),
        from_root => Some(format!("/{from_root}")),
    };
    Ok((words, folder))
}
