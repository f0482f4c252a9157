//! A named environment, with the credential and the listener that its provider needs.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use eip_providers::{
    Arrival, Catalog, Definition, Entered, Environment, Options, Progress, State, StateCell, Store,
};
use envd_client::Token;
use indicatif::{ProgressBar, ProgressStyle};

use crate::args::Target;
use crate::output::complain;
use crate::target::{listen, read_token, token};

pub(crate) struct Named {
    pub(crate) store: Store,
    pub(crate) definition: Definition,
    catalog: Catalog,
}

impl Named {
    pub(crate) fn find(name: &str) -> Result<Self> {
        Self::found_by(|store, _| store.find(name))
    }

    pub(crate) fn find_to_end(name: &str) -> Result<Self> {
        Self::found_by(|store, catalog| store.find_by_state(name, catalog))
    }

    fn found_by(
        find: impl FnOnce(&Store, &Catalog) -> eip_providers::Result<Definition>,
    ) -> Result<Self> {
        let (store, catalog) = (Store::for_user()?, Catalog::builtin());
        let definition = find(&store, &catalog)?;
        catalog
            .validate(&definition.spec)
            .with_context(|| definition.path.display().to_string())?;
        Ok(Self { store, definition, catalog })
    }

    /// `device` becomes the state, once that Device has been reached.
    pub(crate) async fn enter(&self, target: &Target, device: Option<&str>) -> Result<Entered> {
        let turn = self.store.lock(&self.definition).await?;
        let mut options = self.options(target).await?;
        // The address that the daemon dials is ours until we exit.
        let _turn = match options.host {
            Some(_) => {
                std::mem::forget(turn);
                None
            }
            None => Some(turn),
        };
        let saved = options.state.clone();
        if let Some(id) = device {
            anyhow::ensure!(
                self.definition.spec.provider_key().ends_with("envd"),
                "--device is for a provider that only connects"
            );
            options.state = StateCell::new(Some(State::for_device(&self.definition.spec, id)?));
        }
        let _spinner = show_progress(&mut options, || {});
        let entered =
            self.bind(options)?.enter().await.with_context(|| self.definition.name.clone())?;
        saved.set(entered.state())?;
        if entered.arrival() == Arrival::Replaced {
            complain(format_args!(
                "{} was gone, and has been made anew, without its files",
                self.definition.name
            ));
        }
        Ok(entered)
    }

    /// Runs a step of the lifecycle, while no other `eip` does.
    pub(crate) async fn act<T>(
        &self,
        target: &Target,
        step: impl AsyncFnOnce(Environment) -> eip_providers::Result<T>,
    ) -> Result<T> {
        let _turn = self.store.lock(&self.definition).await?;
        step(self.bind(self.options(target).await?)?)
            .await
            .with_context(|| self.definition.name.clone())
    }

    fn bind(&self, options: Options) -> Result<Environment> {
        let name = &self.definition.name;
        self.catalog.environment(&self.definition.spec, options).map_err(|error| {
            match error.code() {
                "provider_state_required" => anyhow::anyhow!(
                    "{name}: say once which Device it is, with `eip env up {name} --device ID`"
                ),
                _ => anyhow::Error::from(error).context(name.clone()),
            }
        })
    }

    async fn options(&self, target: &Target) -> Result<Options> {
        let mut options = self.store.options(&self.definition)?;
        // These two keys of the backend's file are ours.
        let mut take =
            |key: &str| match options.backend.as_object_mut().and_then(|keys| keys.remove(key)) {
                Some(value) => value
                    .as_str()
                    .map(|text| Some(text.to_owned()))
                    .with_context(|| format!("`backend.{key}` must be text")),
                None => Ok(None),
            };
        let (token_file, address) = (take("token_file")?, take("listen")?);
        let token_file =
            token_file.map(|path| self.definition.path.with_file_name(PathBuf::from(path)));
        let from_file = target
            .token_file
            .as_ref()
            .or(token_file.as_ref())
            .map(|path| read_token(path))
            .transpose()?;
        let daemon_token = || {
            from_file.clone().map_or_else(
                || {
                    token(target).with_context(|| {
                        format!("{}.backend.json has no `token_file`", self.definition.name)
                    })
                },
                Ok,
            )
        };
        match self.catalog.provider(self.definition.spec.provider_key())?.keys()[0] {
            "a13n.http-envd" => options.credential = Some(daemon_token()?.into()),
            "a13n.websocket-envd" => {
                let address = address.context(
                    "`backend.listen` must say where the daemon dials, as in 127.0.0.1:7448",
                )?;
                // A daemon that finds nobody listening waits up to 30 seconds between attempts.
                if let Some(keys) = options.backend.as_object_mut() {
                    keys.entry("connection_timeout").or_insert(40.into());
                }
                options.host = Some(listen(target, &address, daemon_token()?).await?);
            }
            "e2b" => options.credential = Some(from_file.map_or_else(e2b_key, Ok)?.into()),
            _ => options.credential = from_file.map(Into::into),
        }
        Ok(options)
    }
}

fn e2b_key() -> Result<Token> {
    let key = std::env::var_os("E2B_API_KEY")
        .context("E2B needs an API key: set E2B_API_KEY, or give --token-file")?;
    Token::from_bytes(key.as_encoded_bytes()).context("variable E2B_API_KEY")
}

/// Shows slow steps on a terminal, until what it gives is dropped.
pub(crate) fn show_progress<F: Fn() + Send + Sync + 'static>(
    options: &mut Options,
    on_creating: F,
) -> impl Sized + use<F> {
    let spinner = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    spinner
        .set_style(ProgressStyle::with_template("{spinner} {msg}").expect("the template is valid"));
    let shown = spinner.downgrade();
    options.on_progress(move |progress| {
        if progress == Progress::Creating {
            on_creating();
        }
        let Some(spinner) = shown.upgrade() else { return };
        spinner.set_message(match progress {
            Progress::Pulling { done, total } => format!(
                "pulling the image: {} of {}",
                indicatif::BinaryBytes(done),
                indicatif::BinaryBytes(total)
            ),
            Progress::Initializing => "running the init script".into(),
            _ => "creating".into(),
        });
        spinner.enable_steady_tick(Duration::from_millis(100));
    });
    spinner
}
