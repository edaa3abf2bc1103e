//! Keeps the cache for Codex's request to summarise its history.
//!
//! That request drops the tools. They stand at the start of the prompt, so all of the context would be prefilled
//! again when it is longest. The model is shown the conversation's tools once more instead, and may call none.

use crate::server::app::App;
use crate::server::error::Result;
use crate::server::models::ModelLease;
use crate::server::request::field::JsonField;
use crate::server::store::StoreOwner;
use crate::{ChatRequest, Message, Role, ToolChoice};

/// The tools stay out if the summary would be left less than the context divided by this.
const SUMMARY_SHARE: usize = 32;

pub fn keep_tools(app: &App, model: &ModelLease, body: &JsonField, request: &mut ChatRequest) -> Result<()> {
    let Some(key) = body.get("prompt_cache_key").text()? else { return Ok(()) };
    let is_reply = |message: &Message| message.role == Role::Assistant;
    let id = conversation_id(key, request);
    if !request.tools.is_empty() {
        app.store.put_tools(StoreOwner::new(request.cache_salt.as_deref()), &id, request.tools.clone());
        return Ok(());
    }
    if !request.messages.iter().any(is_reply)
        || !matches!(request.tool_choice, ToolChoice::Auto | ToolChoice::None)
    {
        return Ok(());
    }
    let Some(tools) = app.store.tools(&id) else { return Ok(()) };
    let mut with_tools = request.clone().with_tools(tools);
    with_tools.tool_choice = ToolChoice::None;

    let longest = model.context_length() - model.context_length() / SUMMARY_SHARE;
    if model.render(with_tools.clone()).is_ok_and(|prompt| prompt.tokens.len() < longest) {
        *request = with_tools;
        let note =
            "is empty, so the model may call none; it still sees this conversation's, which keeps the cache";
        body.get("tools").warn(note);
    }
    Ok(())
}

/// A hash of what all requests of one conversation share: the salt, the key, and all before the first reply.
fn conversation_id(key: &str, request: &ChatRequest) -> blake3::Hash {
    let opening = request.messages.iter().take_while(|message| message.role != Role::Assistant);
    let salt = request.cache_salt.as_deref().unwrap_or_default();
    let mut hasher = blake3::Hasher::new();
    for text in [salt, key].into_iter().chain(opening.map(|message| message.content.as_str())) {
        hasher.update(blake3::hash(text.as_bytes()).as_bytes());
    }
    hasher.finalize()
}
