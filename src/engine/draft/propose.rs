//! The part of a step that makes the drafts for the next one.
//!
//! It comes before `commit`, while the step's pages are still private, because the draft layer writes its rows there.
//! Those rows are read by nothing but that layer. So whatever goes wrong here costs a draft, and never a reply.

use std::ops::Range;
use std::time::Instant;

use super::cost_model::DecodeLoad;
use super::policy::{DraftChoice, DraftPolicy, StepCosts};
use crate::engine::forward::DraftChunk;
use crate::engine::job::catch_panic;
use crate::engine::memory::CacheManager;
use crate::engine::sequence::Sequence;

/// The positions of one sequence that a step has computed and accepted.
pub struct AcceptedRange {
    /// An index into the queue.
    pub sequence: usize,
    pub positions: Range<usize>,
    /// The row of the first position among the step's hidden states.
    pub first_hidden_row: usize,
    /// Whether the sequence decodes in its next step.
    pub decodes: bool,
}

/// Gives each reply that goes on its next draft, if one is worth making.
pub fn propose(
    ranges: &[AcceptedRange],
    sequences: &mut [Sequence],
    cache: &mut CacheManager,
    policy: &mut DraftPolicy,
) {
    let decoding = ranges.iter().filter(|range| range.decodes);
    let load = DecodeLoad {
        replies: decoding.clone().count(),
        context: decoding.map(|range| range.positions.end).sum(),
    };
    let costs = policy.step_costs(load);
    let mut choices = Vec::new();
    let mut chains = Vec::new();
    for range in ranges {
        let sequence = &mut sequences[range.sequence];
        let choice = if range.decodes { choose(sequence, &costs) } else { None };
        let from_layer = choice.filter(|choice| sequence.drafters[choice.drafter].uses_layer());
        let chain = from_layer.map_or(0, |choice| choice.count);
        // The chain's last token takes no row.
        let has_pages = chain == 0 || cache.tree.reserve(&mut sequence.path, range.positions.end + chain - 1);
        choices.push(choice.filter(|_| has_pages));
        chains.push(if has_pages { chain } else { 0 });
    }

    let started = Instant::now();
    let mut predictions = run_draft_layer(ranges, &chains, sequences, cache).into_iter();
    let predicted_tokens: usize = chains.iter().sum();
    if predicted_tokens > 0 && ranges.iter().all(|range| range.decodes) {
        policy.cost_model.record_layer(load, predicted_tokens, started.elapsed());
    }

    for (range, choice) in ranges.iter().zip(choices) {
        let predicted = predictions.next().unwrap_or_default();
        if let Some(DraftChoice { drafter, count }) = choice {
            let sequence = &mut sequences[range.sequence];
            sequence.draft = sequence.drafters[drafter].draft(count, predicted);
        }
    }
}

fn choose(sequence: &mut Sequence, costs: &StepCosts) -> Option<DraftChoice> {
    let handler = sequence.handler.as_deref_mut()?;
    catch_panic(|| Ok(costs.choose(&mut sequence.drafters, &sequence.tokens, handler))).unwrap_or(None)
}

/// Keeps the draft layer's KV level with the model's, drafts or not, and runs a chain of each length in `chains`.
fn run_draft_layer(
    ranges: &[AcceptedRange],
    chains: &[usize],
    sequences: &[Sequence],
    cache: &mut CacheManager,
) -> Vec<Vec<u32>> {
    if !cache.model.has_draft_layer() {
        return Vec::new();
    }
    let mut chunks = Vec::new();
    for (range, &chain) in ranges.iter().zip(chains) {
        let sequence = &sequences[range.sequence];
        let images = &sequence.images.spans;
        // Nothing follows the end of a pre-warm yet, so its last token stands in.
        let next = |position: usize| sequence.tokens[(position + 1).min(sequence.tokens.len() - 1)];
        chunks.push(DraftChunk {
            first_row: range.first_hidden_row,
            next_tokens: range.positions.clone().map(next).map(|token| images.token_id(token)).collect(),
            coordinates: images.coordinates(range.positions.start..range.positions.end + chain),
            start: range.positions.start,
            pages: sequence.path.pages(),
            sequence: &sequence.tokens,
            chain,
        });
    }
    catch_panic(|| cache.model.draft(&chunks)).unwrap_or_default()
}
