//! From a reply's blocks to Anthropic's events, or to its whole message.

use serde_json::{Value, json};

use crate::server::error::ApiError;
use crate::server::json::{RawJson, merged, raw};
use crate::server::reply::blocks::{BlockBuilder, BlockEvent, BlockKind, ContentBlock};
use crate::server::reply::protocol::{Frames, Protocol, new_id};
use crate::server::request::parsed::ParsedRequest;
use crate::{Event, Finish, Reply};

/// Clients expect a signature on each thinking block. Nothing checks it: replay goes by the text.
const SIGNATURE: &str = "cnVtaW5hdGU=";

/// At the default interval, a silent stream gets an empty delta every two minutes.
const KEEP_ALIVES_PER_DELTA: usize = 24;

pub struct MessagesProtocol {
    message: Value,
    max_tokens: Option<usize>,
    blocks: BlockBuilder,
    /// The blocks that have closed. A whole reply has no broken call among them.
    content: Vec<Value>,
    stop: Value,
    usage: Value,
    /// The keep-alives sent since the last block event.
    keep_alives: usize,
}

fn block_json(kind: &BlockKind, text: &str) -> Value {
    match kind {
        BlockKind::Reasoning => {
            let signature = if text.is_empty() { "" } else { SIGNATURE };
            json!({"type": "thinking", "thinking": text, "signature": signature})
        }
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Call(call) => {
            let input: Value = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": call.id, "name": call.tool.name, "input": input})
        }
    }
}

fn delta_json(kind: &BlockKind, text: &str) -> Value {
    match kind {
        BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
        BlockKind::Text => json!({"type": "text_delta", "text": text}),
        BlockKind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
    }
}

impl MessagesProtocol {
    pub fn new(model: &str, parsed: &ParsedRequest) -> Self {
        let message = json!({
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
        });
        Self {
            message,
            max_tokens: parsed.request.sampling.max_tokens.filter(|_| !parsed.request.prewarm),
            blocks: BlockBuilder::new(parsed),
            content: Vec::new(),
            stop: Value::Null,
            usage: Value::Null,
            keep_alives: 0,
        }
    }

    fn send_delta(&self, delta: Value, out: &mut Frames) {
        out.typed(json!({"type": "content_block_delta", "index": self.content.len(), "delta": delta}));
    }

    fn write_block_event(&mut self, event: BlockEvent, out: &mut Frames) {
        self.keep_alives = 0;
        let index = self.content.len();
        match event {
            BlockEvent::Open(kind) => {
                let block = block_json(&kind, "");
                out.typed(json!({"type": "content_block_start", "index": index, "content_block": block}));
            }
            BlockEvent::Delta(kind, text) => self.send_delta(delta_json(&kind, &text), out),
            BlockEvent::Close { block: ContentBlock { kind, text }, is_complete } => {
                if matches!(kind, BlockKind::Reasoning) {
                    self.send_delta(json!({"type": "signature_delta", "signature": SIGNATURE}), out);
                }
                // Agents run a call as soon as its block stops.
                if is_complete {
                    out.typed(json!({"type": "content_block_stop", "index": index}));
                }
                self.content.push(block_json(&kind, &text));
            }
        }
    }

    fn end(&mut self, reply: &Reply) {
        let is_below_limit = self.max_tokens.is_some_and(|limit| reply.usage.completion_tokens < limit);
        let (reason, sequence) = match &reply.finish {
            Finish::Length if is_below_limit => ("model_context_window_exceeded", None),
            Finish::Length => ("max_tokens", None),
            // The SDKs complete a call's unclosed JSON. This reason is how the protocol warns of that.
            _ if self.blocks.has_sent_broken_call() => ("max_tokens", None),
            Finish::StopString(stop) => ("stop_sequence", Some(stop)),
            Finish::ToolCalls => ("tool_use", None),
            _ => ("end_turn", None),
        };
        self.stop = json!({"stop_reason": reason, "stop_sequence": sequence});
        self.usage = json!({
            "input_tokens": reply.usage.computed_tokens(),
            "cache_read_input_tokens": reply.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.usage.completion_tokens,
        });
    }
}

impl Protocol for MessagesProtocol {
    fn open(&mut self, prompt_tokens: usize, out: &mut Frames) {
        self.message["usage"] = json!({"input_tokens": prompt_tokens, "output_tokens": 0});
        out.typed(json!({"type": "message_start", "message": self.message}));
    }

    fn event(&mut self, _: usize, event: Event, out: &mut Frames) {
        for block_event in self.blocks.push(&event) {
            self.write_block_event(block_event, out);
        }
        if let Event::Done(reply) = event {
            self.end(&reply);
        }
    }

    fn has_sent_broken_call(&self, _: usize) -> bool {
        self.blocks.has_sent_broken_call()
    }

    fn close(&mut self, report: Value, out: &mut Frames) {
        out.typed(merged(json!({"type": "message_delta", "delta": self.stop, "usage": self.usage}), report));
        out.typed(json!({"type": "message_stop"}));
    }

    fn whole(&mut self, report: Value) -> RawJson {
        let ending = json!({"content": self.content, "usage": self.usage});
        raw(&[ending, self.stop.take(), report].into_iter().fold(self.message.take(), merged))
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        out.typed(error.anthropic());
    }

    /// Claude Code gives up after ten minutes of pings alone, so a long silence also gets a delta that says nothing.
    fn keep_alive(&mut self, out: &mut Frames) {
        out.typed(json!({"type": "ping"}));
        self.keep_alives += 1;
        if self.keep_alives.is_multiple_of(KEEP_ALIVES_PER_DELTA) {
            let delta = json!({"stop_reason": null, "stop_sequence": null});
            out.typed(json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 0}}));
        }
    }
}
