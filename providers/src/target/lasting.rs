//! A target that a program names by a spec and an id.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::store::fill_credential;
use crate::{Access, Catalog, Entered, Environment, Options, Result, Spec, State};

pub(super) struct Lasting {
    spec: Spec,
    options: Options,
    may_create: AtomicBool,
}

impl Lasting {
    pub(super) fn new(spec: Spec, mut options: Options, access: &Access) -> Result<Self> {
        let overrides = access.overrides.clone();
        options.variables.extend(overrides.variables);
        options.start_timeout = options.start_timeout.or(overrides.start_timeout);
        options.credential = options.credential.or(overrides.credential);
        fill_credential(&mut options, Catalog::builtin().provider(spec.provider_key())?)?;
        let lasting = Self { spec, may_create: (!options.creates_nothing).into(), options };
        lasting.environment().map(|_| lasting)
    }

    pub(super) fn environment(&self) -> Result<Environment> {
        Catalog::builtin().environment(&self.spec, self.options.clone())
    }

    pub(super) fn state(&self) -> Option<State> {
        self.options.state.get()
    }

    pub(super) async fn enter(&self) -> Result<Entered> {
        let mut options = self.options.clone();
        options.creates_nothing = !self.may_create.load(Relaxed);
        let entered = Catalog::builtin().environment(&self.spec, options)?.enter().await?;
        self.may_create.store(false, Relaxed);
        Ok(entered)
    }
}
