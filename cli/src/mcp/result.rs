//! Tools and their replies, in MCP's forms.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use envd_client::tools::{Reply, Tool};
use rmcp::model::{self, CallToolResult, ContentBlock, ToolAnnotations};
use serde_json::json;

pub(super) fn of_listing(tool: Tool) -> model::Tool {
    let annotations = (ToolAnnotations::with_title(tool.title()))
        .read_only(tool.is_read_only())
        .destructive(!tool.is_read_only())
        .open_world(tool.is_about_a_command() || tool == Tool::Computer);
    model::Tool::new(tool.name(), tool.description(), tool.schema())
        .with_title(tool.title())
        .annotate(annotations)
}

pub(super) fn of_call(tool: Option<Tool>, reply: Reply) -> CallToolResult {
    let Reply { text, is_error, exit_code, job, picture, more_pictures, .. } = reply;
    // Some clients show a model only this, where there is one. So it has the text too.
    let structured = matches!(tool, Some(Tool::Bash | Tool::Shell | Tool::JobOutput))
        .then(|| json!({ "output": text, "exit_code": exit_code, "job": job }));
    let pictures = picture
        .into_iter()
        .chain(more_pictures)
        .map(|it| ContentBlock::image(BASE64_STANDARD.encode(it.bytes), it.media_type));
    let content = [ContentBlock::text(text)].into_iter().chain(pictures).collect();
    let mut result =
        if is_error { CallToolResult::error(content) } else { CallToolResult::success(content) };
    result.structured_content = structured;
    result
}
