//! Which target is an environment's: the id in its state, and the two marks on the target.

use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;

use crate::envelope::is_name;
use crate::{Category, Error, Options, Result, State};

/// What a provider writes on a target that it creates, and checks before every action.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Marks {
    pub(crate) environment_id: String,
    pub(crate) fingerprint: String,
}

pub(crate) struct Claim {
    pub(crate) options: Options,
    provider_key: String,
    /// The state's field for the target's id.
    id_field: &'static str,
    /// What this spec would write.
    pub(crate) own: Marks,
    /// The backend that was last asked, where the settings alone do not say which that is.
    pub(crate) site: Mutex<Option<String>>,
}

impl Claim {
    pub(crate) fn new(
        provider_key: &str,
        id_field: &'static str,
        fingerprint: String,
        options: Options,
    ) -> Result<Self> {
        let own = Marks { environment_id: options.environment_id.clone(), fingerprint };
        let claim =
            Self { provider_key: provider_key.into(), id_field, own, options, site: None.into() };
        match claim.saved()? {
            Some((_, marks))
                if marks.environment_id != claim.own.environment_id
                    && !claim.options.is_external =>
            {
                Err(Error::conflict(format_args!(
                    "the state belongs to the environment `{}`",
                    marks.environment_id
                )))
            }
            _ => Ok(claim),
        }
    }

    pub(crate) fn saved(&self) -> Result<Option<(String, Marks)>> {
        let Some(state) = self.options.state.get() else { return Ok(None) };
        let fields = [self.id_field, "environment_id", "configuration_fingerprint"];
        let values = fields.map(|field| {
            state.data()[field].as_str().filter(|text| is_name(text)).map(String::from)
        });
        match values {
            [Some(id), Some(environment_id), Some(fingerprint)]
                if state.data().as_object().is_some_and(|data| data.len() == 3) =>
            {
                Ok(Some((id, Marks { environment_id, fingerprint })))
            }
            _ => Err(Error::state(format_args!(
                "`state`: must hold three names, {fields:?}, and no more"
            ))),
        }
    }

    /// Only entering needs this, before it looks for the target and after. A target whose spec has been edited can still be stopped and destroyed.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        if self.saved()?.is_none_or(|(_, marks)| marks.fingerprint == self.own.fingerprint) {
            return Ok(());
        }
        Err(match &self.options.memory {
            Some(memory) => memory.conflict(),
            None => Error::conflict(
                "the target was made from another configuration; change that back, or destroy the target",
            ),
        })
    }

    /// For a target that was not found.
    pub(crate) fn check_gone(&self) -> Result<()> {
        let memory = self.options.memory.as_ref().filter(|_| self.options.state.get().is_some());
        memory.map_or(Ok(()), |memory| memory.check_same_backend(self.site.lock().as_deref()))
    }

    /// Records the target in the state, if it bears this environment's marks.
    pub(crate) fn adopt(
        &self,
        id: &str,
        [environment_id, fingerprint]: [Option<&String>; 2],
    ) -> Result<()> {
        let mut expected = self
            .saved()?
            .filter(|(saved, _)| saved == id)
            .map_or_else(|| self.own.clone(), |(_, marks)| marks);
        if let Some(fingerprint) = fingerprint.filter(|mark| is_name(mark))
            && self.options.memory.is_some()
        {
            // A named environment's id is this user's alone, so its target is its own after any edit.
            expected.fingerprint.clone_from(fingerprint);
        }
        if environment_id != Some(&expected.environment_id) {
            return Err(Error::conflict(format_args!(
                "{id:.20} belongs to something else, and was left alone"
            )));
        }
        if fingerprint != Some(&expected.fingerprint) {
            return Err(Error::conflict(format_args!(
                "{id:.20} was made from another configuration, and was left alone; restore that, or remove it yourself"
            )));
        }
        if !is_name(id) {
            return Err(Error::failure("the backend gave an id that cannot be used"));
        }
        let data = json!({
            self.id_field: id,
            "environment_id": expected.environment_id,
            "configuration_fingerprint": expected.fingerprint,
        });
        self.options.state.set(Some(State::new(&self.provider_key, data)?))?;
        if let Some(memory) = self.options.memory.as_ref().filter(|_| expected == self.own) {
            memory.confirm(self.site.lock().as_deref());
        }
        Ok(())
    }

    pub(crate) fn adopt_created(&self, id: &str) -> Result<()> {
        self.adopt(id, [Some(&self.own.environment_id), Some(&self.own.fingerprint)])
    }

    pub(crate) fn forget(&self) -> Result<()> {
        self.options.state.set(None)
    }

    /// Refuses for an external target. Otherwise says what creating one now amounts to.
    pub(crate) fn may_create(&self) -> Result<crate::Arrival> {
        if self.options.is_external {
            return Err(Error::missing(
                "the target does not exist, and an external one is never created",
            ));
        }
        self.check_gone()?;
        if self.options.creates_nothing {
            return Err(Error::missing(format_args!(
                "the environment {} does not exist, or has been destroyed",
                self.options.environment_id
            )));
        }
        if self.options.starts_nothing {
            return Err(Error::not_running("absent"));
        }
        Ok(if self.options.state.get().is_some() {
            crate::Arrival::Replaced
        } else {
            crate::Arrival::Created
        })
    }

    pub(crate) fn may_start(&self) -> Result<()> {
        if self.options.is_external {
            return Err(Error::stopped(
                "the target is stopped, and an external one is never started",
            ));
        }
        if self.options.starts_nothing {
            return Err(Error::not_running("stopped"));
        }
        Ok(())
    }
}

/// After a create whose reply was lost, or that another host was quicker with: waits a while for the
/// target to show. A create is never sent twice.
pub(crate) async fn look_again<T, F>(doubt: Error, find: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<Option<T>>>,
{
    for pause in [0, 50, 200, 500, 1000, 2000] {
        tokio::time::sleep(Duration::from_millis(pause)).await;
        match find().await {
            Ok(Some(target)) => return Ok(target),
            Err(error) if error.category() == Category::Conflict => return Err(error),
            _ => {}
        }
    }
    Err(doubt)
}
