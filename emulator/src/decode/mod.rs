//! Turns a parsed kernel into one that can run: a closure for each instruction, on physical registers.
//!
//! Invariant: an instruction that is not understood becomes one that faults when it is reached, so nothing is
//! skipped.

mod dataflow;
mod instructions;
mod kernel;
mod lanewise;
mod register_map;
mod statement;

pub use kernel::{DecodeSummary, decode_all, decode_kernel};
