//! The tokens of recently seen texts, in one ring buffer.
//!
//! Requests are tokenised on changing threads, and the allocator keeps what each thread's entries once took. With
//! an allocation for each text, resident memory would go on growing after the cache is full.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use blake3::Hash;

use crate::cache::Roots;

/// An estimate of a text's share of `places` and `order`.
const ENTRY_BYTES: usize = 200;

pub struct TokenRing {
    budget: usize,
    tokens: VecDeque<u32>,
    /// How many tokens have left the ring. Places are counted from the first token ever put.
    dropped: usize,
    places: HashMap<Hash, Range<usize>>,
    /// The texts, oldest first. A text that was put again is here twice.
    order: VecDeque<RingText>,
}

struct RingText {
    root: Hash,
    key: Hash,
    place: Range<usize>,
}

impl TokenRing {
    pub fn new(budget: usize) -> Self {
        let tokens = VecDeque::with_capacity(budget / size_of::<u32>());
        Self { budget, tokens, dropped: 0, places: HashMap::new(), order: VecDeque::new() }
    }

    pub fn bytes(&self) -> usize {
        self.tokens.len() * size_of::<u32>() + self.order.len() * ENTRY_BYTES
    }

    /// A text in the older half is put again, so that those in use stay.
    pub fn get(&mut self, root: Hash, key: &Hash) -> Option<Vec<u32>> {
        let place = self.places.get(key)?;
        let start = place.start - self.dropped;
        let tokens: Vec<u32> = self.tokens.range(start..start + place.len()).copied().collect();
        if self.bytes() > self.budget / 2 && start < self.tokens.len() / 2 {
            self.put(root, *key, &tokens);
        }
        Some(tokens)
    }

    pub fn put(&mut self, root: Hash, key: Hash, tokens: &[u32]) {
        let Some(room) = self.budget.checked_sub(size_of_val(tokens) + ENTRY_BYTES) else { return };
        while self.bytes() > room {
            self.drop_oldest();
        }
        let start = self.dropped + self.tokens.len();
        let place = start..start + tokens.len();
        self.tokens.extend(tokens);
        self.places.insert(key, place.clone());
        self.order.push_back(RingText { root, key, place });
    }

    /// Turns the ring once, and leaves out these roots' texts.
    pub fn forget(&mut self, roots: &Roots) {
        if !self.order.iter().any(|text| roots.contains(&text.root)) {
            return;
        }
        let mut tokens = Vec::new();
        for _ in 0..self.order.len() {
            let RingText { root, key, ref place } = self.order[0];
            let stays = !roots.contains(&root) && self.places.get(&key) == Some(place);
            tokens.clear();
            tokens.extend(self.tokens.range(..place.len()));
            self.drop_oldest();
            if stays {
                self.put(root, key, &tokens);
            }
        }
    }

    fn drop_oldest(&mut self) {
        let Some(RingText { key, place, .. }) = self.order.pop_front() else { return };
        self.tokens.drain(..place.len());
        self.dropped = place.end;
        if self.places.get(&key) == Some(&place) {
            self.places.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: Hash = Hash::from_bytes([0; 32]);

    fn text(number: u32) -> (Hash, Vec<u32>) {
        (blake3::hash(&number.to_le_bytes()), (number..=number + number % 97).collect())
    }

    #[test]
    fn a_text_has_its_own_tokens_and_those_in_use_stay_within_the_budget() {
        const BUDGET: usize = 20_000;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut ring = TokenRing::new(BUDGET);
        let capacity = ring.tokens.capacity();
        let (key_in_use, tokens_in_use) = text(1_000);
        ring.put(ROOT, key_in_use, &tokens_in_use);
        let mut misses = 0;
        for _ in 0..20_000 {
            let (key, tokens) = text(rng.u32(..200));
            match ring.get(ROOT, &key) {
                Some(found) => assert_eq!(found, tokens),
                None => {
                    ring.put(ROOT, key, &tokens);
                    misses += 1;
                }
            }
            assert_eq!(ring.get(ROOT, &key_in_use).as_ref(), Some(&tokens_in_use));
            assert!(ring.bytes() <= BUDGET && ring.places.len() <= ring.order.len());
        }
        assert!((200..19_000).contains(&misses), "{misses}");
        assert_eq!(ring.tokens.capacity(), capacity);
    }

    #[test]
    fn a_text_over_the_budget_evicts_nothing() {
        let mut ring = TokenRing::new(1_000);
        let (key, tokens) = text(5);
        ring.put(ROOT, key, &tokens);
        ring.put(ROOT, text(6).0, &[0; 250]);
        assert_eq!(ring.get(ROOT, &text(6).0), None);
        assert_eq!(ring.get(ROOT, &key), Some(tokens));
    }

    #[test]
    fn forgetting_a_root_leaves_the_texts_of_the_others_whole() {
        let root = |number: u32| Hash::from_bytes([(number % 3) as u8; 32]);
        let mut ring = TokenRing::new(1 << 20);
        for number in (0..100).chain(40..60) {
            let (key, tokens) = text(number);
            ring.put(root(number), key, &tokens);
        }
        ring.forget(&Roots::These([root(1)].into()));
        for number in 0..100 {
            let (key, tokens) = text(number);
            assert_eq!(ring.get(root(number), &key), (number % 3 != 1).then_some(tokens));
        }
        ring.forget(&Roots::All);
        assert_eq!((ring.bytes(), ring.places.len()), (0, 0));
    }
}
