//! What we have created on a backend, found there by its stamp and with no state.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Options, Result, Status};

/// The label, annotation or metadata key that holds a [`Stamp`].
pub(crate) const STAMP: &str = "eip.stamp";
/// The label that repeats the stamp's owner, for the backend's own filters.
pub(crate) const OWNER: &str = "eip.owner";

/// One backend: a Docker engine, a namespace of a cluster, or a cloud account.
#[async_trait]
pub trait Site: Send + Sync {
    /// For people. It tells one site from another.
    fn name(&self) -> String;

    /// Every target here that we created, whoever owns it.
    async fn list(self: Arc<Self>) -> Result<Vec<Found>>;

    /// Removes one of those, with all that is in it. One that has gone is success.
    async fn remove(&self, found: &Found) -> Result<()>;
}

/// What is written on a target as it is created. It is one value, because a container inherits the
/// labels of its image, and those may be another container's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stamp {
    stamp_version: u32,
    pub(crate) environment_id: String,
    owner: String,
    labels: BTreeMap<String, String>,
}

/// A target that we created.
#[derive(Clone)]
#[non_exhaustive]
pub struct Found {
    /// Where it is.
    pub site: Arc<dyn Site>,
    /// As its state has it.
    pub id: String,
    /// A named environment's starts with that name.
    pub environment_id: String,
    /// It is running or stopped.
    pub status: Status,
    /// By the backend's clock.
    pub created: SystemTime,
    /// A hash of the user and the machine that created it.
    pub owner: String,
    /// The user's.
    pub labels: BTreeMap<String, String>,
}

/// Which of them are meant. The default is all of this user's, from this machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// It must have every one. `None` stands for any value.
    pub labels: Vec<(String, Option<String>)>,
    /// Counted from its creation.
    pub older_than: Duration,
    /// Whether those of other users and machines count too.
    pub any_owner: bool,
}

/// It is worked out, so it outlasts the loss of every file of ours.
pub(crate) fn owner() -> &'static str {
    static OWNER: LazyLock<String> = LazyLock::new(|| {
        let user = rustix::process::geteuid().as_raw().to_string();
        format!("{:.16}", crate::sha256_hex([machine(), user.into()].concat()))
    });
    &OWNER
}

/// What tells this machine from others.
pub(crate) fn machine() -> Vec<u8> {
    let parts = ["/etc/machine-id", "/proc/sys/kernel/hostname"];
    parts.map(|path| std::fs::read(path).unwrap_or_default()).concat()
}

impl Stamp {
    /// The user's labels, the owner and the stamp.
    pub(crate) fn labels_for(options: &Options) -> BTreeMap<String, String> {
        let stamp = Self {
            stamp_version: 1,
            environment_id: options.environment_id.clone(),
            owner: owner().into(),
            labels: options.labels.clone(),
        };
        let mut labels = options.labels.clone();
        labels.insert(OWNER.into(), owner().into());
        labels.insert(STAMP.into(), serde_json::json!(stamp).to_string());
        labels
    }

    pub(crate) fn read(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|stamp: &Self| stamp.stamp_version == 1)
    }

    pub(crate) fn found(
        self,
        site: Arc<dyn Site>,
        id: String,
        is_running: bool,
        created: SystemTime,
    ) -> Found {
        let Self { environment_id, owner, labels, .. } = self;
        let status = if is_running { Status::Running } else { Status::Stopped };
        Found { site, id, environment_id, status, created, owner, labels }
    }
}

impl Found {
    /// Whether this user created it, from this machine.
    pub fn is_own(&self) -> bool {
        self.owner == owner()
    }

    /// How long ago it was created.
    pub fn age(&self) -> Duration {
        self.created.elapsed().unwrap_or_default()
    }
}

impl Selection {
    /// Whether it takes this one.
    pub fn matches(&self, found: &Found) -> bool {
        (self.any_owner || found.is_own()) && self.takes(&found.labels, found.age())
    }

    pub(crate) fn takes(&self, labels: &BTreeMap<String, String>, age: Duration) -> bool {
        let has = |(key, wanted): &(String, Option<String>)| {
            labels.get(key).is_some_and(|value| wanted.as_ref().is_none_or(|it| it == value))
        };
        age >= self.older_than && self.labels.iter().all(has)
    }
}

impl fmt::Debug for Found {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} in {}", self.environment_id, self.site.name())
    }
}
