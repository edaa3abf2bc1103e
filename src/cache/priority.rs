//! The one order in which pages, snapshots and files are evicted: the lowest priority goes first.
//!
//! The chance of reuse is taken to halve with each [`HALF_LIFE`] without use. So a priority is a time of last use,
//! moved back by a half-life for each halving of the chance, and forward for each doubling of the work saved. Time
//! passes alike for all, so the order never changes by itself, and a file keeps its place as its modification time.

use std::time::{Duration, SystemTime};

/// Nine in ten of a person's pauses are shorter than this.
const HALF_LIFE: Duration = Duration::from_secs(20 * 60);
/// What is unlikely to be reused has an eighth of the chance.
const UNLIKELY: Duration = HALF_LIFE.saturating_mul(3);
/// No amount of work makes up for this.
const ABANDONED: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// What is known of whether computed tokens will be asked for again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reuse {
    /// Their conversation has gone on without them.
    Abandoned,
    /// Nobody has come back for them, as with a request for a title.
    Unproven,
    /// They have been reused, or their conversation is known to go on.
    Proven,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority(pub(super) SystemTime);

impl Priority {
    pub const LOWEST: Self = Self(SystemTime::UNIX_EPOCH);

    /// The priority of what has just been used.
    pub fn now(reuse: Reuse) -> Self {
        let handicap = match reuse {
            Reuse::Abandoned => ABANDONED,
            Reuse::Unproven => UNLIKELY,
            Reuse::Proven => Duration::ZERO,
        };
        Self(SystemTime::now() - handicap)
    }

    /// The priority of what only an edit or a retry would need.
    pub fn unlikely(self) -> Self {
        Self(self.0 - UNLIKELY)
    }

    /// The priority weighted by the tokens that reuse would save.
    pub fn saving(self, tokens: usize) -> Self {
        Self(self.0 + HALF_LIFE.mul_f64((tokens.max(1) as f64).log2()))
    }

    pub fn is_abandoned(self) -> bool {
        self.0 < SystemTime::now() - ABANDONED / 2
    }
}
