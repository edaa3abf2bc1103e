//! Splits a model's output into reasoning, answer and tool calls.
//!
//! Invariants, which the property tests and the fuzzer check:
//! - However the text is cut into chunks, the events join up to the same.
//! - No call is invented: one that has two readings is no call.
//! - No output vanishes: what is no call comes back as text, but for a stray think tag.

mod calls;
mod lexer;
mod output;
mod syntax;
mod text;

pub use output::{GrammarScope, OpenBlock, Parser};
pub use syntax::{CallSyntax, Phase, THINK_CLOSE, THINK_OPEN, THINK_TAGS, Tag};
