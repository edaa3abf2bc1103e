//! Drafts with the model's own multi-token prediction (MTP) layer.
//!
//! Its guesses cost time, so it learns only from those that it is asked for. Bad results fade, and so a reply
//! that has stopped drafting tries again now and then.

use super::rate::Rate;
use crate::engine::job::{Client, Drafter};

/// For the first token of a chain, the second, and all later ones. They are hopeful, so that each gets its try.
const PRIORS: [f32; 3] = [0.9, 0.7, 0.6];
/// What a step leaves of the evidence. At this pace, failed tries take under 1% of a reply's time.
const KEPT_BY_STEP: f32 = 0.995;

pub struct Mtp {
    rates: [Rate; PRIORS.len()],
    /// The last draft, and how many tokens it followed.
    draft: Vec<u32>,
    known: usize,
}

impl Default for Mtp {
    fn default() -> Self {
        Self { rates: PRIORS.map(Rate::new), draft: Vec::new(), known: 0 }
    }
}

impl Mtp {
    fn rate(&mut self, depth: usize) -> &mut Rate {
        &mut self.rates[depth.min(PRIORS.len() - 1)]
    }
}

impl Drafter for Mtp {
    fn chances(&mut self, tokens: &[u32], _: &mut dyn Client, most: usize) -> Vec<f32> {
        for rate in &mut self.rates {
            rate.fade(KEPT_BY_STEP);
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
