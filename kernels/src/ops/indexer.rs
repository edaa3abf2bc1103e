//! The choice of the tokens that sparse attention may see.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::cpu::{self, with_views};
use crate::kv::{KvRows, Store};
use crate::prepared::PreparedStep;
use crate::selection::Selection;

/// The most products of a head and a key that are held at once.
const PRODUCTS: usize = 8 << 20;

/// Keeps, for each token, the `top_k` up to itself with the highest `Σ weight · relu(query · key)`.
///
/// `queries` is `[tokens, heads, width]` and `weights` is `[tokens, heads]`. The ranking is done on the
/// host, as no device sorts rows as long as a context.
pub fn select_tokens(
    queries: &Tensor,
    weights: &Tensor,
    keys: &KvRows,
    step: &PreparedStep,
    top_k: usize,
) -> Result<Selection> {
    let mut chosen = vec![None; step.step.tokens().len()];
    index_scores(queries, weights, keys, step, top_k, |token, scores| {
        let mut positions: Vec<u32> = (0..scores.len() as u32).collect();
        positions.select_nth_unstable_by(top_k, |&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
        let mut best = positions[..top_k].to_vec();
        best.sort_unstable();
        chosen[token] = Some(best);
    })?;
    Ok(Selection(chosen))
}

/// Gives `visit` each token at position `from` or later, with the scores of the keys up to its own.
pub(crate) fn index_scores(
    queries: &Tensor,
    weights: &Tensor,
    keys: &KvRows,
    step: &PreparedStep,
    from: usize,
    mut visit: impl FnMut(usize, &[f32]),
) -> Result<()> {
    let heads = queries.dim(1)?;
    for (index, span) in step.step.spans().iter().enumerate().filter(|(_, span)| span.end() > from) {
        // The cache was given the form that this op's body reads.
        let score: &dyn Fn(Range<usize>) -> Result<Vec<Vec<f32>>> = match &keys.store {
            Store::Host(keys) => &move |tokens| {
                with_views(queries, weights, |queries, weights| {
                    cpu::index_scores(queries, weights, keys, span, tokens)
                })
            },
            Store::Tensor(_) => {
                let keys = keys.read(&step.contexts[index].slots)?.squeeze(1)?;
                &move |tokens| portable(queries, weights, &keys, tokens)
            }
        };
        let per_chunk = (PRODUCTS / (heads * span.end())).max(1);
        let first = span.rows.start + from.saturating_sub(span.start);
        for start in (first..span.rows.end).step_by(per_chunk) {
            let tokens = start..span.rows.end.min(start + per_chunk);
            for (token, scores) in tokens.clone().zip(score(tokens)?) {
                visit(token, &scores[..=span.position(token)]);
            }
        }
    }
    Ok(())
}

fn portable(
    queries: &Tensor,
    weights: &Tensor,
    keys: &Tensor,
    tokens: Range<usize>,
) -> Result<Vec<Vec<f32>>> {
    let count = tokens.len();
    let matches = queries.narrow(0, tokens.start, count)?.flatten_to(1)?.matmul(&keys.t()?)?.relu()?;
    let weights = weights.narrow(0, tokens.start, count)?.unsqueeze(1)?.contiguous()?;
    weights.matmul(&matches.reshape((count, queries.dim(1)?, ()))?)?.squeeze(1)?.to_vec2()
}
