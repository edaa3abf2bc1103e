//! The public data types of a chat: what a caller sends, and what it gets back.

mod cache_miss;
mod event;
mod message;
mod prompt;
mod request;

pub use cache_miss::{CacheMiss, MissCause};
pub use event::{Event, Finish, Reply, Thinking, TokenLogprob, Usage};
pub use message::{Message, Role, Tool, ToolCall};
pub use prompt::Prompt;
pub use request::{ChatRequest, Effort, Grammar, Sampling, ThinkingMode, ToolChoice};
