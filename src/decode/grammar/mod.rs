//! From a request to the grammar that its reply must follow: `spec` says what is constrained, `lark` writes
//! the rules, and `compiler` has llguidance compile them.

mod budget;
mod compiler;
mod document;
mod lark;
mod spec;

pub use compiler::{CompiledGrammar, GrammarCompiler};
