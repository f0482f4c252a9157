//! Runtimes: named interpreters that take code, and keep their state for as long as a Session lasts.
//!
//! `interpreter` is one running process and its channel, `execution` gathers what that sends, and
//! `tool` is the face that a model sees. `python.py` and `node.js` are the built-in ones.

mod execution;
mod interpreter;
mod tool;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use eip_spec::shell_quoted;
use eip_spec::types::Overflow;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio_util::sync::CancellationToken;

pub use self::execution::{Execution, Outcome};
use self::interpreter::{Interpreter, Seat, Turn};
pub(super) use self::tool::Execute;
use super::budget::with_notes;
use super::script::{Place, unattended};
use super::{Answer, Failure, Reply, Tool, Toolbox, Workbench, arguments};
use crate::{Error, Result, millis};

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CODE_BYTES: usize = 1 << 20;

/// What to execute, and where.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Code {
    /// `python`, `node`, or one that was [added](super::Toolbox::add_runtimes).
    pub runtime: String,
    /// The code itself.
    pub text: String,
    /// For this execution alone. The runtime gets them as they are, apart from `timeoutMs`.
    pub settings: Map<String, Value>,
    /// When it is interrupted. The default is the setting `timeoutMs` if that is a whole number from 1,
    /// or else the Session's default timeout, or else 30 seconds.
    pub timeout: Option<Duration>,
}

impl Code {
    /// With no settings.
    pub fn new(runtime: impl Into<String>, text: impl Into<String>) -> Self {
        Self { runtime: runtime.into(), text: text.into(), ..Self::default() }
    }
}

/// An interpreter that an environment has.
#[derive(Clone)]
#[non_exhaustive]
pub struct Runtime {
    /// What a call names it by.
    pub name: String,
    /// The program in the guest, and its arguments. It reads requests from descriptor 3, and replies on 4.
    pub command: Vec<String>,
    /// Markdown that tells a model how to write for it.
    pub docs: String,
    /// Markdown on how its code calls a tool.
    pub tool_docs: String,
    /// What its executions must pass.
    pub rules: Option<Arc<dyn Rules>>,
    /// A built-in one's program, which its command finds in a variable.
    source: Option<&'static str>,
}

/// What a host checks before a runtime's execution, and hides after it.
pub trait Rules: Send + Sync {
    /// Gives the secrets to send with these settings, or why they are refused.
    fn admit(&self, settings: &Map<String, Value>) -> Result<Map<String, Value>, String>;

    /// Takes out what nobody may see. `secrets` are those that were sent.
    fn redact(&self, execution: &mut Execution, secrets: &Map<String, Value>);
}

impl Runtime {
    /// With no docs and no rules.
    pub fn new(name: impl Into<String>, command: Vec<String>) -> Self {
        let (docs, tool_docs) = Default::default();
        Self { name: name.into(), command, docs, tool_docs, rules: None, source: None }
    }

    fn built_in() -> [Self; 2] {
        // A file such as `json.py` in the working directory must not stand in for the library's.
        let python = "import os, sys; sys.path[:] = filter(None, sys.path); \
                      exec(compile(os.environ.pop('EIP_RUNTIME'), '<runtime>', 'exec'))";
        let node = "new Function('require', process.env.EIP_RUNTIME)(require)";
        [
            Self {
                docs: "Open matplotlib figures come back as pictures. `output(key=value)` adds to the \
                       result's JSON object."
                    .into(),
                tool_docs: "`tools.read(path=\"a.txt\")` gives a tool's text, or raises `ToolError`."
                    .into(),
                source: Some(include_str!("python.py")),
                ..Self::new("python", ["python3", "-c", python].map(Into::into).into())
            },
            Self {
                docs: "`await` works at the top level. Load modules with `require`, not `import`. A last \
                       value that is a PNG in a Buffer comes back as a picture. `output({ key })` adds to \
                       the result's JSON object."
                    .into(),
                tool_docs: "`await tools.read({ path: \"a.txt\" })` gives a tool's text, or throws."
                    .into(),
                source: Some(include_str!("node.js")),
                ..Self::new("node", ["node", "-e", node].map(Into::into).into())
            },
        ]
    }

    /// The channel leaves the standard streams, so that nothing which is printed can reach it.
    fn script(&self, place: &Place) -> String {
        let source = self.source.map(|it| format!("export EIP_RUNTIME={}; ", shell_quoted(it)));
        let words: Vec<_> = self.command.iter().map(|word| shell_quoted(word)).collect();
        format!(
            "{}{}{}exec 3<&0 4>&1 </dev/null >&2; exec {}",
            place.prelude,
            unattended(),
            source.unwrap_or_default(),
            words.join(" ")
        )
    }
}

/// It shows no command, which may be a whole program.
impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Runtime").field("name", &self.name).finish_non_exhaustive()
    }
}

/// The runtimes of one Session by name, and the tools that their code may call.
pub(super) struct Runtimes {
    all: Mutex<BTreeMap<String, (Runtime, Seat)>>,
    tools: Vec<Tool>,
}

impl Runtimes {
    pub(super) fn new(tools: &[Tool]) -> Self {
        // An execution would wait for itself.
        let tools = tools.iter().copied().filter(|&tool| tool != Tool::Execute).collect();
        let runtimes = Self { all: Mutex::default(), tools };
        runtimes.add(Runtime::built_in());
        runtimes
    }

    pub(super) fn add(&self, runtimes: impl IntoIterator<Item = Runtime>) {
        let seated = runtimes.into_iter().map(|it| (it.name.clone(), (it, Seat::default())));
        self.all.lock().extend(seated);
    }

    pub(super) fn declared(&self) -> Vec<Runtime> {
        self.all.lock().values().map(|(runtime, _)| runtime.clone()).collect()
    }

    fn find(&self, name: &str) -> Answer<(Runtime, Seat)> {
        let all = self.all.lock();
        all.get(&name.to_lowercase()).cloned().ok_or_else(|| {
            let names: Vec<_> = all.keys().map(String::as_str).collect();
            format!("there is no runtime {name:.64?}; there are {}", names.join(", ")).into()
        })
    }
}

impl Toolbox {
    /// Lets `execute` use these too. One that has the name of another takes its place.
    pub fn add_runtimes(&self, runtimes: impl IntoIterator<Item = Runtime>) {
        self.bench().runtimes.add(runtimes);
    }

    /// What the tool `execute` does, with the result in its parts. Dropping the future interrupts the code.
    ///
    /// Code that fails is no error. An error means that it has not run, unless that is
    /// [`Error::AfterStart`].
    pub async fn execute(&self, code: &Code) -> Result<Execution> {
        self.execute_until(code, std::future::pending()).await
    }

    /// Likewise, and interrupts it when `cancel` is ready.
    pub async fn execute_until(
        &self,
        code: &Code,
        cancel: impl Future<Output = ()>,
    ) -> Result<Execution> {
        let (canceled, subject) = (&CancellationToken::new(), json!({ "code": code.text }));
        let run =
            |bench: Arc<Workbench>| Box::pin(async move { bench.run_code(code, canceled).await });
        let canceling = async {
            cancel.await;
            canceled.cancel();
            std::future::pending().await
        };
        let answer: Answer<Execution> = tokio::select! {
            answer = Box::pin(self.persist(Tool::Execute, &subject, run)) => answer,
            never = canceling => never,
        };
        let news = self.take_news();
        match answer {
            Ok(mut execution) => {
                execution.notes.extend(news);
                Ok(execution)
            }
            Err(Failure::Plain(why)) => Err(Error::Invalid(with_notes(why, news))),
            Err(Failure::Unreached(why)) => Err(Error::Connection(with_notes(why, news))),
            Err(Failure::Doubt(why)) => {
                Err(Error::Connection(with_notes(why, news)).while_running())
            }
        }
    }
}

impl Workbench {
    /// A failure means that the code has not run, or is in doubt.
    async fn run_code(&self, code: &Code, canceled: &CancellationToken) -> Answer<Execution> {
        let (runtime, seat) = self.runtimes.find(&code.runtime)?;
        if code.text.len() > MAX_CODE_BYTES {
            return Err("code is longer than 1 MiB; write it to a file, and load that".into());
        }
        let mut settings = code.settings.clone();
        let set = settings.remove("timeoutMs").and_then(|it| it.as_u64()).filter(|&it| it > 0);
        let timeout = (code.timeout.or(set.map(Duration::from_millis)))
            .or(self.session.default_timeout())
            .unwrap_or(USUAL_TIMEOUT);
        let secrets = runtime.rules.as_ref().map(|rules| rules.admit(&settings));
        let secrets = secrets.transpose()?.unwrap_or_default();
        let request = json!({
            "type": "execute",
            "protocol": 1,
            "code": code.text,
            "settings": settings,
            "secrets": secrets,
            "timeout_ms": millis(timeout),
        });

        let Some(mut turn) = canceled.run_until_cancelled(Turn::take(seat)).await else {
            return Ok(Execution { outcome: Outcome::Canceled, ..Execution::default() });
        };
        let has_ended_unseen = turn.clear_if_over();
        let start = self.in_directory(|place| self.start_runtime(&runtime, place));
        let (interpreter, moved) = turn.interpreter_or(start).await?;
        let call = |tool, given| self.call_for_code(tool, given);
        let (mut execution, has_begun) =
            interpreter.run(&request, timeout, canceled, &call).await?;
        execution.state_lost = turn.clear_if_over();
        if let Some(rules) = &runtime.rules {
            rules.redact(&mut execution, &secrets);
        }
        if !has_begun && execution.outcome != Outcome::Canceled {
            return Err(execution.failure_to_start(&runtime.name).into());
        }
        if execution.state_lost {
            execution.notes.push("The runtime has ended, so its variables are gone".into());
        } else if has_ended_unseen {
            execution.state_lost = true;
            execution.notes.push("The runtime had ended, so this ran without its variables".into());
        }
        execution.notes.extend(moved);
        Ok(execution)
    }

    async fn start_runtime(&self, runtime: &Runtime, place: Place) -> Result<Interpreter> {
        let mut command = self.session.shell(runtime.script(&place));
        command.current_dir(&place.directory).pipe_stdin().kill_on_drop(true);
        if self.survey.has_extended_start {
            command.overflow(Overflow::Pace);
        }
        Ok(Interpreter::new(command.spawn().await?))
    }

    /// It is boxed, because this is a tool that calls tools.
    fn call_for_code(&self, name: String, given: Value) -> BoxFuture<'_, Answer<Reply>> {
        async move {
            let (tool, taken) = arguments::understand(&self.runtimes.tools, &name, given)?;
            let reply = self.run(tool, &taken.values).await?;
            Ok(Reply { text: with_notes(reply.text, taken.note), ..reply })
        }
        .boxed()
    }
}
