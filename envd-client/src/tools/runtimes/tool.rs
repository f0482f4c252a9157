//! `execute`, and what a model is told of the runtimes.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Code, Execution, Outcome, Runtime};
use crate::tools::bash::duration;
use crate::tools::budget::{MAX_LINES, tail, with_notes};
use crate::tools::plain::plain;
use crate::tools::{Answer, Reply, Workbench};

#[derive(Deserialize, JsonSchema)]
pub(in crate::tools) struct Execute {
    /// `python`, `node`, or another that the instructions name.
    runtime: String,
    /// The code.
    code: String,
    /// Seconds after which it is interrupted. The default is 30.
    timeout: Option<f64>,
    /// A JSON object, for a runtime whose instructions ask for settings.
    settings: Option<String>,
}

impl Workbench {
    pub(in crate::tools) async fn execute(&self, arguments: Execute) -> Answer<Reply> {
        let Execute { runtime, code, timeout, settings } = arguments;
        let settings = serde_json::from_str(settings.as_deref().unwrap_or("{}"))
            .map_err(|_| "invalid arguments: settings must be a JSON object")?;
        let code = Code { runtime, text: code, settings, timeout: duration(timeout)? };
        let execution = self.run_code(&code, &CancellationToken::new()).await?;
        Ok(reply(execution, self.terms.max_result_bytes))
    }

    /// A section of the instructions. A built-in runtime is there if the guest has its program.
    pub(in crate::tools) fn runtime_docs(&self) -> String {
        let mut runtimes = self.runtimes.declared();
        runtimes.retain(|it| it.source.is_none() || self.survey.has_program(&it.command[0]));
        if runtimes.is_empty() {
            return "\n## Runtimes\n\nThere is no `python3` and no `node` here, so `execute` has none.\n"
                .into();
        }
        let describe = |Runtime { name, docs, tool_docs, .. }: &Runtime| {
            let tool_docs = if self.runtimes.tools.is_empty() { "" } else { tool_docs };
            let paragraphs =
                [docs.trim(), tool_docs.trim()].into_iter().filter(|it| !it.is_empty());
            paragraphs.fold(format!("\n### {name}\n"), |text, next| format!("{text}\n{next}\n"))
        };
        format!("\n## Runtimes\n{}", runtimes.iter().map(describe).collect::<String>())
    }
}

fn reply(execution: Execution, most: usize) -> Reply {
    let Execution { outcome, value, stdout, stderr, error, output, pictures, mut notes, .. } =
        execution;
    let [stdout, stderr] = [stdout, stderr].map(|text| plain(text.as_bytes(), 2 * most));
    let output = (!output.is_empty()).then(|| Value::from(output).to_string());
    let parts = [stdout, stderr].into_iter().chain(output).chain(value).chain(error);
    let whole = Vec::from_iter(parts.filter(|part| !part.is_empty())).join("\n");
    let text = tail(&whole, most);
    if text.len() < whole.len() {
        notes.insert(0, format!("Showing last {MAX_LINES} lines or {most} bytes"));
    }
    if !pictures.is_empty() {
        notes.insert(0, format!("Pictures: {}", pictures.len()));
    }
    let text = with_notes(if text.is_empty() { "(no output)" } else { text }.into(), notes);
    let mut pictures = pictures.into_iter();
    Reply {
        is_error: outcome != Outcome::Success,
        picture: pictures.next(),
        more_pictures: pictures.collect(),
        ..text.into()
    }
}
