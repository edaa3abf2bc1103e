//! Continuous batching: `scheduler.rs` makes a step, `queue.rs` decides which sequences run, `background.rs` whether a
//! step is a pre-warm's, and `budget.rs` how many tokens each sequence computes.
//! `lifecycle.rs` takes sequences in and out.

mod background;
mod budget;
mod images;
mod lifecycle;
mod queue;
mod scheduler;
mod unrendered;

pub use queue::MAX_PREWARMS;
pub use scheduler::Scheduler;
pub use unrendered::{EndedReply, ReplyId};
