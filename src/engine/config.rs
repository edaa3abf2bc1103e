//! The engine's sizes and limits.

use crate::cache::SaveBudget;

/// The fewest state slots that will do: a reply and a pre-warm each read one slot and write another.
pub const SLOTS_TO_RUN: usize = 4;
/// A reply runs on two slots, and has one for its snapshots.
const SLOTS_PER_REPLY: usize = 3;

#[derive(Clone, Copy)]
pub struct EngineConfig {
    /// The size of the KV cache. Any one sequence must fit in it.
    pub pages: usize,
    /// The slots for recurrent state: none if the model has no such state, and else [`SLOTS_TO_RUN`] at least.
    pub state_slots: usize,
    pub save_budget: SaveBudget,
    /// Prompt tokens in one step.
    pub prefill_chunk: usize,
    /// Replies that are written at once.
    pub max_running: usize,
    /// Replies that may wait beyond `max_running`.
    pub max_queue: usize,
    /// The length of every draft. By default each is as long as pays.
    pub draft_tokens: Option<usize>,
}

impl EngineConfig {
    /// Replies that are written at once, as far as the slots for their state allow.
    pub fn most_running(&self) -> usize {
        match self.state_slots {
            0 => self.max_running,
            slots => self.max_running.min(slots / SLOTS_PER_REPLY),
        }
    }
}
