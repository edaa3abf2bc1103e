//! Drafts what the client is bound to write, such as the tags and keys of a call under a grammar.
//!
//! A grammar fixes text, and the model may still spell that in other tokens. So these are drafts like any other.

use std::collections::VecDeque;

use super::rate::Rate;
use crate::engine::job::{Client, Drafter};

const PRIOR: f32 = 0.9;

pub struct Forced {
    rate: Rate,
    /// What is left of the client's last answer, and how many tokens it follows.
    ahead: VecDeque<u32>,
    known: usize,
}

impl Default for Forced {
    fn default() -> Self {
        Self { rate: Rate::new(PRIOR), ahead: VecDeque::new(), known: 0 }
    }
}

impl Drafter for Forced {
    fn chances(&mut self, tokens: &[u32], client: &mut dyn Client, most: usize) -> Vec<f32> {
        for &token in &tokens[self.known..] {
            let Some(guess) = self.ahead.pop_front() else { break };
            self.rate.record(guess == token);
            if guess != token {
                self.ahead.clear();
            }
        }
        self.known = tokens.len();
        if self.ahead.is_empty() {
            self.ahead = client.forced_tokens().into();
        }
        vec![self.rate.chance(); self.ahead.len().min(most)]
    }

    fn draft(&mut self, count: usize, _: Vec<u32>) -> Vec<u32> {
        self.ahead.iter().copied().take(count).collect()
    }
}
