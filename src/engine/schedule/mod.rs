//! Continuous batching: `scheduler.rs` makes a step, `queue.rs` decides which sequences run, `background.rs` whether a
//! step is a pre-warm's, and `budget.rs` how many tokens each sequence computes.

mod background;
mod budget;
mod queue;
mod scheduler;
mod unrendered;

pub use queue::MAX_PREWARMS;
pub use scheduler::{EndedReply, Scheduler};
pub use unrendered::ReplyId;
