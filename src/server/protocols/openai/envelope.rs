//! What OpenAI's chat and completions routes put around their choices.

use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::Usage;
use crate::server::error::{ApiError, Result};
use crate::server::json::{RawJson, extended, merged, raw};
use crate::server::reply::protocol::{Frames, new_id, now};
use crate::server::request::field::JsonField;

const END: &str = "[DONE]";

pub struct Envelope {
    head: Value,
    has_usage_chunk: bool,
    choices_per_prompt: usize,
    open_choices: usize,
    /// The usage of the choices that have ended, summed. Each prompt counts once.
    usage: Usage,
    /// The end of the last choice, which waits for the summary.
    last: Option<RawJson>,
}

impl Envelope {
    pub fn new(
        model: &str,
        body: &JsonField,
        id_prefix: &str,
        object: &str,
        choices: usize,
        prompts: usize,
    ) -> Result<Self> {
        Ok(Self {
            head: json!({"id": new_id(id_prefix), "object": object, "created": now(), "model": model}),
            has_usage_chunk: body.get("stream_options").get("include_usage").is_set()?,
            choices_per_prompt: choices,
            open_choices: choices * prompts,
            usage: Usage::default(),
            last: None,
        })
    }

    pub fn chunk(&self, choice: &RawValue, out: &mut Frames) {
        out.data(extended(&self.head, &[("choices", &raw(&[choice]))]).get());
    }

    /// Counts a choice that has ended.
    pub fn count(&mut self, index: usize, usage: &Usage) {
        if index.is_multiple_of(self.choices_per_prompt) {
            self.usage.prompt_tokens += usage.prompt_tokens;
            self.usage.cached_tokens += usage.cached_tokens;
        }
        self.usage.completion_tokens += usage.completion_tokens;
        self.usage.reasoning_tokens += usage.reasoning_tokens;
        self.open_choices -= 1;
    }

    /// The last chunk of a choice that has been counted.
    pub fn last_chunk(&mut self, choice: RawJson, out: &mut Frames) {
        if self.open_choices == 0 && !self.has_usage_chunk {
            self.last = Some(choice);
        } else {
            self.chunk(&choice, out);
        }
    }

    pub fn close(&mut self, report: Value, out: &mut Frames) {
        let choices = Vec::from_iter(self.last.take());
        out.data(self.whole(choices, report).get());
        out.data(END);
    }

    pub fn fail(&self, error: &ApiError, out: &mut Frames) {
        out.data(&error.openai().to_string());
        out.data(END);
    }

    pub fn whole(&self, choices: Vec<RawJson>, report: Value) -> RawJson {
        let usage = json!({
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.completion_tokens,
            "total_tokens": self.usage.prompt_tokens + self.usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.usage.reasoning_tokens},
        });
        let list = raw(&choices);
        drop(choices);
        let summary = merged(json!({"usage": usage}), report);
        extended(&merged(self.head.clone(), summary), &[("choices", &list)])
    }
}
