//! A step's batch: a list of entries, one for each sequence that computes, in the queue's order.

use std::ops::Range;

use crate::cache::StateHandle;

pub struct BatchEntry {
    /// An index into the queue.
    pub sequence: usize,
    /// The positions to compute.
    pub tokens: Range<usize>,
    /// How many of the last positions want logits.
    pub outputs: usize,
    /// Guesses at the tokens after those positions. They are computed too, and each wants logits.
    pub draft: Vec<u32>,
    /// The slots that get recurrent state, in the order of their positions.
    pub saves: Vec<StateHandle>,
}
