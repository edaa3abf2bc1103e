//! How much memory the GPU may still take.
//!
//! A buffer shows in the host's free memory only once it is wired. So what the host can give is measured before a
//! model is loaded, and the buffers are counted against that.

use crate::host_memory::wirable_memory;

/// Buffers of more than this are a model's. Less is what the check at start leaves behind.
const MODEL_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct MemoryBudget {
    /// What all buffers may take.
    limit: Option<usize>,
}

impl MemoryBudget {
    /// `taken` is the size of all buffers, and `host` is what the host has free now.
    pub fn available(&mut self, working_set: usize, taken: usize, host: usize) -> usize {
        if taken < MODEL_BYTES {
            self.limit = None;
        }
        let limit = *self.limit.get_or_insert(wirable_memory(working_set, host));
        // Other programs may have grown since.
        limit.saturating_sub(taken).min(host)
    }
}
