//! What all calls share: taking arguments, and going on when the Session is lost.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use eip_settings::in_words;
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use serde_json::Value;

use super::arguments::{self, Arguments};
use super::budget::{MAX_BYTES, with_notes};
use super::{Answer, Failure, Reply, Tool, Workbench, check};
use crate::{Loss, MendingSession, Result, Session};

/// A bundle of tools, bound to an environment and a directory. Calls may overlap, and wait their turn
/// when the daemon is busy.
///
/// When its Session is lost, it opens another, and one reply says what went with the last.
pub struct Toolbox {
    session: MendingSession,
    tools: Vec<Tool>,
    state: Mutex<State>,
    /// Held while the bench is set up for another Session.
    turn: tokio::sync::Mutex<()>,
}

struct State {
    bench: Arc<Workbench>,
    /// A call that may still be running.
    doubt: Option<String>,
    /// What the model has yet to be told.
    news: Option<Loss>,
    /// Whether the files went with the Session before the bench's.
    has_lost_files: bool,
}

/// What a [`Toolbox`] does to suit its client.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Terms {
    /// A `bash` command that still runs after this long goes on as a job, and no call waits longer for
    /// one. Its input is then open, and [`Tool::FOR_JOBS`] are served too.
    pub yield_after: Option<Duration>,
    /// The most that one result holds, beside its notes. It is 51,200 by default, and at least 1,000.
    pub max_result_bytes: usize,
}

impl Default for Terms {
    fn default() -> Self {
        Self { yield_after: None, max_result_bytes: MAX_BYTES }
    }
}

impl Terms {
    /// The tools that are served when `asked` are asked for, in their usual order.
    pub fn tools(&self, asked: &[Tool]) -> Vec<Tool> {
        let yields = self.yield_after.is_some() && asked.contains(&Tool::Bash);
        let is_served =
            |tool: &Tool| asked.contains(tool) || yields && Tool::FOR_JOBS.contains(tool);
        Tool::KNOWN.iter().copied().filter(is_served).collect()
    }
}

impl Toolbox {
    /// Checks that the guest can serve `tools` in `directory`, and says what it lacks if it cannot.
    ///
    /// It takes a [`Session`], or a [`MendingSession`] that knows another way in.
    pub async fn open(
        session: impl Into<MendingSession>,
        directory: &str,
        tools: &[Tool],
    ) -> Result<Self> {
        Self::open_with(session, directory, tools, Terms::default()).await
    }

    /// Like [`Toolbox::open`], on other terms.
    pub async fn open_with(
        session: impl Into<MendingSession>,
        directory: &str,
        tools: &[Tool],
        mut terms: Terms,
    ) -> Result<Self> {
        let (session, tools) = (session.into(), terms.tools(tools));
        terms.max_result_bytes = terms.max_result_bytes.clamp(1000, 1 << 20);
        let bench = Workbench::open(session.session().queueing(), directory, &tools, terms).await?;
        check::is_folder(&bench.session, &bench.directory).await?;
        let state = State { bench: bench.into(), doubt: None, news: None, has_lost_files: false };
        Ok(Self { session, tools, state: state.into(), turn: ().into() })
    }

    /// Markdown that tells a model where it is: the system, the shell, the limits and the tools.
    pub fn instructions(&self) -> String {
        self.bench().instructions(&self.tools)
    }

    /// The tools that it serves.
    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    /// The latest Session, which is the one to close.
    pub fn session(&self) -> Session {
        self.session.session()
    }

    /// Names a call whose outcome is unknown and which may still be running. All others are refused
    /// until the environment can be reached, and that call has been ended.
    pub fn needs_recovery(&self) -> Option<String> {
        self.state.lock().doubt.clone()
    }

    /// Runs a tool. Dropping the future ends its command.
    pub async fn call(&self, name: &str, arguments: Value) -> Reply {
        let (answer, note) = match arguments::understand(&self.tools, name, arguments) {
            Ok((tool, Arguments { values, note })) => {
                let values = &values;
                #[cfg(feature = "checkpoints")]
                let run =
                    |bench: Arc<Workbench>| async move { bench.run_undoably(tool, values).await };
                #[cfg(not(feature = "checkpoints"))]
                let run = |bench: Arc<Workbench>| async move { bench.run(tool, values).await };
                (Box::pin(self.persist(tool, values, run)).await, note)
            }
            Err(why) => (Err(why.into()), None),
        };
        let reply = answer.unwrap_or_else(|failure| Reply::failure(failure.into_text()));
        Reply { text: with_notes(reply.text, note.into_iter().chain(self.take_news())), ..reply }
    }

    pub(super) fn take_news(&self) -> Option<String> {
        self.state.lock().news.take().map(|loss| loss.to_string())
    }

    /// Runs a call in the next Session if it found the last one gone, and had changed nothing. The text
    /// of its failure is all that there is to say.
    pub(super) async fn persist<T, F: Future<Output = Answer<T>>>(
        &self,
        tool: Tool,
        arguments: &Value,
        run: impl Fn(Arc<Workbench>) -> F,
    ) -> Answer<T> {
        let meant_for = self.bench();
        // These futures are large, and a debug build has a copy on the stack for each use.
        let attempt = || Box::pin(self.bench_for(tool, &meant_for).and_then(&run));
        let mut answer = attempt().await;
        if let Err(Failure::Unreached(_)) = answer {
            self.note(self.session.mend().await.map_err(unreached)?);
            if self.session().id() != meant_for.session.id() {
                answer = attempt().await;
            }
        }
        match answer {
            Err(Failure::Unreached(error)) => Err(unreached(error)),
            Err(Failure::Doubt(cause)) => {
                Err(Failure::Doubt(self.doubt(tool, arguments, &cause).await))
            }
            settled => settled,
        }
    }

    async fn bench_for(&self, tool: Tool, meant_for: &Arc<Workbench>) -> Answer<Arc<Workbench>> {
        let bench = self.prepare().await?;
        let is_out_of_date = {
            let state = self.state.lock();
            let is_unaware = state.news.is_some() || !Arc::ptr_eq(&bench, meant_for);
            let counts_on_the_past =
                tool.needs_its_session() || state.has_lost_files && !tool.is_read_only();
            is_unaware && counts_on_the_past
        };
        if is_out_of_date {
            let why = "This call was not run, because what it may count on is gone. Send it again if \
                       it is still right.";
            return Err(why.into());
        }
        Ok(bench)
    }

    /// Gives a bench on the latest Session, in which no call is in doubt.
    async fn prepare(&self) -> Answer<Arc<Workbench>> {
        let _turn = self.turn.lock().await;
        if let Some(call) = self.needs_recovery() {
            let loss = self.session.start_afresh().await.map_err(|error| {
                format!(
                    "The environment needs recovery: it is unknown what became of `{call}`, which may \
                     still be running, and the environment cannot be reached ({}). No call is run until \
                     it can be.",
                    in_words(error)
                )
            })?;
            self.state.lock().doubt = None;
            self.note(Some(loss));
        }
        let (last, session) = (self.bench(), self.session());
        if last.session.id() == session.id() {
            return Ok(last);
        }
        let bench = Arc::new(last.succeeded_in(session.queueing(), &self.tools).await?);
        self.state.lock().bench = bench.clone();
        Ok(bench)
    }

    /// Ends what may still be running, if it can, and says what is known.
    async fn doubt(&self, tool: Tool, arguments: &Value, cause: &str) -> String {
        let call = name_call(tool, arguments);
        self.state.lock().doubt = Some(call.clone());
        match self.prepare().await {
            Err(Failure::Plain(text)) if self.needs_recovery().is_some() => text,
            _ => format!(
                "It is unknown what became of `{call}` ({cause}). It no longer runs, but may have had all \
                 or part of its effect: look before you repeat it."
            ),
        }
    }

    fn note(&self, loss: Option<Loss>) {
        let Some(loss) = loss else { return };
        let mut state = self.state.lock();
        #[cfg(feature = "checkpoints")]
        if let Some(history) = state.bench.history.as_ref().filter(|_| loss.has_lost_files) {
            history.lock().forget();
        }
        // Of two losses in a row, the model must hear of the greater.
        if !state.news.as_ref().is_some_and(|earlier| earlier.has_lost_files) {
            state.has_lost_files = loss.has_lost_files;
            state.news = Some(loss);
        }
    }

    pub(super) fn bench(&self) -> Arc<Workbench> {
        self.state.lock().bench.clone()
    }
}

pub(super) fn name_call(tool: Tool, arguments: &Value) -> String {
    let subject = ["command", "code", "path", "id"].iter().find_map(|key| arguments.get(key));
    format!("{} {:.300}", tool.name(), subject.map(Value::to_string).unwrap_or_default())
}

fn unreached(error: impl fmt::Display) -> Failure {
    let why = in_words(error);
    Failure::Unreached(format!("the environment cannot be reached, and nothing was changed: {why}"))
}

impl fmt::Debug for Toolbox {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Toolbox").field("tools", &self.tools).finish_non_exhaustive()
    }
}
