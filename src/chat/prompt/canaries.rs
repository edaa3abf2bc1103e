//! Checks that a template which is not built in shows all of a request, as the probes cannot try every shape.
//!
//! Each text gets a number appended, its canary, which must turn up in the rendering. Digits pass through any
//! filter that escapes, trims or changes case.

use std::collections::HashSet;

use serde_json::Value;

use crate::chat::template::is_space;
use crate::{Error, Result};

/// The length of a canary's own number, after the prefix that all share.
const DIGITS: usize = 8;

/// The part of the request that a canary was put in.
#[derive(Clone, Copy)]
enum RequestPart {
    /// A part of the message with this index.
    Message(&'static str, usize),
    Tool(usize),
}

pub struct Canaries {
    /// The prefix is random, so that no text has it.
    prefix: String,
    parts: Vec<RequestPart>,
}

impl Canaries {
    pub fn new() -> Self {
        Self { prefix: fastrand::u64(1 << 60..).to_string(), parts: Vec::new() }
    }

    /// `index` is the one to name in a refusal.
    pub fn mark_message(&mut self, message: &mut Value, index: usize, shows_reasoning: bool) {
        self.mark(message.get_mut("content"), RequestPart::Message("text", index));
        if shows_reasoning {
            self.mark(message.get_mut("reasoning_content"), RequestPart::Message("reasoning", index));
        }
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        for call in calls.into_iter().flatten() {
            let part = RequestPart::Message("tool calls", index);
            self.mark(call.pointer_mut("/function/name"), part);
            let arguments = call.pointer_mut("/function/arguments").and_then(Value::as_object_mut);
            for value in arguments.into_iter().flat_map(|arguments| arguments.values_mut()) {
                self.mark(Some(value), part);
            }
        }
    }

    pub fn mark_tool(&mut self, tool: &mut Value, index: usize) {
        self.mark(tool.pointer_mut("/function/name"), RequestPart::Tool(index));
    }

    fn mark(&mut self, value: Option<&mut Value>, part: RequestPart) {
        let Some(Value::String(text)) = value else { return };
        let end = text.trim_end_matches(is_space).len();
        if end > 0 {
            text.insert_str(end, &format!(" {}{:0DIGITS$}", self.prefix, self.parts.len()));
            self.parts.push(part);
        }
    }

    /// Refuses the request if the rendering lacks a canary.
    pub fn check(&self, rendering: &str) -> Result<()> {
        let numbers = rendering.split(&self.prefix).skip(1);
        let found: HashSet<usize> = numbers.filter_map(|rest| rest.get(..DIGITS)?.parse().ok()).collect();
        let Some(lost) = (0..self.parts.len()).find(|number| !found.contains(number)) else { return Ok(()) };
        let (param, what) = match self.parts[lost] {
            RequestPart::Message(part, index) => ("messages", format!("the {part} of message {index}")),
            RequestPart::Tool(index) => ("tools", format!("tool {index}")),
        };
        let fix = "leave that out, or name a built-in format with `--chat-template`";
        Err(Error::invalid(
            param,
            format_args!("cannot reach the model: its chat template drops {what}; {fix}"),
        ))
    }
}
