//! This client, as a program for the conformance tool to test:
//! `cargo build --examples && eip-conformance --client target/debug/examples/tasks`

use std::path::PathBuf;

use envd_client::spec::types::{FileWriteText, WriteMode};
use envd_client::{Device, Endpoint, Session, Token};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(serde::Deserialize)]
#[serde(tag = "task", rename_all = "snake_case")]
enum Task {
    Connect { command: Option<Vec<String>>, url: Option<String>, token: Option<String> },
    Sizes { paths: Vec<String> },
    Append { path: String, text: String },
    Download { path: String, to: PathBuf },
    Upload { from: PathBuf, path: String },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut session = None;
    for line in std::io::stdin().lines() {
        match perform(serde_json::from_str(&line?)?, &mut session).await {
            Ok(value) => println!("{}", json!({ "ok": value })),
            Err(error) => println!("{}", json!({ "error": error.to_string() })),
        }
    }
    Ok(())
}

async fn perform(task: Task, session: &mut Option<Session>) -> Result<Value> {
    match (task, &session) {
        (Task::Connect { command, url, token }, _) => {
            let endpoint = match (command.as_deref(), url.zip(token)) {
                (Some([program, arguments @ ..]), _) => {
                    let mut daemon = std::process::Command::new(program);
                    daemon.args(arguments);
                    Endpoint::stdio(daemon)
                }
                (_, Some((url, token))) => Endpoint::http(url, token.parse::<Token>()?),
                _ => return Err("it names no daemon".into()),
            };
            *session = Some(Device::connect(endpoint).await?.open_session().await?);
        }
        (_, None) => return Err("connect first".into()),
        (Task::Sizes { paths }, Some(session)) => {
            let all = try_join_all(paths.iter().map(|path| session.stat(path))).await?;
            return Ok(all.iter().map(|info| info.size_bytes).collect());
        }
        (Task::Append { path, text }, Some(session)) => {
            session
                .call(FileWriteText::new(session.resolve(path)?, WriteMode::Append, text))
                .await?;
        }
        (Task::Download { path, to }, Some(session)) => {
            std::fs::write(to, session.read(path).await?)?
        }
        (Task::Upload { from, path }, Some(session)) => {
            session.write(path, std::fs::read(from)?).await?;
        }
    }
    Ok(Value::Null)
}
