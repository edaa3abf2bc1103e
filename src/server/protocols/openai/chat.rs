//! OpenAI's `/v1/chat/completions`.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::envelope::Envelope;
use super::message::{self, logprob_json};
use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::json::{RawJson, extended, merged, raw};
use crate::server::models::ModelLease;
use crate::server::reply::action::{GenerationRequest, RouteAction};
use crate::server::reply::blocks::{BlockBuilder, BlockEvent, BlockKind, CallHeader, ContentBlock};
use crate::server::reply::protocol::{Frames, Protocol, finish_reason};
use crate::server::request::field::JsonField;
use crate::server::request::history::{HistoryBuilder, role};
use crate::server::request::parsed::ParsedRequest;
use crate::server::request::sampling;
use crate::server::request::tools::{ToolForm, custom_input};
use crate::{Event, Reply, Role};

pub fn read(app: &App, body: &JsonField) -> Result<ParsedRequest> {
    let mut history = HistoryBuilder::default();
    let mut changes = Vec::new();
    for (index, field) in body.get("messages").items()?.iter().enumerate() {
        if role(&field.clone().object()?.get("role"))? == Role::System {
            message::warn_of_name(field);
            changes.extend(history.push_system(index, field, "")?);
            continue;
        }
        for message in message::message(field)? {
            history.push(index, message, &field.get("content"));
        }
    }
    let mut parsed = ParsedRequest::new(app, body, history, &[], &changes)?;
    parsed.request.omit_generation_prompt = body.get("add_generation_prompt").flag()? == Some(false);
    parsed.request.sampling.logprobs = sampling::logprobs(body, body.get("logprobs").is_set()?)?;
    Ok(parsed)
}

pub fn create(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    let mut parsed = read(app, body)?;
    let ends_with_reply = parsed.request.messages.last().is_some_and(|last| last.role == Role::Assistant);
    if parsed.request.omit_generation_prompt && !ends_with_reply {
        return Err(body
            .get("add_generation_prompt")
            .invalid("can be false only after an assistant message"));
    }
    if body.get("store").is_set()? {
        body.get("store").warn("has no effect: only /v1/responses stores replies");
    }
    // A client of the older `functions` reads one `function_call`.
    let is_legacy = body.value["tools"].is_null() && !body.value["functions"].is_null();
    parsed.request.single_tool_call |= is_legacy;

    let count = app.settings.limits.choices(&body.get("n"), 1)?;
    let object = if body.get("stream").is_set()? { "chat.completion.chunk" } else { "chat.completion" };
    let choice = |index| ChatChoice {
        index,
        is_legacy,
        blocks: BlockBuilder::new(&parsed),
        opened_calls: 0,
        calls: Vec::new(),
        logprobs: Vec::new(),
        whole: None,
    };
    let chat = ChatProtocol {
        envelope: Envelope::new(model.name(), body, "chatcmpl-", object, count, 1)?,
        choices: (0..count).map(choice).collect(),
    };
    RouteAction::generate(app, model, body, GenerationRequest::Chat(Box::new(parsed.request), count), chat)
}

struct ChatChoice {
    index: usize,
    /// Whether the client sent the older `functions`, and so reads one `function_call`.
    is_legacy: bool,
    blocks: BlockBuilder,
    opened_calls: usize,
    /// The calls that are complete.
    calls: Vec<Value>,
    /// The log-probabilities that have not gone out yet.
    logprobs: Vec<RawJson>,
    whole: Option<RawJson>,
}

fn call_json(call: &CallHeader, arguments: &str) -> Value {
    let name = &call.tool.name;
    match call.tool.form {
        ToolForm::Custom => {
            json!({"id": call.id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}})
        }
        _ => json!({"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}),
    }
}

impl ChatChoice {
    /// What a stream sends for this event, if anything. A custom call goes out in one piece, at its end.
    fn delta(&mut self, event: BlockEvent) -> Option<Value> {
        let is_custom = |call: &CallHeader| call.tool.form == ToolForm::Custom;
        let piece = match event {
            BlockEvent::Delta(BlockKind::Reasoning, text) => return Some(json!({"reasoning_content": text})),
            BlockEvent::Delta(BlockKind::Text, text) => return Some(json!({"content": text})),
            BlockEvent::Open(BlockKind::Call(call)) => {
                self.opened_calls += 1;
                (!is_custom(&call)).then(|| call_json(&call, ""))?
            }
            BlockEvent::Delta(BlockKind::Call(call), text) if !is_custom(&call) => {
                json!({"function": {"arguments": text}})
            }
            BlockEvent::Close {
                block: ContentBlock { kind: BlockKind::Call(call), text },
                is_complete: true,
            } => {
                self.calls.push(call_json(&call, &text));
                self.calls.last().filter(|_| is_custom(&call))?.clone()
            }
            _ => return None,
        };
        if self.is_legacy {
            return Some(json!({"function_call": piece["function"]}));
        }
        Some(json!({"tool_calls": [merged(json!({"index": self.opened_calls - 1}), piece)]}))
    }

    fn message(&mut self, reply: &Reply) -> Value {
        let mut message = message::to_json(&reply.message);
        if let Some(fields) = message.as_object_mut()
            && let Some(first) = self.calls.first()
        {
            if self.is_legacy {
                fields.shift_remove("tool_calls");
                fields.insert("function_call".into(), first["function"].clone());
            } else {
                fields.insert("tool_calls".into(), std::mem::take(&mut self.calls).into());
            }
        }
        message
    }

    /// `length` is the protocol's one way to say that a call is not whole.
    fn finish_reason(&self, reply: &Reply) -> &'static str {
        match finish_reason(&reply.finish) {
            _ if self.blocks.has_sent_broken_call() => "length",
            "tool_calls" if self.is_legacy => "function_call",
            reason => reason,
        }
    }

    fn json(&mut self, key: &str, body: Value, finish_reason: Option<&str>) -> RawJson {
        let logprobs = if self.logprobs.is_empty() {
            RawValue::NULL.to_owned()
        } else {
            let list = raw(&std::mem::take(&mut self.logprobs));
            extended(&json!({}), &[("content", &list)])
        };
        let fields = json!({"index": self.index, key: body, "finish_reason": finish_reason});
        extended(&fields, &[("logprobs", &logprobs)])
    }
}

struct ChatProtocol {
    envelope: Envelope,
    choices: Vec<ChatChoice>,
}

impl Protocol for ChatProtocol {
    fn open(&mut self, _: usize, out: &mut Frames) {
        for choice in &mut self.choices {
            self.envelope
                .chunk(&choice.json("delta", json!({"role": "assistant", "content": ""}), None), out);
        }
    }

    fn event(&mut self, index: usize, event: Event, out: &mut Frames) {
        let choice = &mut self.choices[index];
        for block_event in choice.blocks.push(&event) {
            if let Some(delta) = choice.delta(block_event).filter(|_| out.is_streamed()) {
                self.envelope.chunk(&choice.json("delta", delta, None), out);
            }
        }
        match event {
            Event::Logprob(token) => choice.logprobs.push(logprob_json(&token)),
            Event::Done(reply) => {
                self.envelope.count(index, &reply.usage);
                let reason = Some(choice.finish_reason(&reply));
                if out.is_streamed() {
                    self.envelope.last_chunk(choice.json("delta", json!({}), reason), out);
                } else {
                    let message = choice.message(&reply);
                    choice.whole = Some(choice.json("message", message, reason));
                }
            }
            _ => {}
        }
    }

    fn has_sent_broken_call(&self, index: usize) -> bool {
        self.choices[index].blocks.has_sent_broken_call()
    }

    fn close(&mut self, report: Value, out: &mut Frames) {
        self.envelope.close(report, out);
    }

    fn whole(&mut self, report: Value) -> RawJson {
        let choices = self.choices.drain(..).filter_map(|choice| choice.whole).collect();
        self.envelope.whole(choices, report)
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        self.envelope.fail(error, out);
    }
}
