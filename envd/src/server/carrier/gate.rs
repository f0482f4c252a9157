//! Which tokens an HTTP listener takes. It keeps only their hashes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, fs};

use eip_serving::Followed;
use eip_spec::{Token, TokenHash};

use super::read_token;
use crate::Error;
use crate::base::Caller;
use crate::config::tokens::{self, Pass};

/// A file that is being written is empty for a moment, and that must shut nobody out.
const REWRITE_TIME: Duration = Duration::from_millis(250);

/// The tokens that a listener takes. A [`Token`] or a [`TokenHash`] converts into one.
///
/// One that is made from a file follows changes to it within a second. If the file has a mistake, that
/// is logged, and the earlier tokens stay.
#[derive(Clone)]
pub struct Gate(Source);

#[derive(Clone)]
enum Source {
    Fixed(Vec<Pass>),
    File(Arc<Followed<Vec<Pass>>>),
}

impl Gate {
    /// Takes the token in this file. One that has been replaced there is still taken for `overlap`.
    pub fn from_token_file(path: impl Into<PathBuf>, overlap: Duration) -> Result<Self, Error> {
        let path = path.into();
        let first = vec![Pass::new("default", (&read_token(&path)?).into())];
        Ok(Self(Source::File(Followed::new::<Error>(first, move |earlier| {
            let current = Pass::new("default", (&read_token(&path)?).into());
            let now = SystemTime::now();
            let retired =
                earlier.iter().filter(|pass| pass.hash != current.hash).map(|pass| Pass {
                    name: "previous".into(),
                    expires_at: pass
                        .expires_at
                        .or_else(|| changed_at(&path).min(now).checked_add(overlap)),
                    ..*pass
                });
            Ok(retired.filter(|pass| !pass.has_expired(now)).chain([current.clone()]).collect())
        }))))
    }

    /// Takes each token whose hash has a line in this file.
    pub fn from_hash_file(path: impl Into<PathBuf>) -> Result<Self, Error> {
        let lack = "holds no hash; add one with `sha256sum TOKEN_FILE`";
        Self::from_listing(path.into(), tokens::read_hashes, ("hash", lack))
    }

    /// Takes the named tokens that this JSON file lists, each on its own terms.
    pub fn from_named_tokens(path: impl Into<PathBuf>) -> Result<Self, Error> {
        let lack = "lists no token that is still valid; add one";
        Self::from_listing(path.into(), tokens::read_named, ("tokens", lack))
    }

    fn from_listing(
        path: PathBuf,
        read: fn(&Path) -> Result<Vec<Pass>, Error>,
        (kind, lack): (&str, &str),
    ) -> Result<Self, Error> {
        let first = read(&path)?;
        if first.iter().all(|pass| pass.has_expired(SystemTime::now())) {
            return Err(Error(format!("{kind} file {path:?} is missing, or {lack}")));
        }
        Ok(Self(Source::File(Followed::new(first, move |earlier| {
            let passes = read(&path)?;
            if passes.is_empty() && !earlier.is_empty() {
                std::thread::sleep(REWRITE_TIME);
                return read(&path);
            }
            Ok(passes)
        }))))
    }

    pub(crate) fn shut() -> Self {
        Self(Source::Fixed(Vec::new()))
    }

    pub(crate) async fn reload(&self) {
        if let Source::File(file) = &self.0 {
            file.reload().await;
        }
    }

    /// Gives who has come, or why they may not.
    pub(super) async fn admit(&self, authorization: &[u8]) -> Result<Caller, String> {
        let judge =
            |passes: &[Pass]| match passes.iter().find(|it| it.hash.authorizes(authorization)) {
                Some(pass) if pass.has_expired(SystemTime::now()) => {
                    Err(format!("the token `{}` has expired", pass.name))
                }
                Some(pass) => Ok(Caller::with_token(pass.name.clone(), pass.is_read_only)),
                None => Err("the token is missing or wrong".into()),
            };
        match &self.0 {
            Source::Fixed(passes) => judge(passes),
            Source::File(file) => match file.recent().map(|passes| judge(&passes)) {
                Some(Ok(caller)) => Ok(caller),
                _ => judge(&file.latest().await),
            },
        }
    }
}

/// A change is seen only at the next request, which may come much later. A link counts too, because a
/// file is often replaced by turning one.
fn changed_at(path: &Path) -> SystemTime {
    let times = [fs::metadata(path), fs::symlink_metadata(path)].into_iter().flatten();
    let since_epoch = |info: fs::Metadata| {
        Some(Duration::new(info.ctime().try_into().ok()?, info.ctime_nsec().try_into().ok()?))
    };
    times.filter_map(since_epoch).max().map_or_else(SystemTime::now, |time| UNIX_EPOCH + time)
}

impl From<TokenHash> for Gate {
    fn from(hash: TokenHash) -> Self {
        Self(Source::Fixed(vec![Pass::new("default", hash)]))
    }
}

impl From<Token> for Gate {
    fn from(token: Token) -> Self {
        TokenHash::from(&token).into()
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Gate")
    }
}
