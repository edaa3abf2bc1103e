//! Decides which drafter a reply uses in its next step, and for how many tokens.
//!
//! A draft yields its expected accepted tokens, at a measured cost. Each reply takes the draft that gives
//! it the most tokens for its time, or none if plain decoding is as fast.

use super::cost_model::{CostModel, DecodeLoad};
use crate::engine::job::{Drafter, ReplyHandler};

/// The most tokens that one reply drafts in a step.
pub const MAX_DRAFT: usize = 32;
/// A draft must promise this much more speed than none, as both its chances and its cost are estimates.
const MIN_SPEEDUP: f32 = 1.04;
/// A token that is less likely than this to be accepted is not drafted, even where noise has made its row seem free.
const MIN_CHANCE: f32 = 0.08;

pub struct DraftPolicy {
    /// If set, replies draft this many tokens whenever they can, whether that pays or not.
    fixed_length: Option<usize>,
    pub cost_model: CostModel,
}

/// What one reply is to draft.
#[derive(Clone, Copy)]
pub struct DraftChoice {
    /// An index into the reply's drafters.
    pub drafter: usize,
    pub count: usize,
}

/// What drafts cost in one step.
pub struct StepCosts {
    fixed_length: Option<usize>,
    /// The cost of the rows of a draft of 1, 2 and so on tokens. There are none if the step is not to draft.
    draft_costs: Vec<f32>,
    /// The cost of a token from the draft layer.
    layer_cost: f32,
}

impl DraftPolicy {
    pub fn new(fixed_length: Option<usize>) -> Self {
        Self { fixed_length, cost_model: CostModel::default() }
    }

    pub fn step_costs(&self, load: DecodeLoad) -> StepCosts {
        // Drafts are timed against a plain step, so a batch that has had none lately gets one.
        let is_timed = self.cost_model.plain_time(load).is_some();
        let most = self.fixed_length.unwrap_or(if is_timed { MAX_DRAFT } else { 0 });
        StepCosts {
            fixed_length: self.fixed_length,
            draft_costs: self.cost_model.draft_costs(load.replies, most),
            layer_cost: self.cost_model.layer_cost(load.replies),
        }
    }
}

impl StepCosts {
    /// Shows every drafter the reply so far, and takes the draft that promises the most speed.
    pub fn choose(
        &self,
        drafters: &mut [Box<dyn Drafter>],
        tokens: &[u32],
        handler: &mut dyn ReplyHandler,
    ) -> Option<DraftChoice> {
        // A step yields one token beyond its draft.
        let most = self.draft_costs.len().min(handler.tokens_left().saturating_sub(1));
        let mut best = None;
        let mut best_speed = if self.fixed_length.is_some() { 0.0 } else { MIN_SPEEDUP };
        for (index, drafter) in drafters.iter_mut().enumerate() {
            let chances = drafter.chances(tokens, handler, most);
            let drafter_cost = if drafter.uses_layer() { self.layer_cost } else { 0.0 };
            let mut all_right = 1.0;
            let mut expected = 1.0;
            for (count, (chance, rows_cost)) in (1..).zip(chances.iter().zip(&self.draft_costs)) {
                all_right *= chance;
                if all_right < MIN_CHANCE && self.fixed_length.is_none() {
                    break;
                }
                expected += all_right;
                let speed = expected / (1.0 + rows_cost + count as f32 * drafter_cost);
                let is_allowed = self.fixed_length.is_none() || count == chances.len();
                if is_allowed && speed > best_speed {
                    best = Some(DraftChoice { drafter: index, count });
                    best_speed = speed;
                }
            }
        }
        best
    }
}
