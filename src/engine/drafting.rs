//! The part of a step that makes the drafts for the next one.
//!
//! It comes before `commit`, while the step's pages are still private, because the draft layer writes its rows there.
//! Those rows are read by nothing but that layer. So whatever goes wrong here costs a draft, and never a reply.

use std::ops::Range;
use std::time::Instant;

use super::draft::{Batch, Order, Policy};
use super::forward::DraftChunk;
use super::job::contained;
use super::pages::Pages;
use super::sequence::Sequence;

/// What a step has computed and kept of one sequence.
pub struct Kept {
    /// An index into the queue.
    pub sequence: usize,
    pub positions: Range<usize>,
    /// The row of the first position among the step's hidden states.
    pub first_row: usize,
    /// Whether its next step decodes.
    pub decodes: bool,
}

/// Gives each reply that goes on its next draft, if one is worth making.
pub fn draft(kept: &[Kept], sequences: &mut [Sequence], pages: &mut Pages, policy: &mut Policy) {
    let decoding = kept.iter().filter(|kept| kept.decodes);
    let batch =
        Batch { replies: decoding.clone().count(), context: decoding.map(|kept| kept.positions.end).sum() };
    let terms = policy.terms(batch);
    let mut orders = Vec::new();
    let mut chains = Vec::new();
    for kept in kept {
        let sequence = &mut sequences[kept.sequence];
        let order = match &mut sequence.client {
            Some(client) if kept.decodes => {
                let choose = || Ok(terms.choose(&mut sequence.drafters, &sequence.tokens, &mut **client));
                contained(choose).unwrap_or(None)
            }
            _ => None,
        };
        let from_layer = order.filter(|order| sequence.drafters[order.drafter].uses_layer());
        let chain = from_layer.map_or(0, |order| order.count);
        // The chain's last token takes no row.
        let has_pages = chain == 0 || pages.tree.reserve(&mut sequence.path, kept.positions.end + chain - 1);
        orders.push(order.filter(|_| has_pages));
        chains.push(if has_pages { chain } else { 0 });
    }

    let started = Instant::now();
    let mut predictions = run_layer(kept, &chains, sequences, pages).into_iter();
    let predicted_tokens: usize = chains.iter().sum();
    if predicted_tokens > 0 && kept.iter().all(|kept| kept.decodes) {
        policy.prices.record_layer(batch, predicted_tokens, started.elapsed());
    }

    for (kept, order) in kept.iter().zip(orders) {
        let predicted = predictions.next().unwrap_or_default();
        if let Some(Order { drafter, count }) = order {
            let sequence = &mut sequences[kept.sequence];
            sequence.draft = sequence.drafters[drafter].draft(count, predicted);
        }
    }
}

/// Keeps the draft layer's cache level with the model's, drafts or not, and runs a chain of each length.
fn run_layer(kept: &[Kept], chains: &[usize], sequences: &[Sequence], pages: &mut Pages) -> Vec<Vec<u32>> {
    if !pages.model.has_draft_layer() {
        return Vec::new();
    }
    let mut chunks = Vec::new();
    for (kept, &chain) in kept.iter().zip(chains) {
        let sequence = &sequences[kept.sequence];
        // Nothing follows the end of a pre-warm yet, so its last token stands in.
        let next = |position: usize| sequence.tokens[(position + 1).min(sequence.tokens.len() - 1)];
        chunks.push(DraftChunk {
            first_row: kept.first_row,
            next_tokens: kept.positions.clone().map(next).collect(),
            start: kept.positions.start,
            pages: sequence.path.pages(),
            chain,
        });
    }
    contained(|| pages.model.draft(&chunks)).unwrap_or_default()
}
