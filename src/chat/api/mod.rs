//! The public data types of a chat: what a caller sends, and what it gets back.

mod cache_miss;
mod change;
mod effort;
mod event;
mod message;
mod prompt;
mod request;
mod tool;

pub use cache_miss::{CacheMiss, MissCause};
pub use change::{AppendedChange, Change};
pub use effort::Effort;
pub use event::{Event, Finish, Reply, Thinking, TokenLogprob, Usage};
pub use message::{Message, MessageImage, Role, ToolCall};
pub use prompt::Prompt;
pub use request::{ChatRequest, Grammar, Sampling, ThinkingMode, ToolChoice};
pub use tool::Tool;
