//! Which snapshots are worth their wear on the disk. One can be as large as the KV of thousands of tokens.

use std::time::Instant;

/// So few bytes wear no disk.
const FREE_BYTES: usize = 1 << 20;
/// A conversation that pauses earns its last snapshot this many bytes a second.
const PAUSE_BYTES_PER_SECOND: f64 = 2e6;
/// No snapshot is saved that is more than this many times the KV of the tokens that it saves.
const MOST_WEAR: usize = 16;

/// The sizes of one model's snapshots and KV.
#[derive(Clone, Copy)]
pub struct SaveBudget {
    pub snapshot_bytes: usize,
    pub token_bytes: usize,
}

#[derive(Clone, Copy)]
pub enum SaveMoment {
    /// The snapshot stays in memory, so saving it only guards against a crash.
    Early(Instant),
    /// The snapshot is about to be evicted, or the process to end.
    LastChance,
}

impl SaveBudget {
    /// Whether to save a snapshot that is `tokens` past the last one on disk. It may be where its conversation paused.
    pub fn allows(self, tokens: usize, paused_since: Option<Instant>, moment: SaveMoment) -> bool {
        let earned = FREE_BYTES + tokens * self.token_bytes;
        if self.snapshot_bytes > MOST_WEAR * earned {
            return false;
        }
        let SaveMoment::Early(now) = moment else { return true };
        let pause = paused_since.map_or(0.0, |since| (now - since).as_secs_f64());
        self.snapshot_bytes <= earned + (pause * PAUSE_BYTES_PER_SECOND) as usize
    }
}
