//! The benchmark's client: it makes the ordinary responder choose a recorded reply.

use std::collections::VecDeque;

use ruminate_kernels::ops::Logits;

use crate::engine::{Client, Cost, Prewarm};
use crate::{Result, Sampling};

pub struct Scripted {
    /// It must sample as [`sampling`] says.
    pub responder: Box<dyn Client>,
    pub tokens: VecDeque<u32>,
    /// How many more tokens take a step each, before the rest are appended at once.
    pub single_steps: usize,
    pub prewarms: bool,
}

/// Takes the highest logit, and changes none.
pub fn sampling() -> Sampling {
    Sampling { temperature: Some(0.0), repetition_penalty: Some(1.0), ..Sampling::default() }
}

/// A rendered reply up to its first stop token, and then the one that the model would write.
pub fn ended(tokens: Vec<u32>, stop_tokens: &[u32]) -> VecDeque<u32> {
    let reply = tokens.into_iter().take_while(|token| !stop_tokens.contains(token));
    reply.chain(stop_tokens.first().copied()).collect()
}

impl Client for Scripted {
    fn has_hung_up(&self) -> bool {
        self.responder.has_hung_up()
    }

    fn score(&mut self, logits: &[f32], token: u32) {
        self.responder.score(logits, token);
    }

    fn advance(&mut self, logits: &mut Logits, tokens: &mut Vec<u32>) -> Result<bool> {
        while let Some(token) = self.tokens.pop_front() {
            let logit = std::mem::replace(
                &mut logits.whole().map_err(crate::Error::compute)?[token as usize],
                f32::MAX,
            );
            if !self.responder.advance(logits, tokens)? {
                return Ok(false);
            }
            logits.whole().map_err(crate::Error::compute)?[token as usize] = logit;
            if self.single_steps > 0 {
                self.single_steps -= 1;
                return Ok(true);
            }
            // The last token waits for the others' KV, as it would have.
            if self.tokens.len() <= 1 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn tokens_left(&self) -> usize {
        self.responder.tokens_left()
    }

    fn finish(self: Box<Self>, outcome: Result<Cost>) -> Option<Prewarm> {
        self.responder.finish(outcome).filter(|_| self.prewarms)
    }
}
