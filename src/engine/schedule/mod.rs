//! Continuous batching: `scheduler.rs` makes a step, `queue.rs` decides which sequences run in it, and `budget.rs`
//! how many tokens each computes.

mod budget;
mod queue;
mod scheduler;

pub use queue::MAX_PREWARMS;
pub use scheduler::{EndedReply, Scheduler};
