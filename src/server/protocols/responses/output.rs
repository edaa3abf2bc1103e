//! From a reply's blocks to the events of Responses, or to its whole response.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::input::{ResponsesInput, includes, stored_form};
use super::items::{self, IN_PROGRESS, ReasoningCopies};
use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::json::{RawJson, extended, merged, raw};
use crate::server::models::ModelLease;
use crate::server::protocols::openai::message::logprob_json;
use crate::server::reply::blocks::{BlockBuilder, BlockEvent, BlockKind, ContentBlock};
use crate::server::reply::protocol::{Frames, Protocol, new_id, now};
use crate::server::request::field::JsonField;
use crate::server::request::tools::{ToolForm, custom_input};
use crate::server::store::{ResponseStore, StoreTicket, StoredHistory};
use crate::{Event, Finish, Reply, ThinkingMode, TokenLogprob};

/// What goes into the store once the reply has ended.
struct PendingResponse {
    store: Arc<ResponseStore>,
    ticket: StoreTicket,
    stored_history: StoredHistory,
    items: HashMap<String, RawJson>,
}

pub struct ResponsesProtocol {
    /// The response, but for its tools and output.
    head: Value,
    tools: RawJson,
    output: Vec<RawJson>,
    copies: ReasoningCopies,
    blocks: BlockBuilder,
    /// Whether no output was asked for, so that none is missing.
    is_prewarm: bool,
    sequence_number: usize,
    /// The id of the open item.
    item_id: String,
    item_logprobs: Vec<RawJson>,
    /// The log-probabilities of the tokens since the last delta.
    recent_logprobs: Vec<TokenLogprob>,
    pending: Option<PendingResponse>,
}

fn no_logprobs() -> RawJson {
    raw(&json!([]))
}

impl ResponsesProtocol {
    pub fn new(app: &App, model: &ModelLease, body: &JsonField, input: &mut ResponsesInput) -> Result<Self> {
        let request = &input.parsed.request;
        let stores = input.stored_history.is_some();
        let asked = |key: &str, default: Value| {
            if body.value[key].is_null() { default } else { body.value[key].clone() }
        };
        let head = json!({
            "id": new_id("resp_"),
            "object": "response",
            "created_at": now(),
            "model": model.name(),
            "status": IN_PROGRESS,
            "error": null,
            "incomplete_details": null,
            "store": stores,
            "previous_response_id": body.value["previous_response_id"],
            "parallel_tool_calls": !request.single_tool_call,
            "tool_choice": asked("tool_choice", "auto".into()),
        });
        let summary = body.get("reasoning").first_of(&["summary", "generate_summary"]).keyword()?;
        let copies = ReasoningCopies {
            as_summary: summary.is_some_and(|length| length != "none"),
            // Without a store, some clients can return the reasoning only as `encrypted_content`.
            as_encrypted: !stores || includes(body, "reasoning.encrypted_content")?,
        };
        let pending = |stored_history| PendingResponse {
            store: app.store.clone(),
            ticket: app.store.ticket(input.owner),
            stored_history,
            items: HashMap::new(),
        };
        Ok(Self {
            head,
            tools: raw(&asked("tools", json!([]))),
            output: Vec::new(),
            copies,
            blocks: BlockBuilder::new(&input.parsed),
            is_prewarm: request.prewarm,
            sequence_number: 0,
            item_id: String::new(),
            item_logprobs: Vec::new(),
            recent_logprobs: Vec::new(),
            pending: input.stored_history.take().map(pending),
        })
    }

    fn send(&mut self, name: &str, fields: Value, more: &[(&str, &RawValue)], out: &mut Frames) {
        if out.is_streamed() {
            let fields = merged(json!({"type": name, "sequence_number": self.sequence_number}), fields);
            out.named(name, &extended(&fields, more));
            self.sequence_number += 1;
        }
    }

    /// Sends an event about the open item's content, its summary or its arguments.
    fn send_part(&mut self, name: &str, fields: Value, more: &[(&str, &RawValue)], out: &mut Frames) {
        let part_index =
            if name.starts_with("reasoning_summary") { "summary_index" } else { "content_index" };
        let place = json!({"item_id": self.item_id, "output_index": self.output.len(), part_index: 0});
        self.send(&format!("response.{name}"), merged(place, fields), more, out);
    }

    fn send_item(&mut self, name: &str, item: &RawValue, out: &mut Frames) {
        self.send(name, json!({"output_index": self.output.len()}), &[("item", item)], out);
    }

    fn send_response(&mut self, name: &str, response: &RawValue, out: &mut Frames) {
        self.send(&format!("response.{name}"), json!({}), &[("response", response)], out);
    }

    fn item(&self, status: &str, kind: &BlockKind, text: &str, logprobs: &RawValue) -> RawJson {
        items::item(&self.item_id, status, kind, text, logprobs, self.copies)
    }

    /// The response as it stands, with the open item so far.
    fn response(&self) -> RawJson {
        let open = self
            .blocks
            .open_block()
            .map(|block| self.item(IN_PROGRESS, &block.kind, &block.text, &no_logprobs()));
        let output: Vec<&RawJson> = self.output.iter().chain(&open).collect();
        extended(&self.head, &[("tools", &self.tools), ("output", &raw(&output))])
    }

    fn open_item(&mut self, kind: &BlockKind, out: &mut Frames) {
        self.item_id = items::new_item_id(kind);
        // A built-in tool's item is not valid without its arguments, so it is added at its end.
        if matches!(kind, BlockKind::Call(call) if matches!(call.tool.form, ToolForm::Item(_))) {
            return;
        }
        self.send_item("response.output_item.added", &self.item(IN_PROGRESS, kind, "", &no_logprobs()), out);
        if !matches!(kind, BlockKind::Call(_)) {
            let part = items::part(kind, "", &no_logprobs());
            self.send_part("content_part.added", json!({}), &[("part", &part)], out);
        }
        if matches!(kind, BlockKind::Reasoning) && self.copies.as_summary {
            let part = items::summary_part("");
            self.send_part("reasoning_summary_part.added", json!({"part": part}), &[], out);
        }
    }

    fn write(&mut self, kind: &BlockKind, text: &str, out: &mut Frames) {
        let recent = std::mem::take(&mut self.recent_logprobs);
        let delta = json!({"delta": text});
        match kind {
            BlockKind::Reasoning => {
                self.send_part("reasoning_text.delta", delta.clone(), &[], out);
                if self.copies.as_summary {
                    self.send_part("reasoning_summary_text.delta", delta, &[], out);
                }
            }
            BlockKind::Text => {
                let logprobs: Vec<RawJson> = tokens_of(text, &recent).iter().map(logprob_json).collect();
                self.send_part("output_text.delta", delta, &[("logprobs", &raw(&logprobs))], out);
                self.item_logprobs.extend(logprobs);
            }
            BlockKind::Call(call) => match call.tool.form {
                ToolForm::Function => self.send_part("function_call_arguments.delta", delta, &[], out),
                ToolForm::Custom => {
                    let delta = json!({"delta": custom_input(text)});
                    self.send_part("custom_tool_call_input.delta", delta, &[], out);
                }
                ToolForm::Item(_) => {
                    let item = self.item(IN_PROGRESS, kind, text, &no_logprobs());
                    self.send_item("response.output_item.added", &item, out);
                }
            },
        }
    }

    fn close_item(&mut self, block: &ContentBlock, is_complete: bool, is_truncated: bool, out: &mut Frames) {
        let ContentBlock { kind, text } = block;
        let logprobs = raw(&std::mem::take(&mut self.item_logprobs));
        if is_complete {
            self.end_parts(block, &logprobs, out);
        }
        let status = if is_complete && !is_truncated { "completed" } else { "incomplete" };
        let item = self.item(status, kind, text, &logprobs);
        self.send_item("response.output_item.done", &item, out);
        self.output.push(item);
        if let Some(pending) = &mut self.pending {
            let bare = ReasoningCopies { as_summary: false, as_encrypted: false };
            let item = items::item(&self.item_id, status, kind, text, &no_logprobs(), bare);
            pending.items.insert(self.item_id.clone(), item);
        }
    }

    fn end_parts(&mut self, block: &ContentBlock, logprobs: &RawValue, out: &mut Frames) {
        let ContentBlock { kind, text } = block;
        match kind {
            BlockKind::Reasoning => self.send_part("reasoning_text.done", json!({"text": text}), &[], out),
            BlockKind::Text => {
                self.send_part("output_text.done", json!({"text": text}), &[("logprobs", logprobs)], out)
            }
            BlockKind::Call(call) => {
                let (name, fields) = match call.tool.form {
                    ToolForm::Function => {
                        ("function_call_arguments.done", json!({"name": call.tool.name, "arguments": text}))
                    }
                    ToolForm::Custom => ("custom_tool_call_input.done", json!({"input": custom_input(text)})),
                    ToolForm::Item(_) => return,
                };
                return self.send_part(name, fields, &[], out);
            }
        }
        self.send_part("content_part.done", json!({}), &[("part", &items::part(kind, text, logprobs))], out);
        if matches!(kind, BlockKind::Reasoning) && self.copies.as_summary {
            self.send_part("reasoning_summary_text.done", json!({"text": text}), &[], out);
            let part = items::summary_part(text);
            self.send_part("reasoning_summary_part.done", json!({"part": part}), &[], out);
        }
    }

    fn end(&mut self, reply: Reply) {
        let usage = &reply.usage;
        let is_truncated = reply.finish == Finish::Length && !self.is_prewarm;
        let is_preserved = reply.thinking.mode == ThinkingMode::Preserved;
        let ending = json!({
            "status": if is_truncated { "incomplete" } else { "completed" },
            "incomplete_details": is_truncated.then(|| json!({"reason": "max_output_tokens"})),
            "reasoning": {"context": if is_preserved { "all_turns" } else { "current_turn" }},
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        });
        self.head = merged(self.head.take(), ending);
        if let Some(pending) = self.pending.as_mut().filter(|_| !self.is_prewarm) {
            pending.stored_history.messages.push(stored_form(&reply.message));
        }
    }
}

/// The last tokens, which spell `text`. Those before them were markers.
fn tokens_of<'a>(text: &str, recent: &'a [TokenLogprob]) -> &'a [TokenLogprob] {
    let mut start = recent.len();
    let mut bytes = 0;
    while start > 0 && bytes < text.len() {
        start -= 1;
        bytes += recent[start].bytes.len();
    }
    &recent[start..]
}

impl Protocol for ResponsesProtocol {
    fn open(&mut self, _: usize, out: &mut Frames) {
        let response = self.response();
        self.send_response("created", &response, out);
        self.send_response(IN_PROGRESS, &response, out);
    }

    fn event(&mut self, _: usize, event: Event, out: &mut Frames) {
        let is_truncated = matches!(&event, Event::Done(reply) if reply.finish == Finish::Length);
        for block_event in self.blocks.push(&event) {
            match block_event {
                BlockEvent::Open(kind) => self.open_item(&kind, out),
                BlockEvent::Delta(kind, text) => self.write(&kind, &text, out),
                BlockEvent::Close { block, is_complete } => {
                    self.close_item(&block, is_complete, is_truncated, out)
                }
            }
        }
        match event {
            Event::Logprob(token) => self.recent_logprobs.push(token),
            Event::Done(reply) => self.end(*reply),
            _ => {}
        }
    }

    fn close(&mut self, report: Value, out: &mut Frames) {
        let response = self.whole(report);
        let status = self.head["status"].take();
        self.send_response(status.as_str().unwrap_or_default(), &response, out);
    }

    /// Stores the response before the client has it, as it may refer to it at once.
    fn whole(&mut self, report: Value) -> RawJson {
        self.head = merged(self.head.take(), report);
        let body = self.response();
        if let Some(PendingResponse { store, ticket, stored_history, items }) = self.pending.take() {
            let id = self.head["id"].as_str().unwrap_or_default();
            if !store.put_response(ticket, id, body.clone(), items, stored_history) {
                self.head["store"] = false.into();
                return self.response();
            }
        }
        body
    }

    /// OpenAI's SDKs raise at the first of these events, and Codex reads the second.
    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        let fields = json!({"code": error.code, "message": error.message, "param": error.param});
        self.send("error", merged(fields, error.openai()), &[], out);
        self.head["status"] = "failed".into();
        self.head["error"] = json!({"code": error.code, "message": error.message});
        self.send_response("failed", &self.response(), out);
    }

    /// Codex does not count a comment as a sign of life.
    fn keep_alive(&mut self, out: &mut Frames) {
        self.send_response(IN_PROGRESS, &self.response(), out);
    }
}
