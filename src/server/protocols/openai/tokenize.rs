//! Between text and tokens, with no reply: `/tokenize`, `/detokenize` and a chat's rendering.

use serde_json::json;

use super::chat;
use crate::server::app::App;
use crate::server::error::Result;
use crate::server::json::{extended, raw};
use crate::server::models::ModelLease;
use crate::server::reply::action::RouteAction;
use crate::server::request::field::JsonField;

/// A raw prompt: text, or its tokens.
pub fn prompt(model: &ModelLease, prompt: &JsonField, body: &JsonField) -> Result<Vec<u32>> {
    match prompt.value.as_str() {
        Some(text) => Ok(model.tokenize_salted(text, body.salt()?.as_deref())?),
        None => prompt
            .token_ids()
            .map(Vec::from)
            .ok_or_else(|| prompt.invalid("must be text or a list of token ids")),
    }
}

pub fn tokenize(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let answer = |tokens: &[u32], text: &str| {
        let context = model.context_length();
        let fields = json!({"count": tokens.len(), "max_model_len": context, "prompt": text});
        RouteAction::Json(extended(&fields, &[("tokens", &raw(&tokens))]))
    };
    if body.get("messages").is_present() {
        let rendered = model.render(chat::read(app, body)?.request)?;
        return Ok(answer(&rendered.tokens, &rendered.text));
    }
    let tokens = prompt(model, &body.first_of(&["prompt", "content"]), body)?;
    Ok(answer(&tokens, &model.detokenize(&tokens)?))
}

/// vLLM calls the text `prompt`, and llama.cpp `content`.
pub fn detokenize(_: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let field = body.get("tokens");
    let tokens = field.token_ids().ok_or_else(|| field.invalid("must be a list of token ids"))?;
    let text = model.detokenize(tokens)?;
    Ok(RouteAction::Json(raw(&json!({"prompt": text, "content": text}))))
}

pub fn render(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let rendered = model.render(chat::read(app, body)?.request)?;
    Ok(RouteAction::Json(extended(&json!({}), &[("token_ids", &raw(&rendered.tokens))])))
}
