//! The agent's tools.

use std::sync::Arc;

use envd_client::spec::types::Sieve;
use envd_client::tools::{Code, Picture, Reply, Terms, Tool, Toolbox};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::call::Call;
use crate::failure::Result;
use crate::from_json;
use crate::place::Stay;
use crate::request::seconds;
use crate::runtime::Owned;

#[derive(Deserialize)]
pub(crate) struct Choice {
    names: Option<Vec<String>>,
    all: bool,
    desktop: bool,
    /// What they leave out, if there are to be any.
    checkpoints: Option<Sieve>,
    cwd: String,
    yield_after: Option<f64>,
    max_result_bytes: Option<usize>,
}

#[pyclass(frozen, module = "eip._native")]
pub(crate) struct Tools(Owned<(Toolbox, Arc<Stay>)>);

pub(crate) async fn open(stay: Arc<Stay>, choice: Choice) -> Result<Tools> {
    let mut tools: Vec<Tool> = match choice.names {
        Some(names) => names.iter().map(|name| name.parse()).collect::<Result<_, _>>()?,
        None if choice.all => Tool::ALL.into(),
        None => Tool::STANDARD.into(),
    };
    tools.extend(choice.desktop.then_some(Tool::Computer));
    tools.extend(Tool::FOR_CHECKPOINTS.iter().filter(|_| choice.checkpoints.is_some()));
    let mut terms = Terms::default();
    terms.yield_after = choice.yield_after.map(seconds).transpose()?;
    terms.max_result_bytes = choice.max_result_bytes.unwrap_or(terms.max_result_bytes);
    let session = stay.session()?.clone();
    let toolbox = Toolbox::open_with(session, &choice.cwd, &tools, terms).await?;
    toolbox.add_runtimes(stay.target.runtimes());
    toolbox.start_checkpoints(choice.checkpoints.unwrap_or_else(Sieve::new), false).await?;
    Owned::new((toolbox, stay)).map(Tools)
}

#[derive(Deserialize)]
pub(crate) struct Execute {
    runtime: String,
    code: String,
    settings: Map<String, Value>,
    timeout: Option<f64>,
    cwd: String,
}

/// Gives the execution as JSON.
pub(crate) async fn execute(stay: Arc<Stay>, request: Execute) -> Result<String> {
    let mut code = Code::new(request.runtime, request.code);
    (code.settings, code.timeout) = (request.settings, request.timeout.map(seconds).transpose()?);
    let session = stay.session()?.clone();
    let opening = async {
        let toolbox = Toolbox::open(session, &request.cwd, Tool::STANDARD).await;
        toolbox.inspect(|toolbox| toolbox.add_runtimes(stay.target.runtimes()))
    };
    let toolbox = stay.toolbox.get_or_try_init(|| opening).await?;
    Ok(json!(toolbox.execute(&code).await?).to_string())
}

#[pymethods]
impl Tools {
    fn instructions(&self) -> Result<String> {
        let (toolbox, stay) = &*self.0.share()?;
        Ok(stay.target.docs() + &toolbox.instructions())
    }

    fn schemas(&self) -> Result<String> {
        let describe = |tool: &Tool| json!({ "name": tool.name(), "description": tool.description(), "input_schema": tool.schema() });
        Ok(json!(Vec::from_iter(self.0.share()?.0.tools().iter().map(describe))).to_string())
    }

    fn call(&self, name: String, arguments: &str) -> Result<Call> {
        let (tools, arguments) = (self.0.share()?, from_json(arguments)?);
        Ok(Call::new(async move {
            let (toolbox, stay) = &*tools;
            stay.session()?;
            let mut reply = toolbox.call(&name, arguments).await;
            stay.target.advise(&mut reply).await;
            let Reply { text, is_error, exit_code, job, picture, more_pictures, .. } = reply;
            let pictures = picture.into_iter().chain(more_pictures);
            let pictures = pictures.map(|Picture { media_type, bytes, .. }| (media_type, bytes));
            Ok((text, is_error, exit_code, job, Vec::from_iter(pictures)))
        }))
    }
}
