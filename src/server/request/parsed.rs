//! Reads a chat request on any protocol: all but its history is spelled alike, or nearly.

use std::sync::Arc;

use super::changes::{self, PendingChange};
use super::constraint::OutputConstraint;
use super::field::JsonField;
use super::history::HistoryBuilder;
use super::limits::check_limit;
use super::tools::{CallDelivery, ClientTools, ToolChanges, ToolSet};
use super::{sampling, thinking};
use crate::server::app::App;
use crate::server::error::Result;
use crate::{ChatRequest, Runtime, ToolChoice};

/// The library's request, and what is needed to send its calls back.
pub struct ParsedRequest {
    pub request: ChatRequest,
    pub client_tools: Arc<ClientTools>,
    pub delivery: CallDelivery,
}

impl ParsedRequest {
    /// `found_tools` are the history's items whose `tools` join the request's own.
    pub fn new(
        app: &App,
        body: &JsonField,
        history: HistoryBuilder,
        found_tools: &[JsonField],
        changes: &[PendingChange],
    ) -> Result<Self> {
        let limits = &app.settings.limits;
        let mut request = ChatRequest::new(history.finish()?);
        check_limit("messages", request.messages.len(), limits.max_messages, "--max-messages")?;

        let tools = body.first_of(&["tools", "functions"]);
        let variables = body.get("chat_template_kwargs").object()?;
        let mut constraint = OutputConstraint::find(body)?;
        if let Some(update) = changes::last_format_update(changes) {
            constraint = OutputConstraint::find(update)?;
        }
        let mut copied = [&[tools.clone(), variables.clone()], found_tools].concat();
        copied.extend(constraint.as_ref().map(|constraint| constraint.field.clone()));
        copied.extend(changes.iter().map(|change| change.field.clone()));
        limits.check_copied_json(&copied, &mut request.messages)?;

        let mut tool_set = ToolSet::new(limits.max_tools);
        tool_set.add_all(&tools)?;
        for item in found_tools {
            tool_set.add_found(item)?;
        }
        request.tools = tool_set.tools.clone();
        let mut tool_changes = ToolChanges::new(tool_set, limits.max_copied_values())?;
        for PendingChange { message, field } in changes {
            request.messages[*message].change = Some(changes::read(field, &mut tool_changes)?.into());
        }
        let tool_set = tool_changes.into_callable();
        let choice = body.first_of(&["tool_choice", "function_call"]);
        request.tool_choice = tool_set.choice(&choice)?;
        request.strict_tools = app.settings.strict_tools;
        request.single_tool_call = wants_one_call(body, &choice)? && request.tool_choice != ToolChoice::None;

        if let Some(constraint) = constraint {
            constraint.apply(&mut request, limits)?;
        }
        thinking::read(body, &app.settings.defaults, &mut request)?;
        request.sampling = sampling::read(body, &app.settings)?;
        request.template_variables = variables.value.as_object().cloned().unwrap_or_default();
        request.continue_final_message = body.get("continue_final_message").is_set()?;
        request.prewarm = body.get("prompt_cache_options").object()?.get("prewarm").is_set()?;
        request.append_changes = body.get("append_changes").flag()?;
        request.cache_salt = body.salt()?;

        let delivery = call_delivery(body)?;
        Ok(Self { request, client_tools: Arc::new(tool_set.client_tools), delivery })
    }

    pub fn count_tokens(self, runtime: &Runtime) -> Result<usize> {
        Ok(runtime.render(self.request)?.tokens.len())
    }
}

fn call_delivery(body: &JsonField) -> Result<CallDelivery> {
    let is_streamed = body.get("stream").is_set()?;
    Ok(match body.get("tool_stream").flag()? {
        Some(true) if is_streamed => CallDelivery::InPieces,
        None if is_streamed && body.caller().streams_calls => CallDelivery::InPieces,
        None if is_streamed => CallDelivery::WholeUnlessEager,
        _ => CallDelivery::Whole,
    })
}

fn wants_one_call(body: &JsonField, choice: &JsonField) -> Result<bool> {
    let is_serial = body.get("parallel_tool_calls").flag()? == Some(false);
    Ok(is_serial || choice.get("disable_parallel_tool_use").is_set()?)
}
