//! Drafts the text that a grammar forces, such as the tags and keys of a tool call.
//!
//! A grammar fixes text, and the model may still spell that in other tokens. So these are drafts like any other.

use std::collections::VecDeque;

use super::acceptance::AcceptanceRate;
use crate::engine::job::{Drafter, ReplyHandler};

const PRIOR: f32 = 0.9;

pub struct GrammarDrafter {
    rate: AcceptanceRate,
    /// What is left of the forced tokens that the handler last gave.
    ahead: VecDeque<u32>,
    /// How many of the sequence's tokens come before `ahead`.
    known: usize,
}

impl Default for GrammarDrafter {
    fn default() -> Self {
        Self { rate: AcceptanceRate::new(PRIOR), ahead: VecDeque::new(), known: 0 }
    }
}

impl Drafter for GrammarDrafter {
    fn chances(&mut self, tokens: &[u32], handler: &mut dyn ReplyHandler, most: usize) -> Vec<f32> {
        for &token in &tokens[self.known..] {
            let Some(guess) = self.ahead.pop_front() else { break };
            self.rate.record(guess == token);
            if guess != token {
                self.ahead.clear();
            }
        }
        self.known = tokens.len();
        if self.ahead.is_empty() {
            self.ahead = handler.forced_tokens().into();
        }
        vec![self.rate.chance(); self.ahead.len().min(most)]
    }

    fn draft(&mut self, count: usize, _: Vec<u32>) -> Vec<u32> {
        self.ahead.iter().copied().take(count).collect()
    }
}
