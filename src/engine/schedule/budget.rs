//! Shares out a step's token budget among the running sequences. Nothing here changes a sequence or a page.

use std::collections::HashMap;

use ruminate_kernels::PAGE_TOKENS;

use crate::cache::{Hash, Tree};
use crate::engine::batch::BatchEntry;
use crate::engine::sequence::Sequence;

/// While any reply is decoding, a step's prefill is this many times smaller. That bounds the reply's gaps.
const DECODE_SHRINK: usize = 4;
/// Rows of logits that one sequence gets in a step, when it scores its prompt.
const SCORING_CHUNK: usize = 64;

/// Every decode runs, and the replies with a prompt share the prefill budget.
pub fn reply_batch(sequences: &[Sequence], tree: &Tree, prefill_chunk: usize) -> Vec<BatchEntry> {
    let mut sizes: Vec<usize> = sequences.iter().map(|sequence| sequence.is_decoding().into()).collect();
    let is_any_decoding = sizes.contains(&1);
    let budget = if is_any_decoding { prefill_chunk.div_ceil(DECODE_SHRINK) } else { prefill_chunk };
    let can_prefill = |sequence: &Sequence| sequence.can_prefill() && !sequence.is_prewarm();
    let prefilling = (0..sequences.len()).filter(|&index| can_prefill(&sequences[index])).collect();
    share_prefill(sequences, tree, prefilling, budget, &mut sizes);
    entries(sequences, sizes)
}

/// The running pre-warm computes up to `chunk` tokens, alone.
pub fn prewarm_batch(sequences: &[Sequence], chunk: usize) -> Vec<BatchEntry> {
    let size = |sequence: &Sequence| {
        if sequence.is_prewarm() && sequence.can_prefill() { sequence.computable().min(chunk) } else { 0 }
    };
    entries(sequences, sequences.iter().map(size).collect())
}

fn entries(sequences: &[Sequence], sizes: Vec<usize>) -> Vec<BatchEntry> {
    let mut batch = Vec::new();
    for (index, size) in sizes.into_iter().enumerate().filter(|&(_, size)| size > 0) {
        let start = sequences[index].path.len();
        let end = start + size;
        batch.push(BatchEntry {
            sequence: index,
            tokens: start..end,
            outputs: end.saturating_sub(sequences[index].wanted_from),
            draft: Vec::new(),
            saves: Vec::new(),
        });
    }
    batch
}

/// The order in which sequences draw on a budget, each with the most that it may take.
///
/// The first in the queue's order may take half, so that it always advances. Then all may take the rest: by rank,
/// so that each request is served before any is served twice, and within a rank the shortest first.
pub fn fair_shares(sequences: &[Sequence], mut candidates: Vec<usize>, budget: usize) -> Vec<(usize, usize)> {
    let first = candidates.first().map(|&index| (index, budget.div_ceil(2)));
    candidates.sort_by_key(|&index| (sequences[index].rank, sequences[index].pending()));
    first.into_iter().chain(candidates.into_iter().map(|index| (index, budget))).collect()
}

/// Of sequences at the same position of the same text, one computes it and the others reuse that in the next step.
/// A position is claimed only by being given tokens, so whoever is waited for runs.
fn share_prefill(
    sequences: &[Sequence],
    tree: &Tree,
    candidates: Vec<usize>,
    mut budget: usize,
    sizes: &mut [usize],
) {
    let mut claims = HashMap::new();
    for (index, most) in fair_shares(sequences, candidates, budget) {
        if budget == 0 {
            break;
        }
        let sequence = &sequences[index];
        let claimant = *claims.entry(next_token_key(sequence, tree)).or_insert(index);
        if claimant != index && sequence.can_reuse() {
            continue;
        }
        let limit = if sequence.is_scoring() { SCORING_CHUNK } else { usize::MAX };
        let wanted = sequence.computable().min(limit) - sizes[index];
        let given = wanted.min(most).min(budget);
        sizes[index] += given;
        budget -= given;
    }
}

/// Names all that the sequence has computed, and the token that it computes next.
fn next_token_key(sequence: &Sequence, tree: &Tree) -> (Hash, u32) {
    let len = sequence.path.len();
    (tree.hash_at(&sequence.path, len.div_ceil(PAGE_TOKENS)), sequence.tokens[len])
}
