//! The gated delta rule, in three rounds of tasks: each token's inputs, the recurrence, and the output's norm.
//!
//! Invariant: a token's bits follow from the state before it alone. The recurrence takes one token at a time, with
//! the same operations in the same order wherever a step starts, saves or ends. The tests compare chunkings bit
//! for bit.

mod inputs;
mod recurrence;
mod slots;
mod tasks;

pub use tasks::Delta;
