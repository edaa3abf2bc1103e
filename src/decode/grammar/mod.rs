//! From a request to the grammar that its reply must follow.

mod bundle;
mod compiler;
mod lark;
mod spec;

pub use compiler::{Compiler, Constraint};
