//! Drafts with the model's own multi-token prediction (MTP) layer.
//!
//! The layer's guesses cost time, so the drafter learns only from those that are asked for. Bad results fade, and
//! so a reply that has stopped drafting tries again now and then.

use super::acceptance::AcceptanceRate;
use crate::engine::job::{Drafter, ReplyHandler};

/// The prior acceptance rates of a chain's first token, its second, and all later ones. They are high, so that each
/// depth is tried.
const PRIORS: [f32; 3] = [0.9, 0.7, 0.6];
/// Each step multiplies the weight of past guesses by this. At this pace, failed tries take under 1% of a reply's time.
const DECAY_PER_STEP: f32 = 0.995;

pub struct MtpDrafter {
    rates: [AcceptanceRate; PRIORS.len()],
    /// The last draft.
    draft: Vec<u32>,
    /// How many of the sequence's tokens came before `draft`.
    known: usize,
}

impl Default for MtpDrafter {
    fn default() -> Self {
        Self { rates: PRIORS.map(AcceptanceRate::new), draft: Vec::new(), known: 0 }
    }
}

impl MtpDrafter {
    fn rate(&mut self, depth: usize) -> &mut AcceptanceRate {
        &mut self.rates[depth.min(PRIORS.len() - 1)]
    }
}

impl Drafter for MtpDrafter {
    fn chances(&mut self, tokens: &[u32], _: &mut dyn ReplyHandler, most: usize) -> Vec<f32> {
        for rate in &mut self.rates {
            rate.decay(DECAY_PER_STEP);
        }
        let draft = std::mem::take(&mut self.draft);
        for (depth, (guess, token)) in draft.iter().zip(&tokens[self.known..]).enumerate() {
            self.rate(depth).record(guess == token);
            if guess != token {
                break;
            }
        }
        self.known = tokens.len();
        // A chain gets no surer as it goes, whatever is believed of the depths that are seldom reached.
        let mut chance = 1f32;
        let at_depth = |depth| {
            chance = chance.min(self.rate(depth).chance());
            chance
        };
        (0..most).map(at_depth).collect()
    }

    fn uses_layer(&self) -> bool {
        true
    }

    fn draft(&mut self, _: usize, predicted: Vec<u32>) -> Vec<u32> {
        self.draft.clone_from(&predicted);
        predicted
    }
}
