//! Reads tool calls, with a reader for each call syntax: `json`, `tagged` and `untagged`.
//!
//! A new syntax needs its tags in `parser::syntax`, and a reader that `block` chooses. Past calls are written
//! in `prompt::call_text`, and calls are constrained in `decode::grammar::lark`.

mod block;
mod emitter;
mod json;
mod json_repair;
mod raw_value;
mod tagged;
mod tentative;
mod untagged;

pub use block::CallBlock;
pub use emitter::{BlockStatus, CallEmitter};
pub use raw_value::Recognition;
pub use tentative::TentativeCalls;
pub use untagged::UntaggedCalls;
