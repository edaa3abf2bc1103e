//! From a request's items, and the stored ones that it refers to, to a history.

use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::Value;

use super::items;
use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::json::{RawJson, raw};
use crate::server::protocols::openai::message;
use crate::server::request::changes::{PendingChange, is_changing_item};
use crate::server::request::field::JsonField;
use crate::server::request::history::HistoryBuilder;
use crate::server::request::limits::check_limit;
use crate::server::request::parsed::ParsedRequest;
use crate::server::request::sampling;
use crate::server::store::{StoreOwner, StoredHistory};
use crate::{Message, Role};

const STORE_HINT: &str = "unless `store` is false, responses are kept for one key and `cache_salt`, within \
    `--response-store`, and they outlast a restart only with `--cache-dir`";

pub struct ResponsesInput {
    pub parsed: ParsedRequest,
    pub owner: StoreOwner,
    /// The history to store with the response, or `None` if the response is not to be stored.
    pub stored_history: Option<StoredHistory>,
}

pub fn read(app: &App, body: &JsonField) -> Result<ResponsesInput> {
    refuse_hosted_state(body)?;
    let owner = StoreOwner::new(body.salt()?.as_deref());
    let mut history = HistoryBuilder::with_instructions(&body.get("instructions"))?;
    let instructions = history.messages.len();
    let previous_id = body.get("previous_response_id");
    let inherited = previous(app, owner, &previous_id)?;
    // The items with changes, each with the index of its message and the field that brought it.
    let mut changing_items = Vec::new();
    for stored in &inherited.messages {
        let stored = parse(stored)?;
        let field = previous_id.replaced_by(&stored);
        if is_changing_item(&stored) {
            history.messages.extend(items::message(&field)?);
            changing_items.push((history.messages.len() - 1, previous_id.clone(), stored));
        } else {
            history.messages.extend(message::message(&field)?);
        }
    }
    let mut found_tools = inherited.found_tools.iter().map(|item| parse(item)).collect::<Result<Vec<_>>>()?;

    let input = body.get("input");
    let mut resolver = ItemResolver { app, owner, bytes: 0 };
    let mut is_leading = inherited.messages.is_empty();
    for (index, sent) in input.one_or_more().iter().enumerate() {
        let stored = resolver.resolve(sent)?;
        let item = sent.replaced_by(stored.as_ref().unwrap_or(sent.value));
        if is_leading && item.value["type"] == "additional_tools" {
            found_tools.push(item.value.clone());
            continue;
        }
        let Some(message) = items::message(&item)? else { continue };
        is_leading &= message.role == Role::System && !is_changing_item(item.value);
        append(&mut history, index, message, &item);
        if is_changing_item(item.value) {
            changing_items.push((history.messages.len() - 1, sent.clone(), item.value.clone()));
        }
    }
    if history.messages.is_empty() {
        return Err(input.invalid("is empty; send text or a list of items"));
    }

    let found: Vec<JsonField> = found_tools.iter().map(|item| input.replaced_by(item)).collect();
    let changes: Vec<PendingChange> = changing_items
        .iter()
        .map(|(message, place, item)| PendingChange { message: *message, field: place.replaced_by(item) })
        .collect();
    let mut parsed = ParsedRequest::new(app, body, history, &found, &changes)?;
    let wants_logprobs = includes(body, "message.output_text.logprobs")?;
    parsed.request.sampling.logprobs = sampling::logprobs(body, wants_logprobs)?;
    let stores = body.get("store").flag()? != Some(false) && app.store.is_enabled();
    let stored_history = stores.then(|| StoredHistory {
        messages: stored_messages(&parsed.request.messages, &changes).split_off(instructions),
        found_tools: found_tools.iter().map(|item| raw(item).into()).collect(),
    });
    Ok(ResponsesInput { parsed, owner, stored_history })
}

/// A change is stored as its item, which the chat form has no words for. Only items have a `type`.
fn stored_messages(messages: &[Message], changes: &[PendingChange]) -> Vec<Arc<RawJson>> {
    let mut stored: Vec<_> = messages.iter().map(stored_form).collect();
    for change in changes {
        stored[change.message] = raw(change.field.value).into();
    }
    stored
}

pub fn stored_form(message: &Message) -> Arc<RawJson> {
    raw(&message::to_json(message)).into()
}

fn parse(stored: &RawJson) -> Result<Value> {
    serde_json::from_str(stored.get()).map_err(ApiError::internal)
}

pub fn includes(body: &JsonField, name: &str) -> Result<bool> {
    Ok(body.get("include").items()?.iter().any(|wanted| wanted.value == name))
}

fn refuse_hosted_state(body: &JsonField) -> Result<()> {
    let conversation = body.get("conversation");
    if conversation.is_present() {
        return Err(
            conversation.invalid("is not supported; use `previous_response_id`, or send the whole history")
        );
    }
    let template = body.get("prompt");
    if template.is_present() {
        return Err(template.invalid("is not supported; send the prompt's text in `instructions` or `input`"));
    }
    let background = body.get("background");
    if background.is_set()? {
        return Err(background.invalid("is not supported; use `stream`"));
    }
    let truncation = body.get("truncation");
    if truncation.text()?.is_some_and(|mode| mode != "disabled") {
        truncation.warn("has no effect: this server never shortens a history");
    }
    Ok(())
}

fn previous(app: &App, owner: StoreOwner, field: &JsonField) -> Result<StoredHistory> {
    let Some(id) = field.text()? else { return Ok(StoredHistory::default()) };
    app.store.stored_history(owner, id).ok_or_else(|| {
        let problem = format!("was not found: {STORE_HINT}; send the whole history in `input`");
        ApiError { code: "previous_response_not_found", ..field.invalid(problem) }
    })
}

/// One reply comes back as several items, with its reasoning first.
fn append(history: &mut HistoryBuilder, index: usize, next: Message, item: &JsonField) {
    let continues_reply = next.role == Role::Assistant && next.reasoning.is_none();
    match history.messages.last_mut() {
        Some(last) if continues_reply && last.role == Role::Assistant => {
            last.content += &next.content;
            last.tool_calls.extend(next.tool_calls);
        }
        _ => history.push(index, next, &item.get("content")),
    }
}

struct ItemResolver<'a> {
    app: &'a App,
    owner: StoreOwner,
    /// The size of the items resolved so far. It is limited, as a short request may name one large item many times.
    bytes: usize,
}

impl ItemResolver<'_> {
    /// The stored item, if `item` refers to one.
    fn resolve(&mut self, item: &JsonField) -> Result<Option<Value>> {
        let is_bare_id =
            item.value["type"].is_null() && item.value["role"].is_null() && item.value["id"].is_string();
        if item.value["type"] != "item_reference" && !is_bare_id {
            return Ok(None);
        }
        let id = item.get("id").required_text()?;
        let Some(stored) = self.app.store.item(self.owner, id) else {
            let problem = format!("refers to an item that was not found: {STORE_HINT}; send the item itself");
            return Err(ApiError {
                status: StatusCode::NOT_FOUND,
                code: "not_found",
                ..item.invalid(problem)
            });
        };
        self.bytes += stored.get().len();
        let most = self.app.settings.limits.max_request_size.0 as usize;
        check_limit("input", self.bytes, most, "--max-request-size")?;
        parse(&stored).map(Some)
    }
}
