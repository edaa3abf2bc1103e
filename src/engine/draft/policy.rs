//! Decides which drafter a reply uses in its next step, and for how many tokens.
//!
//! A draft yields its expected accepted tokens, and costs its measured price. Each reply takes the draft that gives
//! it the most tokens for its time, or none if plain decoding is as fast.

use super::prices::{Batch, Prices};
use crate::engine::job::{Client, Drafter};

/// The most tokens that one reply drafts in a step.
pub const MAX_DRAFT: usize = 32;
/// A draft must promise this much more speed than none, as both its chances and its price are estimates.
const LEAST_GAIN: f32 = 1.04;

pub struct Policy {
    /// If set, replies draft this many tokens whenever they can, whether that pays or not.
    fixed: Option<usize>,
    pub prices: Prices,
}

/// What one reply is to draft.
#[derive(Clone, Copy)]
pub struct Order {
    /// An index into its drafters.
    pub drafter: usize,
    pub count: usize,
}

/// The policy as it stands for one step.
pub struct Terms {
    fixed: Option<usize>,
    /// By the length of the draft, less one. It is empty if the step is not to draft.
    row_prices: Vec<f32>,
    layer_price: f32,
}

impl Policy {
    pub fn new(fixed: Option<usize>) -> Self {
        Self { fixed, prices: Prices::default() }
    }

    pub fn terms(&self, batch: Batch) -> Terms {
        // Drafts are timed against a plain step, so a batch that has had none lately gets one.
        let is_timed = self.prices.plain_time(batch).is_some();
        let most = self.fixed.unwrap_or(if is_timed { MAX_DRAFT } else { 0 });
        Terms {
            fixed: self.fixed,
            row_prices: self.prices.rows(batch.replies, most),
            layer_price: self.prices.layer_token(batch.replies),
        }
    }
}

impl Terms {
    /// Shows every drafter the reply so far, and takes the best offer.
    pub fn choose(
        &self,
        drafters: &mut [Box<dyn Drafter>],
        tokens: &[u32],
        client: &mut dyn Client,
    ) -> Option<Order> {
        // A step yields one token beyond its draft.
        let most = self.row_prices.len().min(client.tokens_left().saturating_sub(1));
        let mut best = None;
        let mut best_speed = if self.fixed.is_some() { 0.0 } else { LEAST_GAIN };
        for (index, drafter) in drafters.iter_mut().enumerate() {
            let chances = drafter.chances(tokens, client, most);
            let making = if drafter.uses_layer() { self.layer_price } else { 0.0 };
            let mut all_right = 1.0;
            let mut expected = 1.0;
            for (count, (chance, row_price)) in (1..).zip(chances.iter().zip(&self.row_prices)) {
                all_right *= chance;
                expected += all_right;
                let speed = expected / (1.0 + count as f32 * (row_price + making));
                let is_allowed = self.fixed.is_none() || count == chances.len();
                if is_allowed && speed > best_speed {
                    best = Some(Order { drafter: index, count });
                    best_speed = speed;
                }
            }
        }
        best
    }
}
