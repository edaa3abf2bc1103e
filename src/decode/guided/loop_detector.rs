//! Notices reasoning that is caught in a loop, which would else run until the context is full.

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;

const NGRAM_TOKENS: usize = 32;
/// A model may write out the same code two or three times as it checks it.
const MOST_COPIES: u8 = 3;
const LOOP_TOKENS: usize = 1024;

#[derive(Clone, Default)]
pub struct LoopDetector {
    ngram: VecDeque<u32>,
    /// How often each n-gram has come, by its hash. A loop often varies its order, so it need not have a period.
    copies: HashMap<u64, u8>,
    /// How many tokens in a row have ended an n-gram that has too many copies.
    streak: usize,
}

impl LoopDetector {
    pub fn observe(&mut self, token: u32) {
        if self.ngram.len() == NGRAM_TOKENS {
            self.ngram.pop_front();
        }
        self.ngram.push_back(token);
        let hash = self.copies.hasher().hash_one(&self.ngram);
        let copies = self.copies.entry(hash).or_default();
        *copies = copies.saturating_add(1);
        self.streak = if *copies > MOST_COPIES { self.streak + 1 } else { 0 };
    }

    pub fn is_loop(&self) -> bool {
        self.streak >= LOOP_TOKENS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens_until_loop(tokens: impl IntoIterator<Item = u32>) -> Option<usize> {
        let mut loop_detector = LoopDetector::default();
        let place = tokens.into_iter().position(|token| {
            loop_detector.observe(token);
            loop_detector.is_loop()
        });
        place.map(|place| place + 1)
    }

    #[test]
    fn a_loop_of_any_period_is_noticed_1024_tokens_into_its_fourth_copy() {
        for period in [1, 7, 170, 5000] {
            let tokens = (0..period).cycle().take(30_000);
            assert_eq!(tokens_until_loop(tokens), Some(3 * period as usize + 31 + 1024), "{period}");
        }
    }

    #[test]
    fn a_few_sentences_in_any_order_are_a_loop() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let sentences = (0..400).map(|_| 100 * rng.u32(..3));
            let tokens = sentences.flat_map(|first| first..first + 40);
            assert!(tokens_until_loop(tokens).is_some_and(|count| count < 6000), "{seed}");
        }
    }

    #[test]
    fn three_copies_of_a_file_are_no_loop() {
        assert_eq!(tokens_until_loop((0..5000).cycle().take(15_000)), None);
    }

    #[test]
    fn rows_that_differ_in_one_token_are_no_loop() {
        let rows = (1000..1200).flat_map(|number| (0..200).chain([number]));
        assert_eq!(tokens_until_loop(rows), None);
    }
}
