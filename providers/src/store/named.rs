//! A named environment, with the consent, the credential and the listener that it needs.

use std::io::Write as _;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use eip_providers::{
    Arrival, Definition, Entered, Environment, Options, Overrides, Progress, State, StateCell,
    Status, Store,
};
use envd_client::Token;
use indicatif::{ProgressBar, ProgressStyle};

use crate::args::Target;
use crate::output::{complain, confirm, show};
use crate::target::{listen, read_token, token};

pub(crate) struct Named<'a> {
    pub(crate) store: Store,
    pub(crate) definition: Definition,
    target: &'a Target,
}

impl<'a> Named<'a> {
    pub(crate) fn find(name: &str, target: &'a Target) -> Result<Self> {
        let store = Store::for_user()?;
        Ok(Self { definition: store.find(name)?.with(&overrides(target)?), store, target })
    }

    pub(crate) fn find_to_end(name: &str, target: &'a Target) -> Result<Self> {
        let store = Store::for_user()?;
        Ok(Self { definition: store.find_by_state(name, &overrides(target)?)?, store, target })
    }

    /// `device` becomes the state, once that Device has been reached.
    pub(crate) async fn enter(&self, device: Option<&str>) -> Result<Entered> {
        self.ask_for_trust().await?;
        let turn = self.store.lock(&self.definition).await?;
        let mut options = self.options().await?;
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
            ensure!(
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
        step: impl AsyncFnOnce(Environment) -> eip_providers::Result<T>,
    ) -> Result<T> {
        self.ask_for_trust().await?;
        let _turn = self.store.lock(&self.definition).await?;
        step(self.bind(self.options().await?)?).await.with_context(|| self.definition.name.clone())
    }

    /// Tells whether there was a state or a target to destroy.
    pub(crate) async fn destroy(&self) -> Result<bool> {
        self.act(async |found| {
            let is_known = is_known(&found).await;
            found.destroy().await.map(|()| is_known)
        })
        .await
    }

    /// Destroys its target, if it has one, so that the next entry makes another.
    pub(crate) async fn make_way(&self) -> Result<()> {
        // Nothing is lost for a manifest that will not be used.
        self.ask_for_trust().await?;
        let old = Self::find_to_end(&self.definition.name, self.target)?;
        old.act(async |found| if is_known(&found).await { found.destroy().await } else { Ok(()) })
            .await
    }

    async fn ask_for_trust(&self) -> Result<()> {
        if !self.store.is_trusted(&self.definition)? {
            for change in self.store.changes_since_trusted(&self.definition)? {
                complain(format_args!("{}: {change}", self.definition.name));
            }
            consent(self.target, std::slice::from_ref(&self.definition)).await?;
            self.store.trust(&self.definition)?;
        }
        Ok(())
    }

    fn bind(&self, options: Options) -> Result<Environment> {
        let name = &self.definition.name;
        self.store.environment(&self.definition, options).map_err(|error| match error.code() {
            "provider_state_required" => anyhow::anyhow!(
                "{name}: say once which Device it is, with `eip env up {name} --device ID`"
            ),
            _ => anyhow::Error::from(error).context(name.clone()),
        })
    }

    async fn options(&self) -> Result<Options> {
        let mut options =
            self.store.options(&self.definition).with_context(|| self.definition.name.clone())?;
        let is_verbose = self.target.verbose;
        options.on_log(move |record| match record["level"].as_str() {
            _ if is_verbose => _ = writeln!(std::io::stderr(), "{record}"),
            Some("warn" | "error" | "fatal") => {
                let [module, message] =
                    ["module", "message"].map(|key| record[key].as_str().unwrap_or_default());
                complain(format_args!("{module}: {message}"));
            }
            _ => {}
        });
        let daemon_token = || {
            token(self.target)
                .with_context(|| format!("{} has no `backend.token_file`", self.definition.name))
        };
        let provider =
            self.target.url.as_ref().map_or(self.definition.spec.provider_key(), |_| "http_envd");
        match provider {
            "a13n.websocket-envd" | "websocket_envd" => {
                let keys =
                    options.backend.as_object_mut().context("`backend` must be an object")?;
                let address = keys.remove("listen").unwrap_or_default();
                let address = address.as_str().context(
                    "`backend.listen` must say where the daemon dials, as in 127.0.0.1:7448",
                )?;
                // A daemon that finds nobody listening waits up to 30 seconds between attempts.
                keys.entry("connection_timeout").or_insert(40.into());
                let token = match options.credential.take() {
                    Some(credential) => credential.token().await?,
                    None => daemon_token()?,
                };
                options.host = Some(listen(self.target, address, token).await?);
            }
            _ if options.credential.is_some() => {}
            "a13n.http-envd" | "http_envd" => options.credential = Some(daemon_token()?.into()),
            "e2b" => options.credential = Some(token_in("E2B_API_KEY")?.into()),
            "space" => options.credential = Some(token_in("SPACE_TOKEN")?.into()),
            _ => {}
        }
        Ok(options)
    }
}

/// Whether it has a state, or a target can be found without one.
async fn is_known(found: &Environment) -> bool {
    found.state().is_some() || found.reconcile().await.is_ok_and(|status| status != Status::Absent)
}

fn overrides(target: &Target) -> Result<Overrides> {
    let mut overrides = Overrides::default();
    (overrides.image, overrides.url) = (target.image.clone(), target.url.clone());
    overrides.variables = target.variables.iter().cloned().collect();
    overrides.start_timeout = target.start_timeout;
    overrides.credential =
        target.token_file.as_deref().map(read_token).transpose()?.map(Into::into);
    Ok(overrides)
}

pub(crate) fn trusts_all(target: &Target) -> bool {
    let value = std::env::var("EIP_TRUST").unwrap_or_default().to_lowercase();
    target.trust || matches!(&*value, "1" | "true" | "yes")
}

/// Fails unless the user agrees to what these will do.
pub(crate) async fn consent(target: &Target, definitions: &[Definition]) -> Result<()> {
    if trusts_all(target) {
        return Ok(());
    }
    let effects: String = definitions.iter().map(Definition::effects).collect();
    effects.lines().for_each(show);
    let agreed =
        confirm("This came from elsewhere. Trust it?".into(), "--trust, or set EIP_TRUST=1").await;
    ensure!(
        agreed.context("it came from elsewhere, and has not been trusted as it is now")?,
        "it was not trusted"
    );
    Ok(())
}

fn token_in(variable: &str) -> Result<Token> {
    let key = std::env::var_os(variable).with_context(|| {
        format!("this provider needs a credential: set {variable}, or give --token-file")
    })?;
    Token::from_bytes(key.as_encoded_bytes()).with_context(|| format!("variable {variable}"))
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
        if let Progress::ImageChanged { image, was, is } = progress {
            return spinner.suspend(|| {
                complain(format_args!(
                    "the image {image} has changed since the last entry, from {was} to {is}; a target keeps the image that it was made from"
                ));
            });
        }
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
