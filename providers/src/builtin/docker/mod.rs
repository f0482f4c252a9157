//! `docker`: a container for each environment.

mod blueprint;
mod borrowed;
mod build;
mod checkouts;
mod client_files;
mod config;
mod container;
mod ending;
mod endpoint;
mod engine;
mod gateway;
mod init;
mod lease;
mod pull;
mod site;
mod standby;
mod stock;
mod transport;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bollard::models::{ContainerCreateBody, ContainerStateStatusEnum as Phase, ImageInspect};
use bollard::query_parameters::{CreateContainerOptions, StopContainerOptions};
use serde_json::Value;

pub(crate) use self::borrowed::BorrowedContainer;
use self::checkouts::Checkouts;
use self::config::Config;
use self::container::Container;
use self::endpoint::Backend;
use self::engine::{Attempt, Engine, status_of};
use self::init::Marks;
pub use self::standby::stand_by;
use self::stock::Stock;
use crate::claim::{self, Claim};
use crate::site::Stamp;
use crate::{
    Arrival, Certainty, Connection, Error, Options, Place, Progress, Provider, Result, Role, Site,
    Spec, Status, guest, settings,
};

const LABELS: [&str; 2] = ["a13n.environment", "a13n.configuration"];

pub(crate) struct Docker;

struct Managed {
    config: Config,
    claim: Claim,
    backend: Backend,
}

impl Provider for Docker {
    fn keys(&self) -> Vec<&str> {
        vec!["docker"]
    }

    fn role(&self) -> Role {
        Role::RunsElsewhere
    }

    fn schema(&self) -> Value {
        settings::schema::<Config>()
    }

    fn validate(&self, spec: &Spec) -> Result<()> {
        Config::read(spec).map(drop)
    }

    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>> {
        let config = Config::read(spec)?;
        let backend = settings::backend(&options)?;
        let claim = Claim::new(spec.provider_key(), "container_id", config.fingerprint(), options)?;
        Ok(Box::new(Managed { config, claim, backend }))
    }
}

#[async_trait]
impl Place for Managed {
    async fn connect(&self) -> Result<Connection> {
        self.claim.check_unchanged()?;
        let gateway = match &self.config.egress {
            Some(egress) => Some(gateway::prepare(egress).await?),
            None => None,
        };
        let engine = self.engine().await?;
        let checkouts =
            Checkouts::hold(&self.config, &engine, self.claim.options.lease.is_none()).await?;
        let (mut container, mut arrival) = match self.find_settled(&engine).await? {
            Some(container) => {
                build::warn_if_outdated(&self.config, &engine, &container.image).await;
                (container, Arrival::Found)
            }
            None => {
                let arrival = self.claim.may_create()?;
                (self.create(&engine, checkouts.as_ref()).await?, arrival)
            }
        };
        self.claim.check_unchanged()?;
        // An image that has been removed has not changed.
        if self.claim.options.watches_image()
            && let Ok(ImageInspect { id: Some(digest), .. }) =
                engine.inspect_image(self.config.image()).await
        {
            self.claim.options.saw_image(self.config.image(), &digest);
        }
        if container.phase != Phase::RUNNING {
            self.claim.may_start()?;
        }
        let program = if container.phase == Phase::CREATED {
            if let Some(checkouts) = checkouts.as_ref().filter(|_| self.config.user.is_none()) {
                container.enrol(checkouts.user).await?;
            }
            container.furnish().await?
        } else {
            container.install().await?
        };
        let started = match container.phase {
            Phase::RUNNING => Ok(()),
            Phase::PAUSED => engine.unpause_container(&container.id).await,
            _ => engine.start_container(&container.id, None).await,
        };
        started.map_err(|cause| engine.failed(Attempt::Change, "start the container", cause))?;
        if arrival == Arrival::Found && container.phase != Phase::RUNNING {
            arrival =
                if container.phase == Phase::CREATED { Arrival::Created } else { Arrival::Resumed };
        }
        if let Some(held) = &self.claim.options.lease {
            lease::hold(held, container.clone(), program.clone());
        }
        container.use_standby(self.claim.options.standby.as_deref()).await?;
        let marks = Marks::of(&container).await?;
        let image = match self.config.needs_images_settings() {
            true => {
                engine
                    .inspect_image(&container.image)
                    .await
                    .map_err(|cause| engine.failed(Attempt::Look, "inspect the image", cause))?
                    .config
            }
            false => None,
        };
        let mut settings = self.config.daemon_settings(image.unwrap_or_default());
        if marks.are_its_own {
            // An id that the daemon kept in a file would be copied by `docker commit`.
            settings["device_id"] = format!("device-{:.32}", container.id).into();
        }
        let former = (!marks.are_its_own).then(|| self.config.former_daemon_settings());
        let open = async || {
            guest::open(
                guest::resident(
                    container.clone(),
                    program.clone(),
                    settings.clone(),
                    former.clone(),
                )
                .await?,
            )
            .await
        };
        let mut connection = open().await?;
        if let Some(checkouts) = &checkouts {
            if checkouts.missing(connection.session()).await?.is_some() {
                checkouts::restart(&container).await?;
                connection = open().await?;
            }
            if let Some(path) = checkouts.missing(connection.session()).await? {
                return Err(Error::conflict(format_args!(
                    "{path:?} has appeared since the container was made, and cannot be guarded in it; make it anew with `eip env up NAME --replace`"
                )));
            }
            checkouts.introduce_user(connection.session()).await;
        }
        let user = &connection.session().descriptor().boundary.identity;
        if arrival == Arrival::Resumed && user.as_ref().is_some_and(|user| user.uid != 0) {
            container.tidy(&program).await;
        }
        if let Some(gateway) = gateway {
            connection.outside = Some(gateway.serve(connection.session()).await?);
        }
        let watching = checkouts.map(|checkouts| checkouts.watch(container.clone()));
        init::once(&container, &marks, connection.session(), &self.config, &self.claim.options)
            .await?;
        container.leave_standby(program.clone()).await;
        let connection = connection.with_root(move || {
            guest::resident(container.as_root(), program.clone(), settings.clone(), None)
        });
        Ok(watching.into_iter().fold(connection.arrived(arrival), Connection::then))
    }

    async fn reconcile(&self) -> Result<Status> {
        Ok(match self.find(&self.engine().await?).await? {
            Some(container) if container.phase == Phase::RUNNING => Status::Running,
            Some(_) => Status::Stopped,
            None => Status::Absent,
        })
    }

    async fn stop(&self) -> Result<()> {
        let engine = self.engine().await?;
        let Some(container) = self.find(&engine).await? else { return Ok(()) };
        let grace = self.config.stop_grace_seconds;
        let patient =
            (*engine).clone().with_timeout(engine.timeout() + Duration::from_secs(grace.into()));
        let options = StopContainerOptions { t: Some(grace.into()), ..Default::default() };
        match patient.stop_container(&container.id, Some(options)).await {
            Err(cause) if status_of(&cause) != Some(404) => {
                Err(engine.failed(Attempt::Change, "stop the container", cause))
            }
            _ => Ok(()),
        }
    }

    async fn site(&self) -> Result<Option<Arc<dyn Site>>> {
        Ok(Some(Arc::new(self.engine().await?)))
    }

    async fn destroy(&self) -> Result<()> {
        let engine = self.engine().await?;
        if let Some(container) = self.find(&engine).await? {
            engine.remove_whole(&container.id).await?;
        } else if self.claim.saved()?.is_none() {
            self.refuse_if_there_are_namesakes(&engine).await?;
        } else {
            self.claim.check_gone()?;
        }
        self.claim.forget()
    }
}

impl Managed {
    async fn engine(&self) -> Result<Engine> {
        let timeout = Duration::from_secs(self.config.request_timeout_seconds.into());
        let mut engine = Engine::connect(&self.backend, timeout).await;
        let has = async |engine: &Result<Engine>, id: &str| match engine {
            Ok(engine) => engine.inspect_container(id, None).await.is_ok(),
            Err(_) => false,
        };
        // The container may be older than the choice of that context, whose engine may be down.
        if let Some((id, _)) = self.claim.saved()?
            && self.backend.follows_a_context()
            && !has(&engine, &id).await
        {
            let usual = Engine::connect(&Backend::usual(), timeout).await;
            if has(&usual, &id).await {
                engine = usual;
            }
        }
        let engine = engine?;
        *self.claim.site.lock() = Some(format!("Docker at {}", engine.endpoint().host));
        Ok(engine)
    }

    fn name(&self) -> String {
        container_name(&self.claim.own.environment_id)
    }

    /// By the saved id, and then by name.
    async fn find(&self, engine: &Engine) -> Result<Option<Container>> {
        let saved = self.claim.saved()?.map(|(id, _)| id);
        let by_name = (saved.is_none() || !self.claim.options.is_external).then(|| self.name());
        for name in saved.into_iter().chain(by_name) {
            let found = match engine.inspect_container(&name, None).await {
                Err(cause) if status_of(&cause) == Some(404) => continue,
                found => found.map_err(|cause| {
                    engine.failed(Attempt::Look, "inspect the container", cause)
                })?,
            };
            let (id, labels) = (
                found.id.unwrap_or_default(),
                found.config.and_then(|config| config.labels).unwrap_or_default(),
            );
            self.claim
                .adopt(&id, LABELS.map(|label| labels.get(label)))
                .map_err(|error| error.within(format_args!("container {name:.64}")))?;
            let phase = found.state.and_then(|state| state.status).unwrap_or(Phase::EMPTY);
            let mut container =
                Container::new(engine.clone(), id, found.image.unwrap_or_default(), phase);
            let stock = Stock::holding(found.path.as_deref().unwrap_or_default()).await;
            container.mounted_program = stock.map(Stock::program);
            return Ok(Some(container));
        }
        Ok(None)
    }

    /// Waits a while for a container that is on its way out. So is a throw-away that has exited, unless
    /// it is being restarted.
    async fn find_settled(&self, engine: &Engine) -> Result<Option<Container>> {
        let is_leaving = |phase| {
            phase == Phase::REMOVING || phase == Phase::EXITED && self.claim.options.lease.is_some()
        };
        for _ in 0..100 {
            match self.find(engine).await? {
                Some(container) if is_leaving(container.phase) => {
                    tokio::time::sleep(Duration::from_millis(100)).await
                }
                settled => return Ok(settled),
            }
        }
        self.find(engine).await
    }

    /// A named environment's id ends in a hash of the machine and the state folder. So its container
    /// has another id if one of those has changed. Such a container may also be another user's.
    async fn refuse_if_there_are_namesakes(&self, engine: &Engine) -> Result<()> {
        let Some(memory) = &self.claim.options.memory else { return Ok(()) };
        let own = &self.claim.own;
        let name_in = |id: &str| id.rsplit_once('-').map(|(name, _)| name.to_owned());
        let alike = engine.labelled(format!("{}={}", LABELS[1], own.fingerprint), None).await?;
        let namesakes: Vec<_> = alike
            .into_iter()
            .filter_map(|container| container.labels?.remove(LABELS[0]))
            .filter(|id| name_in(id) == name_in(&own.environment_id) && !memory.is_anothers(id))
            .map(|id| container_name(&id))
            .collect();
        if namesakes.is_empty() {
            return Ok(());
        }
        Err(Error::conflict(format_args!(
            "it has no saved state, and nothing was destroyed; a container of this name and configuration was made by \
             another user, machine or state folder; if it is yours, run `docker rm -fv {}`",
            namesakes.join(" ")
        )))
    }

    async fn create(&self, engine: &Engine, checkouts: Option<&Checkouts>) -> Result<Container> {
        self.check_that_it_can_end()?;
        build::run(&self.config, engine, &self.claim.options).await?;
        let image = pull::image(engine, &self.config, &self.claim.options).await?;
        guest::check_architecture(image.architecture.as_deref().unwrap_or_default()).await?;
        let images_user = image.config.and_then(|config| config.user);
        let body = self.blueprint(engine, &image.id.unwrap_or_default(), checkouts)?;
        self.claim.options.report(Progress::Creating);
        if self.claim.options.lease.is_some() {
            tokio::spawn(lease::sweep(engine.clone()));
            if let Some(mut container) = self.create_with_stock(engine, body.clone()).await? {
                let is_root = body.user.or(images_user).is_none_or(|user| user.is_empty());
                container.furnishes_itself = is_root && self.config.init_script.is_none();
                return Ok(container);
            }
        }
        self.create_from(engine, body).await
    }

    /// Gives none, and leaves none, if the volume cannot be used just now.
    async fn create_with_stock(
        &self,
        engine: &Engine,
        body: ContainerCreateBody,
    ) -> Result<Option<Container>> {
        let stock = Stock::of_this_build().await?;
        let mut container = match self.create_from(engine, stock.mounted_in(body, true)).await {
            // The engine may allow no volumes. If the fault is another, it shows again.
            Err(error) if error.certainty() != Certainty::Unknown => return Ok(None),
            created => created?,
        };
        // Another host has made it, and started it.
        if container.phase != Phase::CREATED {
            return Ok(Some(container));
        }
        let served = stock.serves(&container).await;
        if let Ok(true) = served {
            container.mounted_program = Some(stock.program());
            return Ok(Some(container));
        }
        tracing::debug!(?served, "the throw-away gets a daemon of its own");
        engine.remove_whole(&container.id).await?;
        self.claim.forget().map(|()| None)
    }

    async fn create_from(&self, engine: &Engine, body: ContainerCreateBody) -> Result<Container> {
        let image = body.image.clone().unwrap_or_default();
        let options = CreateContainerOptions { name: Some(self.name()), ..Default::default() };
        let cause = match engine.create_container(Some(options), body).await {
            Ok(created) => {
                self.claim.adopt_created(&created.id)?;
                return Ok(Container::new(engine.clone(), created.id, image, Phase::CREATED));
            }
            Err(cause) => cause,
        };
        let may_exist = matches!(status_of(&cause), None | Some(409 | 502..));
        let error = engine.failed(Attempt::Change, "create the container", cause);
        // The engine shows a container only once it is whole.
        if may_exist { claim::look_again(error, || self.find(engine)).await } else { Err(error) }
    }

    fn labels(&self) -> HashMap<String, String> {
        let marks = &self.claim.own;
        let own = [marks.environment_id.clone(), marks.fingerprint.clone()];
        let held = self.claim.options.lease.as_ref().map(|_| (lease::LABEL.into(), self.name()));
        LABELS
            .map(String::from)
            .into_iter()
            .zip(own)
            .chain(held)
            .chain(Stamp::labels_for(&self.claim.options))
            .collect()
    }
}

fn container_name(environment_id: &str) -> String {
    format!("a13n-{environment_id}")
}

fn unusable(why: impl std::fmt::Display) -> Error {
    Error::failure(format_args!("{why}; destroy the environment to start again"))
}
