//! The one thread that owns the model and its KV cache. It knows tokens, and nothing of text.
//!
//! A [`Job`] comes in through `threads/` and becomes a sequence. In each step, `schedule/` decides which tokens are
//! computed, `memory/` finds those that need not be, `forward.rs` runs the model, and `draft/` guesses the next ones.
//! Start with `schedule/scheduler.rs`, which has the step.

mod batch;
mod config;
pub mod draft;
pub mod forward;
mod held_images;
mod job;
mod memory;
mod metrics;
mod schedule;
mod sequence;
mod snapshot_plan;
#[cfg(test)]
pub mod tests;
mod threads;

pub use config::{EngineConfig, SLOTS_TO_RUN};
pub use job::{Drafter, Job, Prewarm, PrewarmRenderer, ReplyHandler, ReplyStats};
pub use threads::Engine;
