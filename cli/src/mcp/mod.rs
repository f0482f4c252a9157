//! `eip mcp`: the tools of an agent, over the Model Context Protocol.

mod result;
mod stdio;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use eip_providers::Target;
use envd_client::MendingSession;
use envd_client::spec::types::Sieve;
use envd_client::tools::{Reply, Terms, Tool, Toolbox};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, sleep, timeout};

use self::stdio::Stdio;
use crate::args::Tools;
use crate::output::complain;

/// A model gets this machine only if it is asked for. An MCP client may have dropped `EIP_TARGET`.
pub(crate) const CHOICES: &str = "\
eip: say where the model is to work. The usual choices are:
  eip --sandbox mcp            this folder, and nothing else of yours
  eip --on docker:IMAGE mcp    a new container
  eip --on local mcp           this whole machine, with all your rights";

/// How long the client's first request waits for the environment. If that is enough, the instructions
/// describe it, and a failure to enter ends `eip`.
const ENTRY_PATIENCE: Duration = Duration::from_millis(1500);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// How long the calls that are under way get to answer once stdin has closed.
const LAST_CALLS: Duration = Duration::from_millis(300);

struct Server {
    workplace: Arc<Workplace>,
    tools: Vec<Tool>,
    instructions: String,
    /// Whether the model has yet to be told of the environment.
    is_untold: Mutex<bool>,
}

struct Workplace {
    target: Arc<Target>,
    args: Tools,
    toolbox: OnceCell<Toolbox>,
}

impl Workplace {
    /// After a failure, the next call tries again.
    async fn toolbox(&self) -> Result<&Toolbox> {
        let open = async || {
            let toolbox = toolbox(self.target.enter().await?, &self.args).await?;
            toolbox.add_runtimes(self.target.runtimes());
            let mut sieve = Sieve::new();
            sieve.exclude = self.args.checkpoint_exclude.clone();
            toolbox
                .start_checkpoints(sieve, self.args.any_folder)
                .await
                .context("--checkpoints")?;
            Ok(toolbox)
        };
        self.toolbox.get_or_try_init(open).await
    }
}

pub(crate) async fn serve(target: Arc<Target>, args: Tools) -> Result<u8> {
    let (tools, mut instructions) = (choose(&args)?.0, target.docs());
    let workplace = Arc::new(Workplace { target, args, toolbox: OnceCell::new() });
    let mut entering = tokio::spawn({
        let workplace = workplace.clone();
        async move { workplace.toolbox().await.map(Toolbox::instructions) }
    });
    let stopper = entering.abort_handle();
    let entered = timeout(ENTRY_PATIENCE, &mut entering).await;
    let is_untold = entered.is_err().into();
    match entered {
        Ok(described) => instructions += &described??,
        Err(_) => {
            instructions +=
                "The environment is still starting. The first result will describe it.\n";
            tokio::spawn(async {
                entering.await.map(|it| it.map_err(|error| complain(format_args!("{error:#}"))))
            });
        }
    }
    let (stdio, input_ended) = Stdio::open()?;
    let serving = async {
        match (Server { workplace, tools, instructions, is_untold }).serve(stdio).await {
            Err(ServerInitializeError::ConnectionClosed(_)) => {}
            serving => drop(serving?.waiting().await?),
        }
        Ok(0)
    };
    let served = tokio::select! {
        served = serving => served,
        () = async { _ = input_ended.await; sleep(LAST_CALLS).await } => Ok(0),
    };
    stopper.abort();
    served
}

fn choose(args: &Tools) -> Result<(Vec<Tool>, Terms)> {
    let usual = if args.all_tools { Tool::ALL } else { Tool::STANDARD };
    let mut tools = if args.include.is_empty() { usual.into() } else { args.include.clone() };
    tools.extend((args.has_desktop && args.include.is_empty()).then_some(Tool::Computer));
    tools.extend(Tool::FOR_CHECKPOINTS.iter().filter(|_| args.checkpoints));
    // Whoever has kept a model from changing files has not thought of every tool that does.
    let keeps_files = args.include.is_empty()
        && [Tool::Patch, Tool::Write].iter().any(|it| args.exclude.contains(it));
    tools.retain(|tool| !(args.exclude.contains(tool) || keeps_files && *tool == Tool::Edit));
    // Code can run commands too.
    if args.all_tools && [Tool::Bash, Tool::Shell].iter().any(|it| args.exclude.contains(it)) {
        tools.retain(|tool| *tool != Tool::Execute);
    }
    ensure!(!tools.is_empty(), "--exclude leaves no tool");
    let mut terms = Terms::default();
    (terms.yield_after, terms.max_result_bytes) =
        (args.yield_after, args.max_result_bytes as usize);
    let tools = terms.tools(&tools);
    if let Some(needed) = tools.iter().find(|tool| args.exclude.contains(tool)) {
        anyhow::bail!("--yield-after needs the tool {}, which --exclude names", needed.name());
    }
    Ok((tools, terms))
}

pub(crate) async fn toolbox(session: impl Into<MendingSession>, args: &Tools) -> Result<Toolbox> {
    let (tools, terms) = choose(args)?;
    Ok(Toolbox::open_with(session, &args.cwd, &tools, terms).await?)
}

impl Server {
    async fn call(&self, request: CallToolRequestParams) -> Reply {
        let toolbox = match self.workplace.toolbox().await {
            Ok(toolbox) => toolbox,
            Err(error) => {
                return Reply::failure(format!(
                    "The environment cannot be entered, and nothing was run: {error:#}"
                ));
            }
        };
        let mut reply =
            toolbox.call(&request.name, request.arguments.unwrap_or_default().into()).await;
        self.workplace.target.advise(&mut reply).await;
        if std::mem::take(&mut *self.is_untold.lock().await) {
            let instructions = toolbox.instructions();
            reply.text +=
                &format!("\n\n{}", instructions.split("\n## Tools").next().unwrap_or_default());
        }
        reply
    }
}

/// A client that has asked for progress may count its timeout from the last word of it.
async fn report_progress(context: &RequestContext<RoleServer>) -> std::convert::Infallible {
    let began = Instant::now();
    while let Some(token) = context.meta.get_progress_token() {
        sleep(PROGRESS_INTERVAL).await;
        let progress = ProgressNotificationParam::new(token, began.elapsed().as_secs_f64());
        let message = format!("still working after {} s", began.elapsed().as_secs());
        // A client that has gone is found out by reading.
        _ = context.peer.notify_progress(progress.with_message(message)).await;
    }
    std::future::pending().await
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("eip", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(
            self.tools.iter().copied().map(result::of_listing).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = request.name.to_lowercase().parse().ok();
        let reply = tokio::select! {
            reply = self.call(request) => reply,
            () = context.ct.cancelled() => Reply::failure("[Command cancelled]".into()),
            never = report_progress(&context) => match never {},
        };
        Ok(result::of_call(tool, reply).into())
    }
}
