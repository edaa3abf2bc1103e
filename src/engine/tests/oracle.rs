//! A drafter that knows the right reply, and guesses it as often as a test wants.

use fastrand::Rng;

use crate::engine::job::{Client, Drafter};

pub struct Oracle {
    /// The prompt, and what follows it.
    truth: Vec<u32>,
    accuracy: f32,
    /// If set, what it guesses when it is wrong.
    mistake: Option<u32>,
    known: usize,
    rng: Rng,
}

impl Oracle {
    pub fn new(truth: Vec<u32>, accuracy: f32, seed: u64) -> Self {
        Self { truth, accuracy, mistake: None, known: 0, rng: Rng::with_seed(seed) }
    }

    pub fn with_mistake(self, token: u32) -> Self {
        Self { mistake: Some(token), ..self }
    }
}

impl Drafter for Oracle {
    fn chances(&mut self, tokens: &[u32], _: &mut dyn Client, most: usize) -> Vec<f32> {
        self.known = tokens.len();
        vec![1.0; most]
    }

    /// Past the reply's end it goes on guessing.
    fn draft(&mut self, count: usize, _: Vec<u32>) -> Vec<u32> {
        let guess = |position| {
            let right = self.truth.get(position).copied().unwrap_or(0);
            if self.rng.f32() < self.accuracy { right } else { self.mistake.unwrap_or(right ^ 1) }
        };
        (self.known..self.known + count).map(guess).collect()
    }
}
