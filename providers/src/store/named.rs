//! The steps of a named environment's life, each with the trust, the turn and the credential that it needs.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OnceCell};
use tokio::time::timeout;

use super::{Access, Definition, Store, fill_credential};
use crate::listener::Listener;
use crate::{
    Category, Entered, Environment, Error, Options, Result, Role, State, StateCell, Status,
};

/// Keeps other processes from the environment.
type Turn = Arc<dyn Send + Sync>;

type Listening = Arc<(Listener, Turn)>;

/// A longer wait for the turn is worth a word.
const QUIET_WAIT: Duration = Duration::from_secs(2);

/// A named environment, ready for use.
pub struct Named {
    store: Store,
    definition: Definition,
    access: Access,
    /// Set by the first step. A yes is to what was there then, and not to what a Session makes of it.
    has_asked: OnceCell<()>,
    /// The address that a daemon dials can have one owner, who thus keeps the turn.
    listening: Arc<Mutex<Option<Listening>>>,
}

impl Store {
    /// The environment with this name.
    pub fn named(&self, name: &str, access: &Access) -> Result<Named> {
        Ok(Named::new(self, self.find(name)?.with(&access.overrides), access))
    }

    /// Likewise, for stopping and destroying: a container or a sandbox needs only its state for those.
    pub fn named_by_state(&self, name: &str, access: &Access) -> Result<Named> {
        Ok(Named::new(self, self.find_by_state(name, &access.overrides)?, access))
    }
}

impl Named {
    fn new(store: &Store, definition: Definition, access: &Access) -> Self {
        Self {
            store: store.clone(),
            definition,
            access: access.clone(),
            has_asked: OnceCell::new(),
            listening: Arc::default(),
        }
    }

    /// What its manifest says.
    pub fn definition(&self) -> &Definition {
        &self.definition
    }

    /// Finds, creates or resumes its target, and opens a Session there.
    pub async fn enter(&self) -> Result<Entered> {
        self.enter_as(None).await
    }

    /// Enters the daemon with this id, and remembers that it is the one.
    pub async fn enter_device(&self, id: &str) -> Result<Entered> {
        if !matches!(self.definition.role(), Role::CallsDaemon | Role::AwaitsDaemon) {
            return Err(Error::spec("--device is for a provider that only connects"));
        }
        self.enter_as(Some(State::for_device(&self.definition.spec, id)?)).await
    }

    /// Says how its target is.
    pub async fn reconcile(&self) -> Result<Status> {
        let (options, _turn) = self.begin().await?;
        self.bind(options)?.reconcile().await.map_err(|error| self.blame(error))
    }

    /// The name of its backend, if that is one on which targets are created.
    pub async fn site(&self) -> Result<Option<String>> {
        if self.definition.role() != Role::RunsElsewhere {
            return Ok(None);
        }
        let (options, _turn) = self.begin().await?;
        let site = self.bind(options)?.site().await.map_err(|error| self.blame(error))?;
        Ok(site.map(|site| site.name()))
    }

    /// Stops its target, and keeps its files.
    pub async fn stop(&self) -> Result<()> {
        let (options, _turn) = self.begin().await?;
        self.bind(options)?.stop().await.map_err(|error| self.blame(error))
    }

    /// Removes its target. Tells whether there was one, or a state.
    pub async fn destroy(&self) -> Result<bool> {
        let (options, _turn) = self.begin().await?;
        let environment = self.bind(options)?;
        // Destroying meets any fault again, and reports it.
        let is_known = is_known(&environment).await.unwrap_or(true);
        environment.destroy().await.map_err(|error| self.blame(error))?;
        self.store.release_name(&self.definition.file_stem);
        Ok(is_known)
    }

    /// Destroys its target, if it has one, so that the next entry makes another.
    pub async fn make_way(&self) -> Result<()> {
        // Nothing is lost for a manifest that will not be used.
        self.ask_for_trust().await?;
        let mut old = self.store.named_by_state(&self.definition.name, &self.access)?;
        old.listening = self.listening.clone();
        let (options, _turn) = old.begin().await?;
        let environment = old.bind(options)?;
        if is_known(&environment).await.map_err(|error| self.blame(error))? {
            environment.destroy().await.map_err(|error| self.blame(error))?;
        }
        Ok(())
    }

    /// `state` is saved once it has proved right.
    async fn enter_as(&self, state: Option<State>) -> Result<Entered> {
        let (mut options, _turn) = self.begin().await?;
        let saved = options.state.clone();
        if state.is_some() {
            options.state = StateCell::new(state);
        }
        options.standby = self.access.standby.clone();
        let _watching = self.access.watch(&mut options, || {});
        let entered = self.bind(options)?.enter().await.map_err(|error| self.blame(error))?;
        saved.set(entered.state())?;
        if let Some(loss) = entered.loss() {
            tracing::warn!("{}: {loss}", self.definition.name);
        }
        Ok(entered)
    }

    /// What every step starts with.
    pub(super) async fn begin(&self) -> Result<(Options, Turn)> {
        #[cfg(feature = "openenv")]
        self.definition.require_a_place()?;
        self.ask_for_trust().await?;
        let mut listening = self.listening.lock().await;
        let beginning = async {
            let turn = match &*listening {
                Some(listening) => listening.1.clone(),
                None => self.take_turn().await?,
            };
            Ok((self.options(&turn, &mut listening).await?, turn))
        };
        beginning.await.map_err(|error| self.blame(error))
    }

    async fn take_turn(&self) -> Result<Turn> {
        let taking = async {
            let turn = match timeout(QUIET_WAIT, self.store.lock(&self.definition)).await {
                Ok(turn) => turn,
                Err(_) => {
                    let name = &self.definition.name;
                    tracing::warn!("{name}: waiting for another program that is using it");
                    self.store.lock(&self.definition).await
                }
            };
            Ok(Arc::new(turn?) as Turn)
        };
        let patience = self.access.overrides.start_timeout.unwrap_or(Duration::MAX);
        timeout(patience, taking).await.map_err(|_| {
            Error::timeout(format_args!("another program was still using it after {patience:?}"))
        })?
    }

    pub(super) async fn ask_for_trust(&self) -> Result<()> {
        self.has_asked.get_or_try_init(|| self.ask()).await.copied()
    }

    /// With nobody to ask, [`Store::options`] says what is wrong.
    async fn ask(&self) -> Result<()> {
        let can_ask = self.access.trusts_all || self.access.operator.is_some();
        if !can_ask || self.store.is_trusted(&self.definition)? {
            return Ok(());
        }
        for change in self.store.changes_since_trusted(&self.definition)? {
            tracing::warn!("{}: {change}", self.definition.name);
        }
        self.access.consent(std::slice::from_ref(&self.definition)).await?;
        self.store.trust(&self.definition)
    }

    async fn options(&self, turn: &Turn, listening: &mut Option<Listening>) -> Result<Options> {
        let mut options = self.store.options(&self.definition)?;
        let (spec, _) = self.definition.in_use()?;
        let provider = self.definition.catalog.provider(spec.provider_key())?;
        fill_credential(&mut options, provider)
            .map_err(|it| it.within("no `backend.token_file`"))?;
        if provider.role() == Role::AwaitsDaemon {
            self.listen(&mut options, turn, listening).await?;
        }
        Ok(options)
    }

    async fn listen(
        &self,
        options: &mut Options,
        turn: &Turn,
        listening: &mut Option<Listening>,
    ) -> Result<()> {
        let keys = options.backend.as_object_mut();
        let address = keys.and_then(|keys| {
            // A daemon that finds nobody listening waits up to 30 seconds between attempts.
            keys.entry("connection_timeout").or_insert(40.into());
            keys.remove("listen")
        });
        let address = address.as_ref().and_then(|address| address.as_str()).ok_or_else(|| {
            Error::spec("`backend.listen` must say where the daemon dials, as in 127.0.0.1:7448")
        })?;
        let credential = options.required_credential("a token")?;
        let listening = match listening {
            Some(listening) => listening,
            None => {
                let listener = self.access.listen(address, credential).await?;
                listening.insert(Arc::new((listener, turn.clone())))
            }
        };
        options.host = Some(listening.0.host.clone());
        options.listener = Some(listening.clone());
        Ok(())
    }

    pub(super) fn bind(&self, options: Options) -> Result<Environment> {
        let name = &self.definition.name;
        self.store.environment(&self.definition, options).map_err(|error| match error.code() {
            code @ "provider_state_required" => Error::new(
                error.category(),
                code,
                format_args!(
                    "{name}: say once which Device it is, with `eip env up {name} --device ID`"
                ),
            ),
            _ => self.blame(error),
        })
    }

    fn blame(&self, error: Error) -> Error {
        let Definition { name, overrides, .. } = &self.definition;
        if error.code() != "provider_target_not_running" {
            return error.within(name);
        }
        let image = overrides.image.as_ref().map(|image| format!(" --image {image}"));
        error
            .within(name)
            .advising(format_args!("`eip env up {name}{}` does", image.unwrap_or_default()))
    }
}

/// Whether it has a state, or a target can be found without one.
async fn is_known(found: &Environment) -> Result<bool> {
    if found.state().is_some() {
        return Ok(true);
    }
    match found.reconcile().await {
        // A backend that is out of reach proves nothing.
        Err(error) if matches!(error.category(), Category::Unavailable | Category::Timeout) => {
            Err(error)
        }
        found => Ok(found.is_ok_and(|status| status != Status::Absent)),
    }
}

impl std::fmt::Debug for Named {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Named").field(&self.definition.name).finish()
    }
}
