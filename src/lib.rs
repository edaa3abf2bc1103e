//! A local inference runtime for GLM reasoning models, built around their thinking modes and a prefix cache.
//!
//! Send the whole history each time, and choose a [`ThinkingMode`]: it decides what the model sees again
//! of its earlier reasoning. If that is preserved, a request on a cached history computes only its new messages.
//! If it is cleared, the finished turn is computed once more, in the background, ahead of the next request.
//!
//! ```
//! use ruminate::{ChatRequest, Event, Message, Options, Runtime, ThinkingMode};
//!
//! let runtime = Runtime::load("demo", &Options::default())?;
//! let mut history = vec![Message::user("Pick a secret number.")];
//! for event in runtime.chat(ChatRequest::new(history.clone()))? {
//!     match event? {
//!         Event::Reasoning(text) | Event::Content(text) => print!("{text}"),
//!         Event::Done(reply) => history.push(reply.message),
//!         _ => {}
//!     }
//! }
//!
//! history.push(Message::user("What was the secret?"));
//! let reply = runtime.chat(ChatRequest::new(history).with_mode(ThinkingMode::Preserved))?.wait()?;
//! assert!(reply.message.content.starts_with("It was"));
//! assert!(reply.usage.cached_tokens > reply.usage.computed_tokens());
//! # Ok::<(), ruminate::Error>(())
//! ```
//!
//! The same in async code, on any executor:
//!
//! ```
//! # use ruminate::{ChatRequest, Event, Message, Options, Runtime};
//! # let runtime = Runtime::load("demo", &Options::default())?;
//! # pollster::block_on(async {
//! let mut events = runtime.chat(ChatRequest::new([Message::user("Say tiger.")]))?;
//! let mut answer = String::new();
//! while let Some(event) = events.next_event().await {
//!     if let Event::Content(text) = event? {
//!         answer += &text;
//!     }
//! }
//! assert_eq!(answer, "You said tiger.");
//! # Ok::<(), ruminate::Error>(())
//! # })?;
//! # Ok::<(), ruminate::Error>(())
//! ```
//!
//! With `default-features = false` the crate builds without its server and command line.

#![forbid(unsafe_code)]
#![deny(missing_docs)]

mod api;
mod cache;
mod chat;
// The binary calls the command line.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod decode;
mod engine;
mod error;
mod images;
mod runtime;
// The fuzzer calls the server's request readers.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod server;

pub use api::{
    Choices, CompletionRequest, Draft, Info, Options, Progress, ProgressWatch, ReplyStream, Stats,
};
pub use cache::CacheLock;
pub use chat::parser::{CallSyntax, Parser, Phase};
pub use chat::{
    AppendedChange, CacheMiss, Change, ChatRequest, Effort, Event, Finish, Grammar, Message, MessageImage,
    MissCause, Prompt, Reply, Role, Sampling, Thinking, ThinkingMode, TokenLogprob, Tool, ToolCall,
    ToolChoice, Usage,
};
pub use error::{Error, Result};
pub use images::Image;
pub use ruminate_kernels::{DeviceChoice, KvDtype};
pub use ruminate_models::{LoadObserver, LoadProgress, LoadStage, Quantize};
pub use runtime::Runtime;

fn random_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(22).collect()
}
