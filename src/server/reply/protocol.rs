//! What a wire protocol supplies: the JSON for the events of a reply.

use std::time::SystemTime;

use axum::response::sse;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::server::error::ApiError;
use crate::server::json::{RawJson, raw};
use crate::{Event, Finish};

/// A whole reply sees the same events as a stream, but its frames go nowhere.
pub trait Protocol: Send {
    fn open(&mut self, prompt_tokens: usize, out: &mut Frames);

    fn event(&mut self, choice: usize, event: Event, out: &mut Frames);

    /// Whether this choice has sent pieces of a call that broke, and so says that it was cut off.
    fn has_sent_broken_call(&self, _choice: usize) -> bool {
        false
    }

    /// Ends a stream, after the last event of every choice. `report` is what a reply says on every protocol.
    fn close(&mut self, report: Value, out: &mut Frames);

    /// The body of a reply that is not streamed, in place of [`Self::close`].
    fn whole(&mut self, report: Value) -> RawJson;

    fn fail(&mut self, error: &ApiError, out: &mut Frames);

    fn keep_alive(&mut self, out: &mut Frames) {
        out.push(|| sse::Event::DEFAULT_KEEP_ALIVE);
    }
}

/// The server-sent events that are ready to go out.
pub struct Frames {
    is_streamed: bool,
    ready: Vec<sse::Event>,
}

impl Frames {
    pub fn new(is_streamed: bool) -> Self {
        Self { is_streamed, ready: Vec::new() }
    }

    pub fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    pub fn take(&mut self) -> Vec<sse::Event> {
        std::mem::take(&mut self.ready)
    }

    pub fn data(&mut self, text: &str) {
        self.push(|| sse::Event::default().data(text));
    }

    pub fn named(&mut self, name: &str, data: &RawValue) {
        self.push(|| sse::Event::default().event(name).data(data.get()));
    }

    /// Sends an event that is named after its `type`.
    pub fn typed(&mut self, data: Value) {
        self.named(data["type"].as_str().unwrap_or_default(), &raw(&data));
    }

    fn push(&mut self, frame: impl FnOnce() -> sse::Event) {
        if self.is_streamed {
            self.ready.push(frame());
        }
    }
}

/// Why a reply ended, in OpenAI's words, which the log uses too.
pub fn finish_reason(finish: &Finish) -> &'static str {
    match finish {
        Finish::ToolCalls => "tool_calls",
        Finish::Length => "length",
        _ => "stop",
    }
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// An id that cannot be guessed, as a stored response is found by its id.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{}", uuid::Uuid::new_v4().simple())
}
