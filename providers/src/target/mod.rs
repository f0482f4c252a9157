//! From what `eip --on` takes to a Session that mends itself.

mod advice;
mod daemon;
mod detached;
mod hatch;
mod hiding;
#[cfg(feature = "hub")]
mod hub;
mod lasting;
mod local;
mod setup;
mod throwaway;

use std::sync::{Arc, Weak};
use std::time::Duration;

use eip_spec::Method;
use envd_client::tools::Reply;
use envd_client::{Entry, Forward, MendingSession, Session};
use futures_util::future::join_all;
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use self::daemon::Daemon;
pub use self::detached::Detached;
use self::lasting::Lasting;
pub use self::local::Local;
pub use self::setup::Setup;
pub use self::throwaway::Image;
use self::throwaway::Throwaway;
use crate::{
    Access, Arrival, Catalog, Entered, Environment, Error, Named, Options, Place, Result, Spec,
    State, Store,
};

/// A daemon takes up to five seconds to end a Session's commands.
const CLOSE_PATIENCE: Duration = Duration::from_secs(6);
const KEEP_ALIVE_RETRY: Duration = Duration::from_secs(20);

/// A place to work in, as a person names it.
///
/// ```
/// use eip_providers::{Access, Target};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
///
/// let target = Target::new("local", Access::default())?;
/// let session = target.enter().await?.session();
/// assert!(session.command("true").status().await?.success());
/// target.close().await;
/// # Ok(()) }
/// ```
pub struct Target(Arc<Shared>);

struct Shared {
    kind: Kind,
    access: Access,
    stay: Mutex<Option<Stay>>,
    /// Dropping the guard stops an entry that would mend the Session.
    session: Mutex<Option<(MendingSession, DropGuard)>>,
}

enum Kind {
    Local(Local),
    Named(Box<Named>),
    Throwaway(Box<Throwaway>),
    Lasting(Box<Lasting>),
    /// The two halves of `container:NAME` or `pod:NAME`.
    Borrowed(String, String),
    Ssh(Spec),
    Daemon(Daemon),
    #[cfg(feature = "hub")]
    OnHub(String),
}

/// The latest entry.
struct Stay {
    entered: Arc<Entered>,
    /// As it was then.
    state: Option<State>,
    /// Sessions of other users, for the sake of their commands.
    kept: Vec<Session>,
    /// Keeps a sandbox from expiring under a long command.
    _keeping_alive: AbortOnDropHandle<()>,
}

impl Stay {
    /// Another program may have made the target anew. One difference alone is no proof: a module
    /// may rewrite its state, and a daemon on stdio has a new id at each start.
    fn is_elsewhere_than(&self, other: &Self) -> bool {
        self.state != other.state
            && self.entered.session().device().id() != other.entered.session().device().id()
    }
}

impl Target {
    /// Takes `local`, a name, `docker:IMAGE`, `container:NAME`, `pod:NAME`, `ssh://HOST`, `hub:NAME`, an
    /// `http(s)://` URL, `stdio:PROGRAM ARGS` or `listen:ADDRESS`. It reads manifests, and starts nothing.
    pub fn new(on: &str, access: Access) -> Result<Self> {
        let kind = match on.split_once(':') {
            None if on == "local" => Kind::Local(Local::default()),
            None => Kind::Named(Store::for_user()?.named(on, &access)?.into()),
            Some(("docker", name)) => return Self::image(Image::new(name), access),
            Some((kind @ ("container" | "pod"), name)) => Kind::Borrowed(kind.into(), name.into()),
            Some(("ssh", _)) => Kind::Ssh(Spec::new("command", json!({ "ssh": on }))?),
            #[cfg(feature = "hub")]
            Some(("hub", name)) => Kind::OnHub(name.into()),
            Some(("http" | "https", _)) => Kind::Daemon(Daemon::Http(on.into())),
            Some(("stdio", line)) => Kind::Daemon(Daemon::stdio(line)?),
            Some(("listen", address)) => Kind::Daemon(Daemon::Dialling(address.into())),
            Some(_) => {
                return Err(Error::spec(
                    "--on must be local, a name, docker:IMAGE, container:NAME, pod:NAME, ssh://HOST, hub:NAME, \
                     an http(s):// URL, \"stdio:PROGRAM ARGS\" or listen:ADDR",
                ));
            }
        };
        Self::of(kind, access)
    }

    /// This machine, perhaps behind a boundary.
    pub fn local(local: Local, access: Access) -> Result<Self> {
        Self::of(Kind::Local(local), access)
    }

    /// A new container, which goes when it is closed.
    pub fn image(image: Image, access: Access) -> Result<Self> {
        Self::of(Kind::Throwaway(Throwaway::new(&image)?.into()), access)
    }

    /// The target that a spec and its options describe. It outlives this, until it is destroyed.
    ///
    /// Only the first entry creates it: one that has gone since is an error of the category `Missing`.
    pub fn lasting(spec: Spec, options: Options, access: Access) -> Result<Self> {
        Self::of(Kind::Lasting(Lasting::new(spec, options, &access)?.into()), access)
    }

    fn of(kind: Kind, access: Access) -> Result<Self> {
        let is_changed = access.overrides.image.is_some() || access.overrides.url.is_some();
        if is_changed && !matches!(kind, Kind::Named(_)) {
            return Err(Error::spec("--image and --url are for a named environment"));
        }
        Ok(Self(Arc::new(Shared { kind, access, stay: None.into(), session: None.into() })))
    }

    /// Markdown that a named environment or a sandbox has for a model. Other targets have none.
    pub fn docs(&self) -> String {
        match &self.0.kind {
            Kind::Named(named) => named.definition().docs(),
            Kind::Local(local) => local.docs(),
            _ => String::new(),
        }
    }

    /// The runtimes that a named environment declares.
    #[cfg(feature = "runtimes")]
    pub fn runtimes(&self) -> Vec<envd_client::tools::Runtime> {
        match &self.0.kind {
            Kind::Named(named) => named.definition().runtimes(),
            _ => Vec::new(),
        }
    }

    /// If a boundary is the likely cause of a complaint that a command has printed, the flag that would lift it.
    pub fn advice(&self, printed: &str) -> Option<String> {
        match &self.0.kind {
            Kind::Local(local) => local.advice(printed),
            Kind::Throwaway(_) => advice::on_guards(printed),
            _ => None,
        }
    }

    /// What its gateway has blocked or failed to reach since the last call, each with what would allow it.
    pub async fn notices(&self) -> Vec<String> {
        let entered = self.0.stay.lock().as_ref().map(|stay| stay.entered.clone());
        let Some(entered) = entered else { return Vec::new() };
        entered.notices().await
    }

    /// As [`Session::forward`]. A sandbox has a loopback of its own, so there it leads to any that is
    /// running in the same folder.
    pub async fn forward(
        &self,
        session: &Session,
        local: u16,
        remote: u16,
    ) -> envd_client::Result<Forward> {
        match &self.0.kind {
            Kind::Local(sandbox) if sandbox.has_gateway() => {
                hatch::forward(sandbox, local, remote).await
            }
            _ => session.forward(local, remote).await,
        }
    }

    /// Adds that advice, and those notices, to what a tool has replied.
    pub async fn advise(&self, reply: &mut Reply) {
        for notice in self.notices().await {
            reply.text += &format!("\n[To the user: {notice}]");
        }
        // A pipeline exits with 0 whatever has failed in it.
        if (reply.is_error || reply.exit_code.is_some())
            && let Some(advice) = self.advice(&reply.text)
        {
            reply.text += &format!("\n[To the user: {advice}]");
        }
    }

    /// Whether the place itself goes when it is closed.
    pub fn is_throwaway(&self) -> bool {
        matches!(self.0.kind, Kind::Throwaway(_))
    }

    /// Opens a Session. When that is lost, what it gives can enter again, for as long as `self` exists.
    ///
    /// A target has one Session at a time: a second call closes the first. Call [`Target::close`]
    /// afterwards, even if this fails or is dropped.
    pub async fn enter(&self) -> Result<MendingSession> {
        let mut session = MendingSession::from(self.0.enter().await?.session);
        let closed = CancellationToken::new();
        // To a daemon that someone else runs, the client connects again by itself.
        if !matches!(self.0.kind, Kind::Daemon(Daemon::Http(_) | Daemon::Dialling(_))) {
            let (shared, closed) = (Arc::downgrade(&self.0), closed.clone());
            session = session.entering_with(move || enter_again(shared.clone(), closed.clone()));
        }
        *self.0.session.lock() = Some((session.clone(), closed.drop_guard()));
        Ok(session)
    }

    /// Opens one more Session, as [`Entered::session_as`] does. Pass it to [`Target::keep`] or
    /// [`Target::let_go`] afterwards, or its commands end when it is dropped.
    pub async fn session_as(&self, user: &str) -> envd_client::Result<Session> {
        let entered = self.0.stay.lock().as_ref().map(|stay| stay.entered.clone());
        let left = || envd_client::Error::Connection("the target was closed".into());
        entered.ok_or_else(left)?.session_as(user).await
    }

    /// Keeps such a Session for as long as it has a live command, and until the target is closed.
    pub async fn keep(&self, session: Session) {
        let earlier = self.0.stay.lock().as_ref().map(|stay| stay.kept.clone()).unwrap_or_default();
        let are_live = join_all(earlier.iter().map(Session::has_live_commands)).await;
        let finished =
            earlier.iter().zip(are_live).filter(|(_, is_live)| matches!(is_live, Ok(false)));
        let finished: Vec<_> = finished.map(|(session, _)| session.id()).collect();
        if let Some(Stay { kept, .. }) = &mut *self.0.stay.lock() {
            kept.retain(|session| !finished.contains(&session.id()));
            kept.push(session);
        }
    }

    /// Closes such a Session, or keeps it if a command has left something running.
    pub async fn let_go(&self, session: Session) {
        match session.has_live_commands().await {
            Ok(true) => self.keep(session).await,
            _ => close(&session).await,
        }
    }

    /// Which target it has, to save. Not every provider has a state.
    pub fn state(&self) -> Option<State> {
        match &self.0.kind {
            Kind::Lasting(lasting) => lasting.state(),
            _ => self.0.stay.lock().as_ref()?.entered.state(),
        }
    }

    /// Closes it, and stops the place. That keeps its files, and the next entry resumes it.
    pub async fn stop(&self) -> Result<()> {
        let stopping = match &self.0.kind {
            Kind::Named(named) => named.stop().boxed(),
            Kind::Lasting(lasting) => async { lasting.environment()?.stop().await }.boxed(),
            _ => return Err(not_managed("stopped")),
        };
        self.leave().await;
        stopping.await
    }

    /// Closes it, and removes the place with all that is in it.
    pub async fn destroy(&self) -> Result<()> {
        let destroying = match &self.0.kind {
            Kind::Named(named) => named.destroy().map_ok(drop).boxed(),
            Kind::Lasting(lasting) => async { lasting.environment()?.destroy().await }.boxed(),
            Kind::Throwaway(throwaway) => throwaway.remove().boxed(),
            _ => return Err(not_managed("destroyed")),
        };
        self.leave().await;
        destroying.await
    }

    /// Lets the commands that are running outlive [`Target::close`], on a daemon that does so too.
    pub async fn park(&self) -> envd_client::Result<()> {
        let own = self.0.session.lock().as_ref().map(|(mending, _)| mending.session());
        let kept = self.0.stay.lock().as_ref().map(|stay| stay.kept.clone());
        for session in own.into_iter().chain(kept.into_iter().flatten()) {
            if session.device().offers(Method::XSessionPark).await?
                && session.has_live_commands().await?
            {
                session.park().await?;
            }
        }
        Ok(())
    }

    /// Ends all that was started and not detached, and removes a throw-away. What fails is logged.
    pub async fn close(&self) {
        self.leave().await;
        if let Kind::Throwaway(throwaway) = &self.0.kind
            && let Err(error) = throwaway.remove().await
        {
            tracing::warn!("{error}");
        }
    }

    /// The first half of [`Target::close`], which waits for the daemon. It may be dropped.
    pub async fn leave(&self) {
        let session = self.0.session.lock().take().map(|(mending, _)| mending.session());
        let stay = self.0.stay.lock().take();
        let sessions = session.iter().chain(stay.iter().flat_map(|stay| &stay.kept));
        let open: Vec<_> = sessions.filter(|session| !session.is_detached()).map(close).collect();
        join_all(open).await;
        if let Some(Stay { entered, .. }) = stay
            && let Err(error) = entered.close_shared().await
        {
            tracing::warn!("{error}");
        }
    }
}

fn not_managed(how: &str) -> Error {
    Error::unsupported(format_args!(
        "this target cannot be {how}: that takes a named environment, or one with an id"
    ))
}

async fn close(session: &Session) {
    match tokio::time::timeout(CLOSE_PATIENCE, session.close()).await {
        Ok(Err(error @ envd_client::Error::Remote(_))) => tracing::warn!("{error}"),
        Ok(Ok(())) => {}
        // A lost daemon has been reported by whatever lost it.
        _ => tracing::debug!("the daemon did not answer the close, so the Session will expire"),
    }
}

async fn enter_again(
    shared: Weak<Shared>,
    closed: CancellationToken,
) -> envd_client::Result<Entry> {
    let entering = async { Some(shared.upgrade()?.enter().await) };
    let unreached = envd_client::Error::Connection;
    let entry = closed.run_until_cancelled(entering).await.flatten();
    entry
        .ok_or_else(|| unreached("the target was closed".into()))?
        .map_err(|error| unreached(error.to_string()))
}

async fn keep_alive(entered: Arc<Entered>) {
    let Err(error) = entered.stay_alive().await;
    if error.code() == "provider_ttl_reached" {
        return;
    }
    tracing::warn!("the environment may expire: {error}");
    loop {
        tokio::time::sleep(KEEP_ALIVE_RETRY).await;
        let Err(error) = entered.stay_alive().await;
        tracing::debug!(code = error.code(), "cannot keep the environment alive");
    }
}

impl Shared {
    async fn enter(&self) -> Result<Entry> {
        let entered = Arc::new(match &self.kind {
            Kind::Named(named) => named.enter().await?,
            Kind::Throwaway(throwaway) => throwaway.enter(&self.access).await?,
            Kind::Lasting(lasting) => lasting.enter().await?,
            Kind::Borrowed(kind, name) => {
                let options = options(&self.access, kind);
                let place = crate::builtin::borrowed(kind, name, &options)?;
                Environment::new(kind, place, options).enter().await?
            }
            Kind::Ssh(spec) => {
                Catalog::builtin().environment(spec, options(&self.access, "ssh"))?.enter().await?
            }
            Kind::Local(local) => self.enter_place("local", local.clone()).await?,
            #[cfg(feature = "hub")]
            Kind::OnHub(name) => {
                self.enter_place("hub", hub::OnHub(name.clone(), self.access.clone())).await?
            }
            Kind::Daemon(daemon) => {
                self.enter_place("daemon", daemon.clone().with(self.access.clone())).await?
            }
        });
        let session = entered.session().clone();
        session.end_with_host();
        let keeping_alive = AbortOnDropHandle::new(tokio::spawn(keep_alive(entered.clone())));
        let state = entered.state();
        let stay = Stay { state, entered, kept: Vec::new(), _keeping_alive: keeping_alive };
        let mut latest = self.stay.lock();
        let has_lost_files = matches!(stay.entered.arrival(), Arrival::Created | Arrival::Replaced)
            || latest.as_ref().is_some_and(|last| last.is_elsewhere_than(&stay));
        // Dropping the last one lets go of it in the background.
        *latest = Some(stay);
        Ok(Entry { session, has_lost_files })
    }

    async fn enter_place(&self, name: &str, place: impl Place) -> Result<Entered> {
        Environment::new(name, Box::new(place), options(&self.access, name)).enter().await
    }
}

fn options(access: &Access, environment_id: &str) -> Options {
    let mut options = Options::new(environment_id);
    options.variables = access.overrides.variables.clone();
    options.start_timeout = access.overrides.start_timeout;
    options.standby = access.standby.clone();
    options
}

impl std::fmt::Debug for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Target").finish_non_exhaustive()
    }
}
