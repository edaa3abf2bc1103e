//! The one thread that owns the model and its KV cache. It knows tokens, and nothing of text.
//!
//! Start with `scheduler.rs`, which has the step. `queue.rs` decides who runs, `plan.rs` how much each
//! computes, `pages.rs` what need not be computed at all, and `draft/` what is computed in advance.
//! `recurrence.rs` is for the models that keep a state beside their KV.

mod closer;
mod config;
pub mod draft;
mod drafting;
mod forward;
mod handle;
mod job;
mod metrics;
mod pages;
mod plan;
mod pulse;
mod queue;
mod quota;
mod recurrence;
mod saver;
mod scheduler;
mod sequence;
#[cfg(test)]
pub mod tests;
mod worker;

pub use config::{EngineConfig, SLOTS_TO_RUN};
pub use handle::Engine;
pub use job::{Client, Cost, Drafter, Job, Prewarm};
