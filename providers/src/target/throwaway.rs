//! `docker:IMAGE`: a container for one use.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;

use super::local::real;
use crate::settings::GIB;
use crate::{Access, Catalog, Egress, Entered, Error, Options, Result, Spec, Status, Store};

/// What a throw-away container is made from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Image {
    /// As `docker run` takes it.
    pub name: String,
    /// Your own folders, each as `PATH[:TARGET][:ro]`. Commands start in the first, and run as you.
    pub mounts: Vec<String>,
    /// Paths in those that are writable although Git would run them, such as `.git/hooks`.
    pub unguarded: Vec<PathBuf>,
    /// Whether commands get the variables that the image's `ENTRYPOINT` prepares.
    pub uses_entrypoint: bool,
    /// With this, its only network is a gateway on this machine.
    pub egress: Option<Egress>,
    /// Whether it gets a screen of its own. The image needs `Xvfb` for that.
    pub has_desktop: bool,
}

impl Image {
    /// With no mount.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Where a folder is mounted unless the user says: at its own path, so that every path means the same
    /// on both sides, unless the container needs that one itself.
    pub fn usual_target(folder: &Path) -> &Path {
        let is_taken = ["/", "/workspace", "/tmp"].iter().any(|taken| folder == Path::new(taken));
        if is_taken { Path::new("/workspace/project") } else { folder }
    }

    /// A container that is set up as `docker:IMAGE` is.
    pub fn spec(&self) -> Result<Spec> {
        let mounts =
            self.mounts.iter().map(|text| mount(text).map_err(|error| error.within("--mount")));
        let mounts = mounts.collect::<Result<Vec<_>>>()?;
        let start = mounts.iter().find(|mount| mount.source.is_dir()).map(|mount| &mount.target);
        let unguarded = self.unguarded.iter().map(|path| real(path)).collect::<Result<Vec<_>>>()?;
        let mut configuration = json!({
            "image": self.name,
            "max_output_bytes_per_stream": GIB,
            "max_spool_bytes": 2 * GIB,
            // A GiB. The engine's 64 MiB is too little for PyTorch and for browsers.
            "shared_memory_gb": 1.073_741_824,
            "working_directory": start.map_or(json!("image"), |folder| json!(folder)),
            "login_profile": true,
            "entrypoint": self.uses_entrypoint,
            "checkout": !mounts.is_empty(),
            "unguarded": unguarded,
            "mounts": mounts,
        });
        if let Some(mut egress) = self.egress.clone() {
            for path in [&mut egress.ca_file, &mut egress.log].into_iter().flatten() {
                *path = std::path::absolute(&*path).map_err(Error::spec)?;
            }
            configuration["egress"] = serde_json::to_value(egress).map_err(Error::spec)?;
        }
        if self.has_desktop {
            configuration["desktop"] = true.into();
        }
        Spec::new("docker", configuration)
    }
}

#[derive(serde::Serialize)]
struct Mount {
    source: PathBuf,
    target: PathBuf,
    read_only: bool,
}

fn mount(text: &str) -> Result<Mount> {
    let (paths, read_only) = match text.rsplit_once(':') {
        Some((paths, mode @ ("ro" | "rw"))) => (paths, mode == "ro"),
        _ => (text, false),
    };
    let (source, target) = paths
        .rsplit_once(":/")
        .map_or((paths, None), |(it, target)| (it, Some(format!("/{target}"))));
    let source = crate::settings::host_path(source)?;
    if !source.exists() {
        return Err(Error::lacks(format_args!(
            "there is no {source:?}; give PATH[:TARGET][:ro], with an absolute TARGET"
        )));
    }
    let (source, store) = (real(&source)?, Store::for_user().ok());
    let mut private = store.iter().flat_map(Store::trusted_folders);
    if let Some(private) = private.find(|it| it.starts_with(&source) || source.starts_with(it)) {
        return Err(Error::spec(format_args!(
            "{source:?} cannot be mounted: {private:?}, which must stay private, would be in reach"
        )));
    }
    Ok(Mount {
        target: target.map_or_else(|| Image::usual_target(&source).into(), Into::into),
        source,
        read_only,
    })
}

/// It outlives an entry, so that the container goes even if that fails or is interrupted.
pub(super) struct Throwaway {
    spec: Spec,
    /// They name the container.
    options: Options,
    container: Arc<Mutex<Container>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    NeverAskedFor,
    /// The entry that asked for it has not returned, so the engine may still be making it.
    AskedFor,
    /// It exists, or never will.
    Settled,
}

impl Throwaway {
    pub(super) fn new(image: &Image) -> Result<Self> {
        let spec = image.spec()?;
        let mut options = Options::new(format!("eip-{}", crate::random_name()));
        // As long as a Session waits for its host.
        options.throw_away_after(Duration::from_secs(30));
        let container = Arc::new(Container::NeverAskedFor.into());
        Ok(Self { spec, options, container })
    }

    /// A later call enters the same container if that is still there, and makes another if not.
    pub(super) async fn enter(&self, access: &Access) -> Result<Entered> {
        let mut options = self.options.clone();
        options.variables = access.overrides.variables.clone();
        options.start_timeout = access.overrides.start_timeout;
        let container = self.container.clone();
        let _watching = access.watch(&mut options, move || *container.lock() = Container::AskedFor);
        let entered = Catalog::builtin().environment(&self.spec, options)?.enter().await;
        let is_in_doubt =
            entered.as_ref().is_err_and(|it| it.certainty() == crate::Certainty::Unknown);
        let mut container = self.container.lock();
        if *container == Container::AskedFor && !is_in_doubt {
            *container = Container::Settled;
        }
        entered
    }

    pub(super) async fn remove(&self) -> Result<()> {
        let container = *self.container.lock();
        if container == Container::NeverAskedFor {
            return Ok(());
        }
        let environment = Catalog::builtin().environment(&self.spec, self.options.clone())?;
        for _ in 0..50 {
            if container == Container::Settled
                || !matches!(environment.reconcile().await, Ok(Status::Absent))
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        environment.destroy().await
    }
}
