//! The tokens that the draft layer chooses among. The whole output head is four fifths of what a draft would read.
//!
//! A token that is not listed is never drafted, which can cost a step and never changes a reply.

use std::ops::Range;

/// A BPE vocabulary is in the order of its merges, so its first tokens are the most frequent.
const FREQUENT_TOKENS: usize = 32_768;
/// Markers and stop tokens come last, before at most a few hundred of padding.
const LAST_TOKENS: usize = 512;
/// So many of a sequence's latest tokens are listed too, for its names and terms.
const RECENT_TOKENS: usize = 1024;

/// The runs may overlap.
pub fn shortlist(vocab_size: usize, sequence: &[u32]) -> Vec<Range<usize>> {
    let frequent = 0..FREQUENT_TOKENS.min(vocab_size);
    let last = vocab_size.saturating_sub(LAST_TOKENS)..vocab_size;
    let recent = &sequence[sequence.len().saturating_sub(RECENT_TOKENS)..];
    // An image's keys lie past the vocabulary.
    let is_rare = |token: &usize| (frequent.end..last.start).contains(token);
    let rare: Vec<usize> = recent.iter().map(|&token| token as usize).filter(is_rare).collect();
    // In English and code, up to a tenth of the tokens are rare. In Chinese or Russian it is four tenths.
    if 4 * rare.len() > recent.len() {
        return std::iter::once(0..vocab_size).collect();
    }
    [frequent, last].into_iter().chain(rare.into_iter().map(|token| token..token + 1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glms_markers_and_a_replys_own_rare_tokens_are_listed() {
        let sequence = [&[90_000], &[5; RECENT_TOKENS][..], &[100_000]].concat();
        let runs = shortlist(154_880, &sequence);
        let is_listed = |token| runs.iter().any(|run| run.contains(&token));
        // The first byte, `<|endoftext|>` and `</think>`.
        assert!([0, 154_820, 154_842, 100_000].into_iter().all(is_listed));
        assert!(![90_000, 100_001].into_iter().any(is_listed));
    }

    #[test]
    fn a_language_of_late_merges_gets_the_whole_vocabulary() {
        let runs = shortlist(154_880, &[5, 100_000, 7, 110_000, 9]);
        assert!(runs.iter().any(|run| run.len() == 154_880));
    }
}
