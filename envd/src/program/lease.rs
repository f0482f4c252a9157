//! A container's first process, which leaves when the container's time is up.
//!
//! A host keeps a program running in the container, whose stdin ends when the host has gone. That
//! program holds a shared lock on a folder. A host that is only asleep keeps its connection, and so
//! its lock.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use super::args::IdleArgs;
use crate::{Error, sys};

/// `envd hold`: holds `folder` until stdin ends.
pub(super) fn hold(folder: &Path) -> Result<(), Error> {
    let hold = || {
        let _held = visit(folder)?;
        io::copy(&mut io::stdin(), &mut io::sink())
    };
    hold().map(drop).map_err(Error::during(format_args!("cannot hold {folder:?}")))
}

/// Holds `folder` for as long as the file is open.
pub(super) fn visit(folder: &Path) -> io::Result<File> {
    let folder = File::open(folder)?;
    // `idle` has the lock for an instant. Whoever keeps it must not keep a host out.
    for _ in 0..100 {
        match folder.try_lock_shared() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
            held => {
                held?;
                break;
            }
        }
    }
    // Without it, only a visit that ends between two looks is missed.
    _ = sys::touch(&folder);
    Ok(folder)
}

/// `envd idle`.
pub(super) async fn until_time_is_up(args: &IdleArgs) -> Result<(), Error> {
    let unused = async {
        match &args.while_held {
            Some(folder) => until_unused(folder, args)
                .await
                .map_err(Error::during(format!("cannot watch {folder:?}"))),
            None => std::future::pending().await,
        }
    };
    let ttl = args.ttl.map_or(Duration::MAX, Duration::from_secs);
    tokio::time::timeout(ttl, unused).await.unwrap_or(Ok(()))
}

async fn until_unused(folder: &Path, args: &IdleArgs) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let folder = File::open(folder)?;
    let mut visited = folder.metadata()?.modified()?;
    // Looks are counted, and not time, so that a pause of the container or the machine costs nothing.
    let mut without_host = 0;
    let mut without_work = 0;
    while args.grace != Some(without_host) && args.idle_limit != Some(without_work) {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let is_held = match folder.try_lock() {
            Ok(()) => folder.unlock().map(|()| false)?,
            Err(TryLockError::WouldBlock) => true,
            Err(TryLockError::Error(cause)) => return Err(cause),
        };
        let before = std::mem::replace(&mut visited, folder.metadata()?.modified()?);
        let has_host = is_held || before != visited;
        let has_work = has_host || args.idle_limit.is_some() && runs_a_command();
        without_host = if has_host { 0 } else { without_host + 1 };
        without_work = if has_work { 0 } else { without_work + 1 };
    }
    Ok(())
}

/// Whether there is any process but the daemon's own.
fn runs_a_command() -> bool {
    sys::programs().any(|program| !is_ours(&program))
}

fn is_ours(program: &Path) -> bool {
    let names = ["envd", "envd-keeper", "envd-worker", "docker-init"];
    names.iter().any(|name| program.ends_with(name)) || super::copies::hash_in(program).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_with_a_like_name_is_a_command() {
        let programs = ["/.eip/envd", "/bin/envd-0123456789abcdef", "envdir", "/bin/envd-build"];
        assert_eq!(programs.map(|it| is_ours(it.as_ref())), [true, true, false, false]);
    }
}
