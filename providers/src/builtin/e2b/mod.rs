//! `e2b`: a cloud sandbox for each environment.

mod agent;
mod api;
mod config;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use envd_client::Credential;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use self::agent::Agent;
use self::api::{Api, Sandbox};
use self::config::Config;
use crate::claim::{self, Claim};
use crate::site::Stamp;
use crate::{
    Arrival, Category, Certainty, Connection, Error, Options, Place, Progress, Provider, Result,
    Role, Site, Spec, Status, guest, settings,
};

const METADATA: [&str; 2] = ["a13n_environment", "a13n_configuration"];
const KILL_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct E2b;

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Backend {
    domain: Option<String>,
    api_url: Option<String>,
    /// One origin for all guests, in place of a host name for each.
    sandbox_url: Option<String>,
}

struct Managed {
    config: Config,
    former_settings: Value,
    claim: Claim,
    key: Credential,
    domain: String,
    api_origin: String,
    guest_origin: Option<String>,
    api: OnceCell<Api>,
}

impl Provider for E2b {
    fn keys(&self) -> Vec<&str> {
        vec!["e2b"]
    }

    fn role(&self) -> Role {
        Role::RunsElsewhere
    }

    fn credential_variable(&self) -> Option<&str> {
        Some("E2B_API_KEY")
    }

    fn schema(&self) -> Value {
        settings::schema::<Config>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        Config::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        options.refuse_idle_limit()?;
        let config = Config::read(spec)?;
        let mut backend: Backend = settings::backend(&options)?;
        // All or none, so that a variable never sends the key past a backend that was named.
        if backend == Backend::default() {
            backend.domain = settings::variable("E2B_DOMAIN");
            backend.api_url = settings::variable("E2B_API_URL");
            backend.sandbox_url = settings::variable("E2B_SANDBOX_URL");
        }
        let domain = backend.domain.unwrap_or_else(|| "e2b.app".into());
        let usual = settings::origin("domain", &format!("https://api.{domain}"), false)?;
        Ok(Box::new(Managed {
            key: options.required_credential("an API key")?,
            api_origin: backend
                .api_url
                .map_or(Ok(usual), |url| settings::origin("api_url", &url, false))?,
            guest_origin: backend
                .sandbox_url
                .map(|url| settings::origin("sandbox_url", &url, false))
                .transpose()?,
            claim: Claim::new(spec.provider_key(), "sandbox_id", config.fingerprint(), options)?,
            api: OnceCell::new(),
            former_settings: config.former_daemon_settings(spec),
            config,
            domain,
        }))
    }
}

#[async_trait]
impl Place for Managed {
    async fn connect(&self) -> Result<Connection> {
        self.claim.check_unchanged()?;
        let api = self.api().await?;
        let found = self.find().await?;
        self.claim.check_unchanged()?;
        let (sandbox, arrival) = match found {
            Some(sandbox) if sandbox.is_paused() => {
                self.claim.may_start()?;
                (api.connect(&sandbox.id, self.next_life(None)).await?, Arrival::Resumed)
            }
            Some(sandbox)
                if self.claim.options.is_external || self.claim.options.starts_nothing =>
            {
                (sandbox, Arrival::Found)
            }
            Some(sandbox) => {
                (api.connect(&sandbox.id, self.next_life(Some(&sandbox))).await?, Arrival::Found)
            }
            None => {
                let arrival = self.claim.may_create()?;
                (self.create().await?, arrival)
            }
        };
        let origin = match &self.guest_origin {
            Some(origin) => origin.clone(),
            None => {
                let domain = sandbox
                    .domain
                    .as_ref()
                    .filter(|domain| !domain.is_empty())
                    .unwrap_or(&self.domain);
                settings::origin(
                    "domain",
                    &format!("https://{}-{}.{domain}", agent::PORT, sandbox.id),
                    false,
                )?
            }
        };
        let agent = Agent::new(api, origin, &sandbox, &self.config)?;
        let program = guest::install(&agent).await?;
        let feeders = agent.feeders.clone();
        let former = Some(self.former_settings.clone());
        let device = guest::resident(agent, program, self.config.daemon_settings(), former).await?;
        let wind_up = async move {
            feeders.close();
            // A relay that is left ends when its host falls silent.
            _ = tokio::time::timeout(KILL_PATIENCE, feeders.wait()).await;
            Ok(())
        };
        Ok(guest::open(device).await?.arrived(arrival).then(wind_up))
    }

    async fn reconcile(&self) -> Result<Status> {
        Ok(match self.find().await? {
            Some(sandbox) if sandbox.is_paused() => Status::Stopped,
            Some(_) => Status::Running,
            None => Status::Absent,
        })
    }

    async fn stop(&self) -> Result<()> {
        match self.find().await? {
            Some(sandbox) if !sandbox.is_paused() => self.api().await?.pause(&sandbox.id).await,
            _ => Ok(()),
        }
    }

    async fn keep_alive(&self, span: Duration) -> Result<Option<SystemTime>> {
        let lifetime = self.config.timeout_seconds;
        if span > Duration::from_secs(lifetime.into()) {
            let why =
                format!("a sandbox is kept for at most {lifetime} s at a time (timeout_seconds)");
            return Err(Error::new(Category::Unsupported, "provider_keepalive_limit", why));
        }
        let deadline = SystemTime::now() + span;
        let running = async || match self.find().await? {
            Some(sandbox) if sandbox.is_paused() => Err(Error::stopped("the sandbox is paused")),
            found => found.ok_or_else(|| Error::missing("the sandbox does not exist")),
        };
        let mut sandbox = running().await?;
        if sandbox.expiry()? < deadline {
            // A second more, because the expiry may be rounded down.
            let life = self.next_life(Some(&sandbox));
            self.api().await?.set_timeout(&sandbox.id, life + 1).await?;
            if span > Duration::from_secs(life.into()) {
                let why = format!("its ttl ends the sandbox in {life} s");
                return Err(Error::new(Category::Unsupported, "provider_ttl_reached", why));
            }
            sandbox = running().await?;
        }
        match sandbox.expiry()? {
            expiry if expiry >= deadline => Ok(Some(expiry)),
            expiry => {
                let why = format!(
                    "E2B ends the sandbox at {}, the most that the plan allows",
                    humantime::format_rfc3339_seconds(expiry.max(SystemTime::UNIX_EPOCH))
                );
                Err(Error::new(Category::Unavailable, "provider_keepalive_unsatisfied", why)
                    .with_certainty(Certainty::Known))
            }
        }
    }

    fn lifetime(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.config.timeout_seconds.into()))
    }

    async fn site(&self) -> Result<Option<Arc<dyn Site>>> {
        Ok(Some(Arc::new(self.api().await?.clone())))
    }

    async fn destroy(&self) -> Result<()> {
        match self.find().await? {
            Some(sandbox) => self.api().await?.kill(&sandbox.id).await?,
            None => self.claim.check_gone()?,
        }
        self.claim.forget()
    }
}

impl Managed {
    async fn api(&self) -> Result<&Api> {
        let open = async || {
            let client = crate::web::client(self.api_origin.starts_with("https:"))?;
            Ok(Api {
                client,
                origin: self.api_origin.clone(),
                key: self.key.clone(),
                timeout: self.config.request_timeout_seconds.duration(),
            })
        };
        self.api.get_or_try_init(open).await
    }

    /// The seconds to give a sandbox that starts now, or one that is `running`.
    fn next_life(&self, running: Option<&Sandbox>) -> u32 {
        let age = running.and_then(|it| it.start().ok()?.elapsed().ok()).unwrap_or_default();
        let left = self.claim.options.ttl.map_or(u64::MAX, |ttl| ttl.saturating_sub(age).as_secs());
        left.try_into().unwrap_or(u32::MAX).clamp(1, self.config.timeout_seconds)
    }

    /// By the saved id, and then by metadata.
    async fn find(&self) -> Result<Option<Sandbox>> {
        let (api, saved) = (self.api().await?, self.claim.saved()?);
        *self.claim.site.lock() = Some(api.name());
        let mut found = match &saved {
            Some((id, _)) => api.inspect(id).await?,
            None => None,
        };
        if found.is_none() && (saved.is_none() || !self.claim.options.is_external) {
            let claimants =
                api.sandboxes(Some((METADATA[0], &self.claim.own.environment_id))).await?;
            found = match &*Vec::from_iter(claimants.into_iter().map(|it| it.id)) {
                [] => None,
                [id] if crate::envelope::is_name(id) => api.inspect(id).await?,
                ids => {
                    return Err(Error::conflict(format_args!(
                        "the sandboxes {ids:?} all claim this environment; kill all but one"
                    )));
                }
            };
        }
        if let Some(Sandbox { id, metadata, .. }) = &found {
            self.claim.adopt(id, METADATA.map(|key| metadata.as_ref()?.get(key)))?;
        }
        Ok(found)
    }

    async fn create(&self) -> Result<Sandbox> {
        let (api, config, marks) = (self.api().await?, &self.config, &self.claim.own);
        self.claim.options.report(Progress::Creating);
        let mut metadata = json!(Stamp::labels_for(&self.claim.options));
        settings::merge(
            &mut metadata,
            json!({ METADATA[0]: marks.environment_id, METADATA[1]: marks.fingerprint }),
        );
        let creating = api.create(json!({
            "templateID": config.template,
            "timeout": self.next_life(None),
            "metadata": metadata,
            "envVars": config.environment,
            "allow_internet_access": config.allow_internet_access,
            "autoPause": self.claim.options.lease.is_none(),
            "autoResume": { "enabled": false },
        }));
        let doubt = match creating.await {
            Ok(sandbox) => return self.claim.adopt_created(&sandbox.id).map(|()| sandbox),
            Err(error) if error.certainty() == Certainty::Unknown => error,
            Err(error) => return Err(error),
        };
        claim::look_again(doubt.within("a sandbox may have been created"), || self.find()).await
    }
}
