//! A drafter that knows the right reply, and guesses it as often as a test wants.

use fastrand::Rng;

use crate::engine::job::{Drafter, ReplyHandler};

pub struct OracleDrafter {
    /// The prompt, and what follows it.
    truth: Vec<u32>,
    accuracy: f32,
    /// If set, every wrong guess is this token.
    mistake: Option<u32>,
    known: usize,
    rng: Rng,
}

impl OracleDrafter {
    pub fn new(truth: Vec<u32>, accuracy: f32, seed: u64) -> Self {
        Self { truth, accuracy, mistake: None, known: 0, rng: Rng::with_seed(seed) }
    }

    pub fn with_mistake(self, token: u32) -> Self {
        Self { mistake: Some(token), ..self }
    }
}

impl Drafter for OracleDrafter {
    fn chances(&mut self, tokens: &[u32], _: &mut dyn ReplyHandler, most: usize) -> Vec<f32> {
        self.known = tokens.len();
        vec![1.0; most]
    }

    /// The guesses go on past the reply's end.
    fn draft(&mut self, count: usize, _: Vec<u32>) -> Vec<u32> {
        let guess = |position| {
            let right = self.truth.get(position).copied().unwrap_or(0);
            if self.rng.f32() < self.accuracy { right } else { self.mistake.unwrap_or(right ^ 1) }
        };
        (self.known..self.known + count).map(guess).collect()
    }
}
