//! From messages to the tokens of a prompt, and from a model's output back to a message.
//!
//! `turn` takes a request through `history`, and then through `prompt` with the model's `template`. The reply
//! goes through `parser`, and its tokens into the replay `ledger`. `prewarm` renders the start of the next
//! turn, and `misses` says why the cache fell short.
//! `revision` is what the ledger keeps of a conversation whose changes are appended.

mod api;
mod history;
mod ledger;
mod misses;
pub mod parser;
mod prewarm;
mod prompt;
mod revision;
pub mod schema;
#[cfg(feature = "cli")]
mod scripted;
mod template;
mod turn;

pub use api::{
    AppendedChange, CacheMiss, Change, ChatRequest, Effort, Event, Finish, Grammar, Message, MessageImage,
    MissCause, Prompt, Reply, Role, Sampling, Thinking, ThinkingMode, TokenLogprob, Tool, ToolCall,
    ToolChoice, Usage,
};
#[cfg(feature = "cli")]
pub use history::lift_inline_reasoning;
pub use ledger::Ledger;
pub use misses::MissTracker;
pub use prompt::{Encoder, Renderer};
pub use template::{ChatFormat, Template};
pub use turn::{ChatPipeline, Turn};
