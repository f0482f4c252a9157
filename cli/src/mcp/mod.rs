//! `eip mcp`: the tools of an agent, over the Model Context Protocol.

mod stdio;

use anyhow::{Result, ensure};
use envd_client::MendingSession;
use envd_client::tools::{Tool, Toolbox};
use rmcp::model::{
    self, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, ToolAnnotations,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use self::stdio::Stdio;
use crate::args::Tools;

/// A model gets this machine only if it is asked for. An MCP client may have dropped `EIP_TARGET`.
pub(crate) const CHOICES: &str = "\
eip: say where the model is to work. The usual choices are:
  eip --sandbox mcp            this folder, and nothing else of yours
  eip --on docker:IMAGE mcp    a new container
  eip --on local mcp           this whole machine, with all your rights";

struct Server {
    toolbox: Toolbox,
    instructions: String,
}

/// `docs` is what the environment has to tell a model.
pub(crate) async fn serve(session: MendingSession, docs: String, tools: Tools) -> Result<u8> {
    let toolbox = toolbox(session, &tools).await?;
    let instructions = docs + &toolbox.instructions();
    match (Server { toolbox, instructions }).serve(Stdio::open()?).await {
        Err(ServerInitializeError::ConnectionClosed(_)) => {}
        serving => drop(serving?.waiting().await?),
    }
    Ok(0)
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
