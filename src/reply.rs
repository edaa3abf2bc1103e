//! What comes back: events while a reply is written, and their sum at its end.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_core::Stream;

use crate::{CacheMiss, Error, Message, Result, ThinkingMode, ToolCall};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A tool call begins.
    #[non_exhaustive]
    CallStart {
        /// For the result to refer to.
        id: String,
        /// The tool's whole name.
        name: String,
    },
    /// More of that call's arguments. The pieces join into a JSON object.
    CallArguments(String),
    /// That call is complete, and may be run.
    CallEnd,
    /// One token's probability, if asked for.
    Logprob(TokenLogprob),
    /// The last event: all of the above together, and what it cost.
    Done(Box<Reply>),
}

/// A token, as likely as the model found it before any sampling setting.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// Its id.
    pub token: u32,
    /// Its bytes, which may be part of a character.
    pub bytes: Vec<u8>,
    /// Its natural log-probability.
    pub logprob: f32,
    /// The likeliest tokens in its place, best first.
    pub alternatives: Vec<TokenLogprob>,
}

/// A finished reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// To append to the history. It holds complete calls only.
    pub message: Message,
    /// Why it ended.
    pub finish: Finish,
    /// Its tokens and times.
    pub usage: Usage,
    /// The thinking settings that were in effect.
    pub thinking: Thinking,
    /// Why a known conversation had to be prefilled again, if it had.
    pub cache_miss: Option<CacheMiss>,
    /// How many calls were cut off or broken beyond repair. Their text is in the message's content.
    pub broken_calls: usize,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its turn.
    Stop,
    /// The answer reached this stop string.
    StopString(String),
    /// The model waits for the results of its calls.
    ToolCalls,
    /// It reached `max_tokens` or the end of the context.
    Length,
}

/// What a reply cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Usage {
    /// All of the prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that was not computed for this request.
    pub cached_tokens: usize,
    /// All that was generated.
    pub completion_tokens: usize,
    /// The part of that inside the reasoning.
    pub reasoning_tokens: usize,
    /// How long the request waited before its first step.
    pub queue_time: Duration,
    /// From leaving the queue to the first token.
    pub prefill_time: Duration,
    /// From the first token to the last.
    pub generation_time: Duration,
    /// Tokens a second over the steps that added one token, if there were any.
    pub decode_speed: Option<f64>,
}

impl Usage {
    /// The part of the prompt that was computed for this request.
    pub fn computed_tokens(&self) -> usize {
        self.prompt_tokens - self.cached_tokens
    }
}

/// The thinking settings of a reply.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Thinking {
    /// Whether the model was free to think.
    pub enabled: bool,
    /// What it saw of its earlier reasoning.
    pub mode: ThinkingMode,
    /// Set if the model's chat format could not do as the request asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

pub(crate) type Draft = MessageBuilder;

/// Folds events into a message.
#[derive(Clone)]
pub(crate) struct MessageBuilder {
    pub message: Message,
    open_call: Option<ToolCall>,
    started_calls: usize,
}

impl MessageBuilder {
    pub fn new() -> Self {
        Self { message: Message::assistant(""), open_call: None, started_calls: 0 }
    }

    pub fn add(&mut self, event: &Event) {
        match event {
            Event::Reasoning(text) => self.message.reasoning.get_or_insert_default().push_str(text),
            Event::Content(text) => self.message.content.push_str(text),
            Event::CallStart { id, name } => {
                self.open_call = Some(ToolCall::new(id, name, ""));
                self.started_calls += 1;
            }
            Event::CallArguments(text) => {
                self.open_call.iter_mut().for_each(|call| call.arguments.push_str(text))
            }
            Event::CallEnd => self.message.tool_calls.extend(self.open_call.take()),
            Event::Logprob(_) | Event::Done(_) => {}
        }
    }

    pub fn has_unfinished_call(&self) -> bool {
        self.started_calls > self.message.tool_calls.len()
    }
}

/// A reply's events, ending in [`Event::Done`] or an error. Dropping it cancels the reply.
///
/// It is a blocking [`Iterator`], and [`Self::next_event`] or [`Self::into_stream`] serve async code on any
/// executor.
pub struct ReplyStream {
    /// `None` after the last event.
    events: Option<flume::Receiver<Result<Event>>>,
}

impl ReplyStream {
    pub(crate) fn new(events: flume::Receiver<Result<Event>>) -> Self {
        Self { events: Some(events) }
    }

    /// The next event, without blocking the thread.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        let received = self.events.as_ref()?.recv_async().await.ok();
        Some(settle(&mut self.events, received))
    }

    /// The events as an async stream.
    pub fn into_stream(self) -> impl Stream<Item = Result<Event>> + Send + Unpin {
        AsyncEvents(self.events.map(flume::Receiver::into_stream))
    }

    /// Blocks until the reply is finished.
    pub fn wait(self) -> Result<Reply> {
        self.into_iter().find_map(into_reply).unwrap_or(Err(Error::Stopped))
    }

    /// Waits for the finished reply, without blocking the thread.
    pub async fn reply(mut self) -> Result<Reply> {
        loop {
            if let Some(reply) = into_reply(self.next_event().await.ok_or(Error::Stopped)?) {
                return reply;
            }
        }
    }
}

fn into_reply(event: Result<Event>) -> Option<Result<Reply>> {
    event.map(|event| if let Event::Done(reply) = event { Some(*reply) } else { None }).transpose()
}

/// Closes the source after its last event. One that ends without such an event has lost its engine.
fn settle<T>(source: &mut Option<T>, received: Option<Result<Event>>) -> Result<Event> {
    let event = received.unwrap_or(Err(Error::Stopped));
    source.take_if(|_| matches!(event, Ok(Event::Done(_)) | Err(_)));
    event
}

impl Iterator for ReplyStream {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let received = self.events.as_ref()?.recv().ok();
        Some(settle(&mut self.events, received))
    }
}

struct AsyncEvents(Option<flume::r#async::RecvStream<'static, Result<Event>>>);

impl Stream for AsyncEvents {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(events) = &mut self.0 else { return Poll::Ready(None) };
        Pin::new(events).poll_next(context).map(|received| Some(settle(&mut self.0, received)))
    }
}
