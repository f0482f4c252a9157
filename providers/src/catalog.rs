//! The providers that a host has chosen. There is no fallback from one to another.

use std::fmt;
use std::sync::Arc;

use crate::envelope::is_name;
use crate::{Category, Environment, Error, Options, Provider, Result, Role, Spec, envelope};

/// A set of providers. The default is empty. Adding to one makes another.
#[derive(Clone, Default)]
pub struct Catalog(Vec<Arc<dyn Provider>>);

/// A key that starts with one of these is this crate's, whether or not it was compiled in.
const RESERVED: [&str; 6] =
    ["a13n.", "direct-local", "direct_local", "http_envd", "local_envd", "websocket_envd"];

impl Catalog {
    /// Every provider that this crate was compiled with.
    pub fn builtin() -> Self {
        Self(crate::builtin::all())
    }

    /// Just the providers with these keys.
    pub fn only(&self, keys: &[&str]) -> Result<Self> {
        keys.iter().try_for_each(|key| self.provider(key).map(drop))?;
        let chosen =
            self.0.iter().filter(|provider| provider.keys().iter().any(|key| keys.contains(key)));
        Ok(Self(chosen.cloned().collect()))
    }

    /// These providers, and one of your own. Its keys must have a namespace, as `acme.vm` has.
    pub fn with(&self, provider: impl Provider) -> Result<Self> {
        let invalid = |code, why: String| Err(Error::new(Category::Invalid, code, why));
        if provider.keys().is_empty() {
            return invalid("provider_catalog_key_invalid", "a provider needs a key".into());
        }
        for key in provider.keys() {
            let is_foreign =
                key.contains(['.', '_', '-']) && !RESERVED.iter().any(|own| key.starts_with(own));
            if envelope::check_key(key).is_err() || !is_foreign {
                return invalid(
                    "provider_catalog_key_invalid",
                    format!("{key:?} must be a key in a namespace of your own, as `acme.vm` is"),
                );
            }
            if self.provider(key).is_ok() {
                return invalid(
                    "provider_catalog_duplicate",
                    format!("two providers have the key `{key}`"),
                );
            }
        }
        Ok(Self(self.0.iter().cloned().chain([Arc::new(provider) as _]).collect()))
    }

    /// The providers, in the order in which they were added.
    pub fn providers(&self) -> impl Iterator<Item = &dyn Provider> {
        self.0.iter().map(|provider| &**provider)
    }

    /// The provider that has this key.
    pub fn provider(&self, key: &str) -> Result<&dyn Provider> {
        self.providers().find(|provider| provider.keys().contains(&key)).ok_or_else(|| {
            let why = format!("there is no provider `{key:.128}`; there are {self:?}");
            Error::new(Category::Invalid, "provider_catalog_missing", why)
        })
    }

    /// The key of this provider's configuration that names what a target is made from.
    pub fn image_key(&self, provider_key: &str) -> Result<&'static str> {
        let schema = self.provider(provider_key)?.schema();
        let key =
            ["image", "template"].into_iter().find(|key| schema["properties"].get(key).is_some());
        key.ok_or_else(|| Error::spec(format_args!("`{provider_key}` has no image")))
    }

    /// Checks a spec. It does no I/O.
    pub fn validate(&self, spec: &Spec) -> Result<()> {
        let key = spec.provider_key();
        self.provider(key)
            .and_then(|provider| provider.validate(spec))
            .map_err(|error| error.during(key, "validate"))
    }

    /// Checks a spec and its options, and binds them. It does no I/O.
    pub fn environment(&self, spec: &Spec, options: Options) -> Result<Environment> {
        self.validate(spec)?;
        let (key, state) = (spec.provider_key(), &options.state);
        let provider = self.provider(key)?;
        let place = || {
            if !is_name(&options.environment_id) {
                return Err(Error::spec(
                    "an environment id must be 1 to 128 letters, digits, `.`, `_` and `-`, and start with a letter or a digit",
                ));
            }
            if let Some(state) =
                state.get().filter(|state| !provider.keys().contains(&state.provider_key()))
            {
                return Err(Error::state(format_args!(
                    "the state is of `{}`, and the spec of `{key}`",
                    state.provider_key()
                )));
            }
            options.secrets.keys().try_for_each(|name| check_takes_secret(provider, name))?;
            options.check_for_target(provider.role() == Role::RunsElsewhere)?;
            provider.place(spec, options.clone())
        };
        let place = place().map_err(|error| error.during(key, "validate"))?;
        Ok(Environment::new(key, place, options))
    }
}

/// A secret that nothing uses is refused, so that nobody takes it to have arrived.
pub(crate) fn check_takes_secret(provider: &dyn Provider, name: &str) -> Result<()> {
    provider.takes_secrets().then_some(()).ok_or_else(|| {
        Error::spec(format_args!(
            "`secrets.{name}`: only a module takes secrets; to give commands a variable from here, use `eip --var NAME`"
        ))
    })
}

impl fmt::Debug for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list()
            .entries(self.providers().filter_map(|provider| provider.keys().first().copied()))
            .finish()
    }
}
