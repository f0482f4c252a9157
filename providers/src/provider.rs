//! What a provider implements.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use envd_client::{Device, Session};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Options, Result, Site, Spec, Status};

/// A kind of place. None of its methods does I/O.
pub trait Provider: Send + Sync + 'static {
    /// The keys that specs know it by. The first is its name.
    fn keys(&self) -> Vec<&str>;

    /// The JSON Schema of its configuration.
    fn schema(&self) -> Value;

    /// Checks a spec's configuration.
    fn validate(&self, spec: &Spec) -> Result<()>;

    /// Whether it is given [secrets](Options::set_secret). Only a module is.
    fn takes_secrets(&self) -> bool {
        false
    }

    /// What it does, as a person who is asked to trust a manifest is told. The default is the gravest.
    fn role(&self) -> Role {
        Role::RunsHere
    }

    /// The variable that a named environment's credential is read from, if it has no token file.
    fn credential_variable(&self) -> Option<&str> {
        None
    }

    /// Checks the options, and binds them to a spec that has been validated.
    fn place(&self, spec: &Spec, options: Options) -> Result<Box<dyn Place>>;
}

/// How a provider comes by its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It runs programs on this machine.
    RunsHere,
    /// It makes a container or a sandbox, and runs code there.
    RunsElsewhere,
    /// It connects to a sandbox that someone else manages.
    Connects,
    /// It connects to a daemon that listens, whose Device the state names.
    CallsDaemon,
    /// It waits for a daemon to dial `backend.listen`, whose Device the state names.
    AwaitsDaemon,
}

/// The lifecycle of one environment's target.
#[async_trait]
pub trait Place: Send + Sync + 'static {
    /// Finds, creates or resumes the target, and opens a Session in it.
    async fn connect(&self) -> Result<Connection>;

    /// Looks at the target, and changes nothing but the state.
    async fn reconcile(&self) -> Result<Status> {
        Err(Error::unsupported("this provider only connects, and cannot tell a target's status"))
    }

    /// Stops the target so that it can be resumed. One that is stopped or absent is left so.
    async fn stop(&self) -> Result<()> {
        Err(Error::unsupported("this provider cannot stop its target"))
    }

    /// Makes the target last for at least `_span`, and gives its expiry if it has one.
    async fn keep_alive(&self, _span: Duration) -> Result<Option<SystemTime>> {
        Ok(None)
    }

    /// The most that [`Place::keep_alive`] can give at a time, if there is such a limit.
    fn lifetime(&self) -> Option<Duration> {
        None
    }

    /// The backend, if it can list what we have created there.
    async fn site(&self) -> Result<Option<Arc<dyn Site>>> {
        Ok(None)
    }

    /// Removes the target, if it is this environment's, and clears the state.
    async fn destroy(&self) -> Result<()> {
        Err(Error::unsupported("this provider only connects, and cannot destroy its target"))
    }
}

/// How an entry came by its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Arrival {
    /// It was there.
    Found,
    /// It was stopped, and has been started.
    Resumed,
    /// It is new.
    Created,
    /// The one in the state was gone, with all that it held, or a Pod's container has restarted.
    Replaced,
}

/// Reaches a second daemon in the same place, which runs as root.
pub(crate) type AsRoot = Arc<dyn Fn() -> BoxFuture<'static, Result<Device>> + Send + Sync>;

/// A gateway in this process, which serves a guest through its Session.
#[async_trait]
pub(crate) trait Outside: Send + Sync {
    /// Gives a Session's commands the sentinels, and the variables that make them trust it.
    fn introduce(&self, session: &Session);

    /// What it has told since that cursor, and the next one.
    async fn notices(&self, cursor: u64) -> (Vec<String>, u64);

    /// Makes way for another host's.
    async fn close(&self);
}

/// An open Session, and what closing it involves.
pub struct Connection {
    pub(crate) session: Session,
    pub(crate) arrival: Arrival,
    /// What a replacement has cost, where that is not every file.
    pub(crate) loss: Option<String>,
    pub(crate) parks: bool,
    pub(crate) shares_device: bool,
    /// Whether the daemon itself gives commands [`Options::variables`].
    pub(crate) has_variables: bool,
    /// Whether the daemon is in this process, so that its warnings are in our log.
    pub(crate) shares_log: bool,
    pub(crate) as_root: Option<AsRoot>,
    pub(crate) outside: Option<Arc<dyn Outside>>,
    pub(crate) wind_up: Option<BoxFuture<'static, Result<()>>>,
}

impl Connection {
    /// Closing it closes the Session, and then its Device's connection.
    pub fn new(session: Session) -> Self {
        Self {
            session,
            arrival: Arrival::Found,
            loss: None,
            parks: false,
            shares_device: false,
            has_variables: false,
            shares_log: false,
            as_root: None,
            outside: None,
            wind_up: None,
        }
    }

    /// Says how the target was come by.
    #[must_use]
    pub fn arrived(self, arrival: Arrival) -> Self {
        Self { arrival, ..self }
    }

    /// Has closing park a Session that has live commands.
    #[must_use]
    pub fn keeping_commands(self) -> Self {
        Self { parks: true, ..self }
    }

    /// For a backend that can start a program as root, whoever the place's own user is.
    pub(crate) fn with_root<F>(self, reach: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Device>> + Send + 'static,
    {
        Self { as_root: Some(Arc::new(move || Box::pin(reach()))), ..self }
    }

    /// Has closing end with `wind_up`.
    #[must_use]
    pub fn then(self, wind_up: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        Self { wind_up: Some(Box::pin(wind_up)), ..self }
    }

    /// The Session, for set-up that needs one.
    pub fn session(&self) -> &Session {
        &self.session
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Connection").field("session", &self.session).finish_non_exhaustive()
    }
}
