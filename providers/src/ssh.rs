//! The command line for `ssh://`.

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::{Error, Result};

/// As `scp` has them. The user's own settings for a login are for a person at a terminal.
const OPTIONS: [&str; 7] = [
    "-T",
    // There is no terminal on which it could ask.
    "-oBatchMode=yes",
    "-oServerAliveInterval=15",
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",
    "-oPermitLocalCommand=no",
    "-oForwardX11=no",
];

/// The words that run a script there, and the URL's path if it has one.
pub(crate) fn words(text: &str) -> Result<(Vec<String>, Option<String>)> {
    let malformed = || Error::spec("must be ssh://[USER@]HOST[:PORT][/PATH]");
    // Not by the URL's rules: `?`, `#` and `..` are a part of the path.
    let rest = text.strip_prefix("ssh://").ok_or_else(malformed)?;
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let url = Url::parse(&format!("ssh://{authority}")).map_err(|_| malformed())?;
    if url.password().is_some() {
        return Err(Error::spec("must hold no password; use a key"));
    }
    let decode = |part: &str| {
        percent_decode_str(part).decode_utf8().map(String::from).map_err(|_| malformed())
    };
    let host = match url.host().ok_or_else(malformed)? {
        Host::Ipv6(address) => address.to_string(),
        host => decode(&host.to_string())?,
    };
    let user = decode(url.username())?;
    // Both may reach a shell, through the user's `ProxyCommand`.
    let is_plain = |word: &str| {
        !word.starts_with('-')
            && word.chars().all(|it| it.is_alphanumeric() || "@:._-".contains(it))
    };
    if !is_plain(&host) || !is_plain(&user) || authority.contains(['?', '#']) {
        return Err(malformed());
    }
    let mut words = program()?;
    words.extend(OPTIONS.map(String::from));
    words.extend((!user.is_empty()).then(|| format!("-l{user}")));
    words.extend(url.port().map(|port| format!("-p{port}")));
    words.extend(["--".into(), host]);
    Ok((words, Some(decode(path)?).filter(|path| !path.is_empty())))
}

fn program() -> Result<Vec<String>> {
    let program = std::env::var("EIP_SSH").unwrap_or_else(|_| "ssh".into());
    shlex::split(&program).filter(|words| !words.is_empty()).ok_or_else(|| {
        Error::spec("EIP_SSH must be a program and its options, with every quote closed")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_becomes_words_that_ssh_takes() {
        for (url, expected, path) in [
            ("ssh://vm", "-- vm", None),
            ("ssh://me@[::1]:2222/a%20b/c d#1", "-lme -p2222 -- ::1", Some("/a b/c d#1")),
            ("ssh://me%40corp@Gate_1/~", "-lme@corp -- Gate_1", Some("/~")),
        ] {
            let (words, found) = words(url).unwrap();
            assert!(words.join(" ").ends_with(&format!("=no {expected}")), "{words:?}");
            assert_eq!(found.as_deref(), path);
        }
        for url in ["ssh://", "ssh://-oA=b", "ssh://%2DoA", "ssh://a%60id%60@vm", "ssh://vm?x"] {
            assert!(words(url).is_err(), "{url}");
        }
    }
}
