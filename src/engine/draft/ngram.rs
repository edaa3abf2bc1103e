//! Prompt lookup: finds the reply's last tokens earlier in the request, and guesses that the same follows.
//!
//! A token costs a few probes of a hash table, however long the context is. Every token is guessed, drafted or not,
//! so the chances are known without risking a step on them.

use std::sync::{Arc, LazyLock};

use super::acceptance::AcceptanceRate;
use crate::engine::job::{Drafter, ReplyHandler};

/// The lengths of the n-grams that are indexed. The long ones tell apart the places that share a short one.
const NGRAM_SIZES: [usize; 3] = [2, 4, LONGEST_NGRAM];
const LONGEST_NGRAM: usize = 8;
/// A match is measured no further back than this.
const LONGEST_MATCH: usize = 32;
/// For each class of match: its least length, and the prior chance that it goes on for one more token.
const CLASSES: [(usize, f32); 7] =
    [(0, 0.15), (3, 0.25), (4, 0.35), (6, 0.5), (9, 0.7), (16, 0.85), (LONGEST_MATCH, 0.95)];
const BUCKETS_PER_TOKEN: usize = 4;
/// A prompt of more tokens takes milliseconds to index.
const LONG_PROMPT: usize = 16_384;

/// A prompt's index, which its replies share.
#[derive(Clone)]
pub struct PromptIndex(Arc<LazyLock<NgramIndex, Box<dyn FnOnce() -> NgramIndex + Send>>>);

impl PromptIndex {
    /// A long prompt is indexed on a thread of its own, as nothing needs that before the prefill is over.
    pub fn new(tokens: Vec<u32>) -> Self {
        let is_long = tokens.len() > LONG_PROMPT;
        let index = Self(Arc::new(LazyLock::new(Box::new(|| NgramIndex::new(tokens)))));
        let shared = index.clone();
        let build = move || _ = shared.get();
        if !is_long || std::thread::Builder::new().name("ngrams".into()).spawn(build).is_err() {
            index.get();
        }
        index
    }

    fn get(&self) -> &NgramIndex {
        &self.0
    }
}

/// Tokens, and where each n-gram of them last ended.
#[derive(Default)]
struct NgramIndex {
    tokens: Vec<u32>,
    /// A hash table of positions, with zero for none. N-grams that collide overwrite each other, so each is a hint.
    ends: Vec<u32>,
}

impl NgramIndex {
    fn new(tokens: Vec<u32>) -> Self {
        let bucket_count = (BUCKETS_PER_TOKEN * tokens.len()).max(1024).next_power_of_two();
        let mut ends = vec![0; bucket_count];
        for end in 0..tokens.len() {
            insert(&mut ends, &tokens[..end]);
        }
        Self { tokens, ends }
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        if BUCKETS_PER_TOKEN * self.tokens.len() > self.ends.len() {
            *self = Self::new(std::mem::take(&mut self.tokens));
        } else {
            insert(&mut self.ends, &self.tokens[..self.tokens.len() - 1]);
        }
    }

    /// Where the longest known match with the end of `recent` ends, and its length.
    fn find(&self, recent: &[u32]) -> Option<(usize, usize)> {
        let candidate = |bucket: usize| {
            let end = self.ends[bucket] as usize;
            let pairs = self.tokens[..end].iter().rev().zip(recent.iter().rev());
            let matched = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
            (matched >= NGRAM_SIZES[0]).then_some((end, matched))
        };
        // Of equal matches, the shortest n-gram's is the latest.
        let longest_first = buckets(recent, self.ends.len()).into_iter().rev();
        longest_first.filter_map(candidate).max_by_key(|&(_, matched)| matched)
    }
}

/// Indexes the n-grams that end `before`. A token follows them, so the last n-gram of a text never finds itself.
#[inline(always)]
fn insert(ends: &mut [u32], before: &[u32]) {
    for bucket in buckets(before, ends.len()) {
        ends[bucket] = before.len() as u32;
    }
}

/// The buckets of the n-grams that end `tokens`, one for each size. Zeros stand for what precedes the first token.
///
/// Every request does this for each token of its prompt. So the lengths are fixed, and each hash extends the last.
#[inline(always)]
fn buckets(tokens: &[u32], bucket_count: usize) -> [usize; NGRAM_SIZES.len()] {
    let window: [u32; LONGEST_NGRAM] = tokens.last_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; LONGEST_NGRAM];
        padded[LONGEST_NGRAM - tokens.len()..].copy_from_slice(tokens);
        padded
    });
    let mut hashes = [0; LONGEST_NGRAM];
    let mut hash = 1;
    for (slot, &token) in hashes.iter_mut().zip(window.iter().rev()) {
        hash = (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        *slot = hash;
    }
    NGRAM_SIZES.map(|size| (hashes[size - 1] >> (u64::BITS - bucket_count.ilog2())) as usize)
}

/// The place that is being copied.
#[derive(Clone, Copy)]
struct CopyCursor {
    is_in_reply: bool,
    next: usize,
    /// How many tokens before `next` equal the reply's last.
    matched: usize,
}

pub struct NgramDrafter {
    /// The request's own tokens, which all of its choices share.
    prompt: PromptIndex,
    reply: NgramIndex,
    cursor: Option<CopyCursor>,
    rates: [AcceptanceRate; CLASSES.len()],
    /// How many of the sequence's tokens have been observed.
    known: usize,
}

fn class_of(matched: usize) -> usize {
    CLASSES.partition_point(|&(least, _)| least <= matched) - 1
}

impl NgramDrafter {
    pub fn new(prompt: PromptIndex, prompt_len: usize) -> Self {
        let rates = CLASSES.map(|(_, prior)| AcceptanceRate::new(prior));
        Self { prompt, reply: NgramIndex::default(), cursor: None, rates, known: prompt_len }
    }

    /// What follows the cursor. A match that reaches the reply's end is a loop, which goes round again.
    fn ahead(&self) -> impl Iterator<Item = u32> {
        let (text, rounds) = match self.cursor {
            Some(cursor) if cursor.is_in_reply => (&self.reply.tokens[cursor.next..], LONGEST_MATCH),
            Some(cursor) => (&self.prompt.get().tokens[cursor.next..], 1),
            None => (&[][..], 0),
        };
        std::iter::repeat_n(text, rounds).flatten().copied()
    }

    /// Takes in the last of `tokens`.
    fn observe(&mut self, tokens: &[u32]) {
        let token = tokens[tokens.len() - 1];
        let guess = self.ahead().next();
        if let (Some(cursor), Some(guess)) = (self.cursor, guess) {
            self.rates[class_of(cursor.matched)].record(guess == token);
        }
        self.reply.push(token);
        let followed = self.cursor.filter(|_| guess == Some(token)).map(|cursor| CopyCursor {
            next: cursor.next + 1,
            matched: cursor.matched + 1,
            ..cursor
        });
        let search = |index: &NgramIndex, is_in_reply| {
            index.find(tokens).map(|(next, matched)| CopyCursor { is_in_reply, next, matched })
        };
        // The last wins a tie.
        let candidates = [search(self.prompt.get(), false), search(&self.reply, true), followed];
        self.cursor = candidates.into_iter().flatten().max_by_key(|cursor| cursor.matched);
    }

    fn catch_up(&mut self, tokens: &[u32]) {
        for end in self.known + 1..=tokens.len() {
            self.observe(&tokens[..end]);
        }
        self.known = tokens.len();
    }
}

impl Drafter for NgramDrafter {
    fn chances(&mut self, tokens: &[u32], _: &mut dyn ReplyHandler, most: usize) -> Vec<f32> {
        self.catch_up(tokens);
        let matched = self.cursor.map_or(0, |cursor| cursor.matched);
        let count = self.ahead().take(most).count();
        (matched..matched + count).map(|length| self.rates[class_of(length)].chance()).collect()
    }

    fn draft(&mut self, count: usize, _: Vec<u32>) -> Vec<u32> {
        self.ahead().take(count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft_after(prompt: &[u32], reply: &[u32], count: usize) -> Vec<u32> {
        let mut drafter = NgramDrafter::new(PromptIndex::new(prompt.to_vec()), prompt.len());
        drafter.catch_up(&[prompt, reply].concat());
        drafter.draft(count, Vec::new())
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let prompt = [1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 61, 8, 3, 4, 70, 71];
        assert_eq!(draft_after(&prompt, &[1, 2, 3, 4], 2), [50, 51]);
        assert_eq!(draft_after(&prompt, &[7, 3, 4], 5), [70, 71]);
        assert!(draft_after(&prompt, &[7, 4], 2).is_empty());
    }

    #[test]
    fn a_copy_keeps_its_place_through_a_passage_that_comes_twice() {
        let passage: Vec<u32> = (100..150).collect();
        let prompt = [&[1, 2], &passage[..], &[3, 4], &passage, &[5, 6]].concat();
        assert_eq!(draft_after(&prompt, &prompt[..52], 2), [3, 4]);
    }

    #[test]
    fn a_long_reply_is_copied_from_too_and_a_loop_goes_on() {
        let reply: Vec<u32> = (100..3000).chain(500..510).collect();
        assert_eq!(draft_after(&[1], &reply, 3), [510, 511, 512]);
        assert_eq!(draft_after(&[1], &[5, 6, 7, 5, 6], 7), [7, 5, 6, 7, 5, 6, 7]);
    }
}
