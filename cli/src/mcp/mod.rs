//! `eip mcp`: the tools of an agent, over the Model Context Protocol.

mod stdio;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, ensure};
use envd_client::tools::{Tool, Toolbox};
use envd_client::{Entry, MendingSession};
use rmcp::model::{
    self, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, ToolAnnotations,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::sync::{mpsc, oneshot};

use self::stdio::Stdio;
use crate::args::{Target, Tools};
use crate::target::Connection;
use crate::throwaway::Throwaway;

/// A model gets this machine only if it is asked for. An MCP client may have dropped `EIP_TARGET`.
pub(crate) const CHOICES: &str = "\
eip: say where the model is to work. The usual choices are:
  eip --sandbox mcp            this folder, and nothing else of yours
  eip --on docker:IMAGE mcp    a new container
  eip --on local mcp           this whole machine, with all your rights";

struct Server {
    toolbox: Arc<Toolbox>,
    instructions: String,
}

/// Where to send the outcome of entering the target again.
type Request = oneshot::Sender<envd_client::Result<Entry>>;

/// Leaves `connection` with the latest Session, for its owner to close.
pub(crate) async fn serve(
    target: &Target,
    throwaway: &mut Throwaway,
    connection: &mut Connection,
    tools: Tools,
) -> Result<u8> {
    let (requests, requested) = mpsc::unbounded_channel::<Request>();
    let mut session = MendingSession::from(connection.session.clone());
    if connection.is_entered {
        session = session.entering_with(move || {
            let (request, entry) = oneshot::channel();
            // If nobody takes the request, `entry` says so.
            _ = requests.send(request);
            let ending = |_| Err(envd_client::Error::Connection("eip is ending".into()));
            async move { entry.await.unwrap_or_else(ending) }
        });
    }
    let toolbox = Arc::new(toolbox(session, &tools).await?);
    connection.toolbox = Some(toolbox.clone());
    let instructions = connection.docs.clone() + &toolbox.instructions();
    let serving = async {
        match (Server { toolbox, instructions }).serve(Stdio::open()?).await {
            Err(ServerInitializeError::ConnectionClosed(_)) => {}
            serving => _ = serving?.waiting().await?,
        }
        Ok(0)
    };
    tokio::select! {
        result = serving => result,
        never = keep_entered(target, throwaway, connection, requested) => match never {},
    }
}

async fn keep_entered(
    target: &Target,
    throwaway: &mut Throwaway,
    connection: &mut Connection,
    mut requested: mpsc::UnboundedReceiver<Request>,
) -> Infallible {
    loop {
        let request = tokio::select! {
            Some(request) = requested.recv() => request,
            never = connection.stay_alive() => return never,
        };
        let entry = connection.enter_again(target, throwaway).await;
        // A call that was cancelled meanwhile leaves the next one to ask again.
        _ = request
            .send(entry.map_err(|error| envd_client::Error::Connection(format!("{error:#}"))));
    }
}

pub(crate) async fn toolbox(session: impl Into<MendingSession>, args: &Tools) -> Result<Toolbox> {
    let usual = if args.all_tools { Tool::ALL } else { Tool::STANDARD };
    let mut tools = if args.include.is_empty() { usual.into() } else { args.include.clone() };
    tools.retain(|tool| !args.exclude.contains(tool));
    ensure!(!tools.is_empty(), "--exclude leaves no tool");
    Ok(Toolbox::open(session, &args.cwd, &tools).await?)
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
        let tools = self.toolbox.tools().iter().map(|tool| {
            model::Tool::new(tool.name(), tool.description(), tool.schema())
                .annotate(ToolAnnotations::new().read_only(tool.is_read_only()))
        });
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let call = self.toolbox.call(&request.name, request.arguments.unwrap_or_default().into());
        let result = match context.ct.run_until_cancelled(call).await {
            Some(reply) if !reply.is_error => {
                CallToolResult::success(vec![ContentBlock::text(reply.text)])
            }
            Some(reply) => CallToolResult::error(vec![ContentBlock::text(reply.text)]),
            None => CallToolResult::error(vec![ContentBlock::text("[Command cancelled]")]),
        };
        Ok(result.into())
    }
}
