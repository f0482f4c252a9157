//! The tools that a model calls, all acting in one [`Session`].
//!
//! ```
//! use envd_client::tools::{Tool, Toolbox};
//! use serde_json::json;
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let engine = eip_envd::Engine::start(eip_envd::Config::full_control().working_directory(folder.path()))?;
//! # let session = envd_client::Device::connect(envd_client::Endpoint::pipe(engine.connect())).await?.open_session().await?;
//!
//! let toolbox = Toolbox::open(session, ".", Tool::STANDARD).await?;
//! toolbox.call("write", json!({ "path": "greet.sh", "content": "echo hello" })).await;
//! assert_eq!(toolbox.call("bash", json!({ "command": "sh greet.sh" })).await.text, "hello");
//! # Ok(()) }
//! ```

mod bash;
mod budget;
mod catalog;
mod check;
mod edits;
mod failure;
mod find;
mod folded;
mod grep;
mod jobs;
mod look;
mod near;
mod patch;
mod read;
mod text;
mod workbench;
mod write;

use std::fmt;
use std::sync::OnceLock;

use serde_json::Value;

pub use self::catalog::Tool;
use self::failure::{Answer, Failure};
use self::workbench::Workbench;
use crate::{Result, Session};

/// A bundle of tools, bound to a Session and a directory. Calls may overlap.
pub struct Toolbox {
    bench: Workbench,
    tools: Vec<Tool>,
    doubt: OnceLock<String>,
}

/// What to show the model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The result, or why there is none.
    pub text: String,
    /// Whether the call failed. A command that exits with anything but 0 has.
    pub is_error: bool,
}

impl Toolbox {
    /// Checks that the guest can serve `tools` in `directory`, and says what it lacks if it cannot.
    pub async fn open(session: Session, directory: &str, tools: &[Tool]) -> Result<Self> {
        let tools: Vec<_> = Tool::ALL.iter().copied().filter(|tool| tools.contains(tool)).collect();
        let bench = Workbench::open(session, directory, &tools).await?;
        Ok(Self { bench, tools, doubt: OnceLock::new() })
    }

    /// Markdown that tells a model where it is: the system, the shell, the limits and the tools.
    pub fn instructions(&self) -> String {
        self.bench.instructions(&self.tools)
    }

    /// The tools that it serves.
    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    /// Set for good once a call's outcome cannot be learned; it then names that call, and all others
    /// are refused. Look at the environment, and open another toolbox.
    pub fn needs_recovery(&self) -> Option<&str> {
        self.doubt.get().map(String::as_str)
    }

    /// Runs a tool. Dropping the future ends its command.
    pub async fn call(&self, name: &str, arguments: Value) -> Reply {
        let answer = match self.tools.iter().find(|tool| tool.name() == name) {
            _ if self.doubt.get().is_some() => Err(Failure::Doubt("this call was not run".into())),
            Some(&tool) => {
                let subject = ["command", "path", "id"].iter().find_map(|key| arguments.get(key));
                let call =
                    format!("{name} {:.300}", subject.map(Value::to_string).unwrap_or_default());
                let answer = Box::pin(self.bench.run(tool, arguments)).await;
                if let Err(Failure::Doubt(_)) = answer {
                    _ = self.doubt.set(call);
                }
                answer
            }
            None => {
                let names: Vec<_> = self.tools.iter().map(|tool| tool.name()).collect();
                Err(format!("there is no tool {name:.64?}; there are {}", names.join(", ")).into())
            }
        };
        let is_error = answer.is_err();
        let text = match answer {
            Ok(text) | Err(Failure::Plain(text)) => text,
            Err(Failure::Doubt(cause)) => format!(
                "The environment needs recovery: it is unknown what became of `{}` ({cause}). Do not repeat it. \
                 No tool works until the user has looked at the environment and connected again.",
                self.needs_recovery().unwrap_or_default()
            ),
        };
        Reply { text, is_error }
    }
}

fn parse<T: serde::de::DeserializeOwned>(arguments: Value) -> Result<T, Failure> {
    let Value::Object(mut given) = arguments else {
        return Err("the arguments must be an object".into());
    };
    // A strict schema has a model give null for what it leaves out.
    given.retain(|_, value| !value.is_null());
    for value in given.values_mut().filter(|value| value.is_f64()) {
        _ = value
            .to_string()
            .trim_end_matches(".0")
            .parse::<u64>()
            .map(|whole| *value = whole.into());
    }
    serde_path_to_error::deserialize(Value::Object(given)).map_err(|cause| {
        let words = [
            ("a nonzero usize", "an integer from 1"),
            ("a nonzero u64", "an integer from 1"),
            ("usize", "an integer"),
            ("u32", "an integer"),
            ("f64", "a number"),
        ];
        let cause = words.iter().fold(cause.to_string(), |text, (rusts, plain)| {
            text.replace(&format!("expected {rusts}"), &format!("expected {plain}"))
        });
        format!("invalid arguments: {:.300}", cause.trim_start_matches(".: ")).into()
    })
}

impl fmt::Debug for Toolbox {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Toolbox").field("tools", &self.tools).finish_non_exhaustive()
    }
}
