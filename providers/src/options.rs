//! What a provider is given beside the spec.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use envd_client::{Credential, Host};
use parking_lot::Mutex;
use secrecy::SecretString;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use crate::{Category, Error, Result, State};

/// What a provider is given beside the spec.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// Names the environment among all that share a backend: 1 to 128 of `A-Za-z0-9._-`.
    pub environment_id: String,
    /// The state to start from. Keep a clone, to read it whatever becomes of the environment.
    pub state: StateCell,
    /// Where the backend is. An object, whose keys depend on the provider.
    pub backend: Value,
    /// The backend's token or API key.
    pub credential: Option<Credential>,
    /// Whether the target is someone else's to manage. It is then never created, replaced or started.
    pub is_external: bool,
    /// Where daemons dial in, for `a13n.websocket-envd`.
    pub host: Option<Host>,
    /// Set for every command that the Session is asked to run.
    pub variables: BTreeMap<String, String>,
    /// How long entering may take, in place of the provider's own limit for reaching its daemon.
    pub start_timeout: Option<Duration>,
    /// Written on a target as it is created, to find it by.
    pub labels: BTreeMap<String, String>,
    /// A target that is created with this stops by itself, this long after each start.
    pub ttl: Option<Duration>,
    /// A container that is created with this stops when it has had no host and no command for this long.
    pub idle_limit: Option<Duration>,
    /// Entering then fails, with `provider_target_not_running`, where it would create or start the target.
    pub starts_nothing: bool,
    /// Entering then fails, with the category `Missing`, where it would create the target.
    pub creates_nothing: bool,
    pub(crate) secrets: BTreeMap<String, SecretString>,
    /// A connect-only provider then needs no state.
    pub(crate) takes_any_device: bool,
    /// As [`Access::standby`](crate::Access::standby).
    pub(crate) standby: Option<std::path::PathBuf>,
    /// Present for a throw-away.
    pub(crate) lease: Option<Arc<Lease>>,
    /// Present for a named environment.
    pub(crate) memory: Option<Arc<dyn Memory>>,
    /// What serves `host`, if we started that.
    pub(crate) listener: Option<Arc<dyn Send + Sync>>,
    pub(crate) log: Arc<dyn Fn(&Value) + Send + Sync>,
    progress: Arc<dyn Fn(Progress) + Send + Sync>,
}

/// What keeps a throw-away's target, for as long as any clone of its options exists.
pub(crate) struct Lease {
    pub(crate) grace: Duration,
    /// The task that shows the target that its host is there.
    pub(crate) holder: Mutex<Option<AbortOnDropHandle<()>>>,
}

/// What a store knows of a named environment, beyond its state.
pub(crate) trait Memory: Send + Sync {
    /// Whether this id is that of another environment in the store.
    fn is_anothers(&self, environment_id: &str) -> bool;

    /// Refuses a manifest that has changed since it was trusted, or whose programs have.
    fn check_trust(&self) -> Result<()>;

    /// Records that the target is as the manifest now describes it, and where it is.
    fn confirm(&self, site: Option<&str>);

    /// Says how the manifest differs from what the target was made from, and what to do.
    fn conflict(&self) -> Error;

    /// Only the backend at which a target was made can say that it is gone.
    fn check_same_backend(&self, site: Option<&str>) -> Result<()>;

    /// Whether the manifest came from elsewhere, so that a change of its image is worth saying.
    fn watches_image(&self) -> bool;

    /// Records an image's digest, and gives the news if that has changed.
    fn note_image(&self, image: &str, digest: &str) -> Option<Progress>;
}

/// A step of entering that may take a while, or news from one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// An image is being downloaded. The total grows as layers are found.
    Pulling {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// An image is being built.
    Building,
    /// The target is being made.
    Creating,
    /// The init script is running.
    Initializing,
    /// The image of a trusted environment is not the one that it was at the last entry.
    ImageChanged {
        /// Its name.
        image: String,
        /// Its digest then.
        was: String,
        /// Its digest now.
        is: String,
    },
}

impl Options {
    /// No state, no credential, and the backend's defaults.
    pub fn new(environment_id: impl Into<String>) -> Self {
        Self {
            environment_id: environment_id.into(),
            state: StateCell::default(),
            backend: Value::Object(Default::default()),
            credential: None,
            is_external: false,
            host: None,
            variables: BTreeMap::new(),
            start_timeout: None,
            labels: BTreeMap::new(),
            ttl: None,
            idle_limit: None,
            starts_nothing: false,
            creates_nothing: false,
            secrets: BTreeMap::new(),
            takes_any_device: false,
            standby: None,
            lease: None,
            memory: None,
            listener: None,
            log: Arc::new(log),
            progress: Arc::new(drop),
        }
    }

    /// Makes a target that is created from now on a throw-away, which goes with its files when its host has.
    ///
    /// A container removes itself `grace` after the last clone of these options was dropped, or this
    /// process was killed. An E2B sandbox is killed at its timeout, and not paused. It changes no Pod.
    pub fn throw_away_after(&mut self, grace: Duration) {
        self.lease = Some(Arc::new(Lease { grace, holder: Mutex::default() }));
    }

    /// Gives a module one of its secrets.
    pub fn set_secret(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.secrets.insert(name.into(), value.into().into());
    }

    /// Gives `listener` each record that a module logs, stamped and redacted, instead of `tracing`.
    pub fn on_log(&mut self, listener: impl Fn(&Value) + Send + Sync + 'static) {
        self.log = Arc::new(listener);
    }

    /// Has `listener` told of slow steps.
    pub fn on_progress(&mut self, listener: impl Fn(Progress) + Send + Sync + 'static) {
        self.progress = Arc::new(listener);
    }

    /// For a provider: tells the listener.
    pub fn report(&self, progress: Progress) {
        (self.progress)(progress);
    }

    /// Comes before each start of a program that a manifest names, since that may have been edited.
    pub(crate) fn check_trust(&self) -> Result<()> {
        self.memory.as_ref().map_or(Ok(()), |memory| memory.check_trust())
    }

    pub(crate) fn watches_image(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.watches_image())
    }

    /// Tells the listener if a watched image has changed.
    pub(crate) fn saw_image(&self, image: &str, digest: &str) {
        let memory = self.memory.as_ref().filter(|memory| memory.watches_image());
        if let Some(news) = memory.and_then(|memory| memory.note_image(image, digest)) {
            if let Progress::ImageChanged { was, is, .. } = &news {
                tracing::warn!(
                    "the image {image} has changed since the last entry, from {was} to {is}; a target \
                     keeps the image that it was made from"
                );
            }
            self.report(news);
        }
    }

    pub(crate) fn required_credential(&self, what: &str) -> Result<Credential> {
        (self.credential.clone()).ok_or_else(|| {
            Error::new(
                Category::Invalid,
                "provider_credential_invalid",
                format_args!("this provider needs {what}"),
            )
        })
    }

    /// Checks what is to be written on a target. A provider that `creates` none would ignore it.
    pub(crate) fn check_for_target(&self, creates: bool) -> Result<()> {
        let limits = [self.ttl, self.idle_limit].into_iter().flatten();
        if !creates && (!self.labels.is_empty() || limits.clone().next().is_some()) {
            return Err(Error::unsupported(
                "labels, a ttl and an idle limit are for a provider that creates its target",
            ));
        }
        let range = Duration::from_secs(1)..=Duration::from_secs(366 * 86_400);
        if limits.into_iter().any(|limit| !range.contains(&limit)) {
            return Err(Error::spec("a ttl or an idle limit must be from a second to a year"));
        }
        for (key, value) in &self.labels {
            let is_key = !key.is_empty()
                && key.len() <= 253
                && key.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-/".contains(&it));
            let why = match &**key {
                _ if !is_key => "its key must be 1 to 253 letters, digits, `.`, `_`, `-` and `/`",
                _ if ["eip.", "a13n.", "a13n_", "app.kubernetes.io/managed-by"]
                    .iter()
                    .any(|own| key.starts_with(own)) =>
                {
                    "its key is one of ours; choose another"
                }
                _ if value.len() > 1024 || value.contains(char::is_control) => {
                    "its value must be one line of at most 1,024 bytes"
                }
                _ => continue,
            };
            return Err(Error::spec(format_args!("the label {key:.64?}: {why}")));
        }
        Ok(())
    }

    pub(crate) fn refuse_idle_limit(&self) -> Result<()> {
        self.idle_limit.map_or(Ok(()), |_| {
            Err(Error::unsupported("only `docker` has an idle limit; give a ttl"))
        })
    }

    pub(crate) fn refuse_state(&self) -> Result<()> {
        self.state.get().map_or(Ok(()), |_| Err(Error::state("this provider has no state")))
    }
}

/// Passes a module's record on to `tracing`, at its own level.
fn log(record: &Value) {
    let text = |key: &str| record[key].as_str().unwrap_or_default();
    macro_rules! at {
        ($level:ident) => {
            tracing::$level!(
                target: "eip::module",
                module = text("module"),
                environment_id = text("environment_id"),
                step = text("step"),
                request_id = text("request_id"),
                fields = %record["fields"],
                "{}: {}", text("module"), text("message")
            )
        };
    }
    match text("level") {
        "error" | "fatal" => at!(error),
        "warn" => at!(warn),
        "info" => at!(info),
        _ => at!(debug),
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Options")
            .field("environment_id", &self.environment_id)
            .finish_non_exhaustive()
    }
}

type Save = dyn Fn(Option<&State>) -> io::Result<()> + Send + Sync;

/// An environment's current state. Clones share it.
///
/// A provider sets it as soon as it knows its target, before any step that can still fail. So it is
/// worth saving after failure and cancellation too.
#[derive(Clone, Default)]
pub struct StateCell {
    current: Arc<Mutex<Option<State>>>,
    save: Option<Arc<Save>>,
    /// Whether the last save failed. It is locked before `current`, and for the length of a save.
    is_unsaved: Arc<Mutex<bool>>,
}

impl StateCell {
    /// Starts from a state that was saved, or from none.
    pub fn new(saved: Option<State>) -> Self {
        Self { current: Arc::new(saved.into()), ..Self::default() }
    }

    /// Has `save` called at each change, before the provider goes on. Its error stops the step.
    #[must_use]
    pub fn saved_by(
        self,
        save: impl Fn(Option<&State>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { save: Some(Arc::new(save)), is_unsaved: Arc::default(), ..self }
    }

    /// A copy of the state. It does no I/O.
    pub fn get(&self) -> Option<State> {
        self.current.lock().clone()
    }

    /// Replaces the state, or clears it. If the save fails, the next call saves again.
    pub fn set(&self, state: Option<State>) -> Result<()> {
        let mut is_unsaved = self.is_unsaved.lock();
        *is_unsaved |= std::mem::replace(&mut *self.current.lock(), state.clone()) != state;
        if let Some(save) = self.save.as_ref().filter(|_| *is_unsaved) {
            save(state.as_ref())
                .map_err(|cause| Error::failure(format_args!("cannot save the state: {cause}")))?;
            *is_unsaved = false;
        }
        Ok(())
    }
}

impl fmt::Debug for StateCell {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("StateCell").field(&self.get()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_whose_save_failed_is_saved_at_the_next_chance() {
        let attempts = Arc::new(Mutex::new(0));
        let counted = attempts.clone();
        let cell = StateCell::default().saved_by(move |_| {
            *counted.lock() += 1;
            if *counted.lock() == 1 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
        });
        let state = State::new("docker", serde_json::json!({})).ok();
        assert!(cell.set(state.clone()).is_err());
        assert_eq!(cell.get(), state);
        cell.set(state.clone()).unwrap();
        cell.set(state).unwrap();
        assert_eq!(*attempts.lock(), 2);
    }
}
