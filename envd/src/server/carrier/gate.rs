//! Which tokens an HTTP listener takes. It keeps only their hashes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use eip_spec::{Token, TokenHash};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::Error;

/// How long a hash that has left the file may still be taken.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// How long a request waits for a file on a slow disk. Then the hashes that are at hand decide.
const READ_PATIENCE: Duration = Duration::from_secs(1);
/// A file that is being written is empty for a moment, and that must shut nobody out.
const REWRITE_TIME: Duration = Duration::from_millis(250);
const MAX_FILE_BYTES: u64 = 64 << 10;

/// The tokens that a listener takes. A [`Token`] or a [`TokenHash`] converts into one.
#[derive(Debug)]
pub struct Gate(Source);

#[derive(Debug)]
enum Source {
    One(TokenHash),
    File(Arc<HashFile>),
}

impl Gate {
    /// Takes each token whose hash has a line in this file, and follows changes to the file.
    pub fn from_hash_file(path: impl Into<PathBuf>) -> Result<Self, Error> {
        let path = path.into();
        let hashes = read_hashes(&path)?;
        if hashes.is_empty() {
            let step = "add one with `sha256sum TOKEN_FILE`";
            return Err(Error(format!("hash file {path:?} is missing, or holds no hash; {step}")));
        }
        let known = Known { hashes, read_at: Instant::now(), has_failed: false };
        let file = HashFile { path, known: known.into(), turn: Arc::default() };
        Ok(Self(Source::File(file.into())))
    }

    pub(super) async fn admits(&self, authorization: &[u8]) -> bool {
        let file = match &self.0 {
            Source::One(hash) => return hash.authorizes(authorization),
            Source::File(file) => file,
        };
        let asked_at = Instant::now();
        let is_listed = || file.known.lock().hashes.iter().any(|it| it.authorizes(authorization));
        let is_fresh = file.known.lock().read_at + FRESH_FOR > asked_at;
        if is_fresh && is_listed() {
            return true;
        }
        // After a timeout the read goes on, and serves later requests.
        _ = timeout(READ_PATIENCE, file.clone().catch_up(asked_at)).await;
        is_listed()
    }
}

impl From<TokenHash> for Gate {
    fn from(hash: TokenHash) -> Self {
        Self(Source::One(hash))
    }
}

impl From<Token> for Gate {
    fn from(token: Token) -> Self {
        TokenHash::from(&token).into()
    }
}

#[derive(Debug)]
struct HashFile {
    path: PathBuf,
    known: Mutex<Known>,
    /// Held by the one thread that reads, so that strangers cannot take more.
    turn: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Debug)]
struct Known {
    hashes: Vec<TokenHash>,
    /// When the latest read began.
    read_at: Instant,
    has_failed: bool,
}

impl HashFile {
    /// Reads the file, unless another request has done so after `since`.
    async fn catch_up(self: Arc<Self>, since: Instant) {
        let turn = self.turn.clone().lock_owned().await;
        if self.known.lock().read_at > since {
            return;
        }
        let read_at = Instant::now();
        let reading = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let mut read = read_hashes(&self.path);
            if read.as_ref().is_ok_and(Vec::is_empty) && !self.known.lock().hashes.is_empty() {
                std::thread::sleep(REWRITE_TIME);
                read = read_hashes(&self.path);
            }
            let mut known = self.known.lock();
            let had_failed = std::mem::replace(&mut known.has_failed, read.is_err());
            known.read_at = read_at;
            match read {
                Ok(hashes) => known.hashes = hashes,
                Err(error) if !had_failed => {
                    tracing::warn!(%error, "the earlier hashes still hold")
                }
                Err(_) => {}
            }
        });
        // It fails only as the runtime shuts down.
        _ = reading.await;
    }
}

fn read_hashes(path: &Path) -> Result<Vec<TokenHash>, Error> {
    let file = format!("hash file {path:?}");
    let text = match eip_settings::read_text(path, MAX_FILE_BYTES) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => String::new(),
        text => text.map_err(Error::during(&file))?,
    };
    (text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..))
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| line.parse().map_err(Error::during(format!("{file}, line {number}"))))
        .collect()
}
