//! The tools that a model calls, all acting in one [`Session`](crate::Session).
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

mod arguments;
mod bash;
mod budget;
mod catalog;
#[cfg(feature = "checkpoints")]
mod changes;
mod check;
mod computer;
mod edits;
mod failure;
mod find;
mod folded;
mod grep;
#[cfg(feature = "checkpoints")]
mod history;
mod jobs;
mod look;
mod near;
mod patch;
mod plain;
mod printed;
mod read;
mod reply;
#[cfg(feature = "runtimes")]
mod runtimes;
mod script;
mod text;
mod toolbox;
mod unified;
mod workbench;
mod write;

pub use self::catalog::Tool;
use self::failure::{Answer, Failure};
pub use self::reply::{Picture, Reply};
#[cfg(feature = "runtimes")]
pub use self::runtimes::{Code, Execution, Outcome, Rules, Runtime};
pub use self::toolbox::{Terms, Toolbox};
use self::workbench::Workbench;
