//! Mounts that are a developer's checkouts, with the guards that a sandbox has.
//!
//! Each guard is a further mount. The kernel drops one when the host replaces the file under it, and only
//! a restart of the container brings it back.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bollard::query_parameters::RestartContainerOptions;
use eip_envd::MountGuards;
use envd_client::Session;
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;

use super::config::{Config, Mount};
use super::container::Container;
use super::engine::{Attempt, Engine};
use crate::{Error, Result, checkout};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Checkouts {
    /// Those that the spec lacks: repositories that lie elsewhere, and then the guards.
    pub(super) mounts: Vec<Mount>,
    /// The host's user, as the container is to know it.
    pub(super) user: (u32, u32),
    first: PathBuf,
    guards: MountGuards,
}

impl Checkouts {
    pub(super) async fn hold(
        config: &Config,
        engine: &Engine,
        is_lasting: bool,
    ) -> Result<Option<Self>> {
        if !config.checkout {
            return Ok(None);
        }
        let socket = engine.endpoint().socket().ok_or_else(|| {
            Error::unsupported("a folder of this machine cannot be mounted by a remote Docker engine; copy it there with `eip cp -r`")
        })?;
        // A rootless engine maps its root to the user who runs it.
        let user = match socket.starts_with("/run/user") {
            true => (0, 0),
            false => (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
        };
        let config = config.clone();
        crate::blocking(move || Self::find(&config, user, is_lasting)).await.map(Some)
    }

    fn find(config: &Config, user: (u32, u32), is_lasting: bool) -> Result<Self> {
        let text = |path: &Path| {
            path.to_str()
                .map(String::from)
                .ok_or_else(|| Error::spec(format_args!("{path:?} is not UTF-8")))
        };
        let (mut mounts, mut writable) = (Vec::new(), Vec::<(PathBuf, PathBuf)>::new());
        for Mount { source, target, read_only } in &config.mounts {
            let real = Path::new(source).canonicalize();
            let real = real
                .map_err(|cause| Error::lacks(format_args!("cannot mount {source:?}: {cause}")))?;
            if let Some(top) = real.ancestors().find(|it| it.join(".git").exists()).filter(|&top| {
                top != real && mounts.is_empty() && writable.is_empty() && !read_only
            }) {
                tracing::warn!(
                    "Git will not work in {real:?}, which is only a part of a repository; mount {top:?} for that"
                );
            }
            let is_mounted =
                |it: &PathBuf| config.mounts.iter().any(|mount| it.starts_with(&mount.target));
            if let Some(repository) =
                checkout::repository_elsewhere(&real).filter(|it| !is_mounted(it))
            {
                if real != Path::new(target)
                    && repository.join("config").is_file()
                    && !repository.join("worktrees").exists()
                {
                    return Err(Error::spec(format_args!(
                        "{source:?} is a submodule, which finds its repository only at its own path; mount it there"
                    )));
                }
                mounts.push(Mount {
                    source: text(&repository)?,
                    target: text(&repository)?,
                    read_only: *read_only,
                });
                writable.extend((!read_only).then(|| (repository.clone(), repository)));
            }
            writable.extend((!read_only && real.is_dir()).then(|| (real, target.into())));
        }
        let sources: Vec<_> = writable.iter().map(|(source, _)| source.clone()).collect();
        let unguarded: Vec<_> = config.unguarded.iter().map(|path| path.to_path_buf()).collect();
        let mut guards = MountGuards::hold(&sources, &unguarded).map_err(Error::spec)?;
        if is_lasting {
            guards.keep_placeholders();
        }
        for (path, read_only) in guards.mounts() {
            for (source, target) in &writable {
                let Ok(below) = path.strip_prefix(source) else { continue };
                let target = text(&target.join(below))?;
                if !config
                    .mounts
                    .iter()
                    .chain(&mounts)
                    .any(|mount| Path::new(&mount.target) == Path::new(&target))
                {
                    mounts.push(Mount { source: text(path)?, target, read_only });
                }
            }
        }
        let first = config.mounts.first().map_or("/".into(), |mount| mount.source.clone().into());
        Ok(Self { mounts, user, first, guards })
    }

    /// A guard that the container is without.
    pub(super) async fn missing(&self, session: &Session) -> Result<Option<&str>> {
        let mut table = Vec::new();
        let mut file = session.open_to_end("/proc/self/mountinfo").await?;
        file.read_to_end(&mut table).await.map_err(Error::failure)?;
        let table = String::from_utf8_lossy(&table);
        let points: Vec<_> = table.lines().filter_map(|line| line.split(' ').nth(4)).collect();
        let escaped = |path: &str| {
            ['\\', ' ', '\t', '\n']
                .iter()
                .fold(path.to_owned(), |path, &it| path.replace(it, &format!("\\{:03o}", it as u8)))
        };
        Ok(self
            .mounts
            .iter()
            .find(|it| !points.contains(&&*escaped(&it.target)))
            .map(|it| &*it.source))
    }

    pub(super) async fn introduce_user(&self, session: &Session) {
        let files = checkout::home_files(&self.first).await;
        if let Err(error) =
            async { checkout::furnish_home(session, &session.expand_home("~").await?, files).await }
                .await
        {
            tracing::warn!(
                "Git in the container has neither your name nor your own list of what to ignore: {error}"
            );
        }
    }

    /// Keeps the guards in place until what it gives is awaited or dropped, and then releases them.
    pub(super) fn watch(self, container: Container) -> impl Future<Output = Result<()>> + Send {
        let (stop, mut stopped) = oneshot::channel::<()>();
        let mut guards = self.guards;
        let watching = tokio::spawn(async move {
            while tokio::time::timeout(LOOK_INTERVAL, &mut stopped).await.is_err() {
                if guards.have_slipped() {
                    restart(&container).await.unwrap_or_else(|error| tracing::warn!("{error}"));
                }
            }
            crate::blocking(|| Ok(guards.release()))
                .await
                .into_iter()
                .flatten()
                .for_each(|news| tracing::warn!("{news}"));
        });
        async {
            drop(stop);
            watching.await.map_err(Error::failure)
        }
    }
}

pub(super) async fn restart(container: &Container) -> Result<()> {
    tracing::warn!(
        "a guarded file, such as .git/config, was replaced here; the container restarts to guard it again, which ends its commands"
    );
    let options = RestartContainerOptions { t: Some(0), ..Default::default() };
    let restarted = container.engine.restart_container(&container.id, Some(options)).await;
    restarted
        .map_err(|cause| container.engine.failed(Attempt::Change, "restart the container", cause))
}
