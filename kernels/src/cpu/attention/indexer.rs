//! The scores of sparse attention's indexer: attention's first product, summed over the heads.

use std::ops::Range;

use bytemuck::{cast, zeroed_vec};

use super::prefetch::Prefetcher;
use super::problem::{AttentionProblem, QueryBlock, TILE};
use super::queries::Queries;
use super::scores::Scorer;
use super::tile::{KvTile, uses_shorts};
use crate::cpu::kv_rows::HostRows;
use crate::cpu::simd::{LANES, Simd, Vector, with_simd};
use crate::cpu::view::View;
use crate::spec::Span;

/// Keys in a task.
const RUN: usize = 16 * TILE;

/// For each of a span's `tokens`, `Σ weight · relu(query · key)` for the last key of each `pool` up to its own.
///
/// The rows of `queries` are the step's tokens times heads, and those of `weights` its tokens.
pub fn index_scores(
    queries: View,
    weights: View,
    keys: &HostRows,
    span: &Span,
    tokens: Range<usize>,
    pool: usize,
) -> Vec<Vec<f32>> {
    let cpu = &keys.cpu;
    // This scale undoes the queries' change to units of log 2.
    let scale = std::f32::consts::LN_2;
    let problem = AttentionProblem {
        queries: &[queries],
        heads: weights.cols,
        keys,
        values: keys,
        value_width: 0,
        scale,
    };
    let ends: Option<Vec<u32>> =
        (pool > 1).then(|| (pool as u32 - 1..span.end() as u32).step_by(pool).collect());
    let selected = |token| ends.as_ref().map(|ends| &ends[..(span.position(token) + 1) / pool]);
    let block = |token| QueryBlock { span, tokens: token..token + 1, kv_head: 0, selected: selected(token) };
    let blocks: Vec<QueryBlock> = tokens.map(block).collect();
    let queries = cpu.pool.map(blocks.len(), |index| Queries::new(&problem, &blocks[index]));

    let mut tasks = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let count = block.key_count();
        tasks.extend((0..count).step_by(RUN).map(|start| (index, start..count.min(start + RUN))));
    }
    let runs = cpu.pool.map(tasks.len(), |task| {
        let (index, run) = tasks[task].clone();
        let block = &blocks[index];
        let queries = &queries[index];
        let weights = weights.row(block.tokens.start);
        with_simd!(cpu.isa, s => if uses_shorts(s, keys) {
            score_run(Scorer::<_, true> { s, queries }, keys, block, weights, run)
        } else {
            score_run(Scorer::<_, false> { s, queries }, keys, block, weights, run)
        })
    });

    let mut scores: Vec<_> = blocks.iter().map(|block| Vec::with_capacity(block.key_count())).collect();
    for ((index, _), run) in tasks.iter().zip(runs) {
        scores[*index].extend(run);
    }
    scores
}

#[inline(always)]
fn score_run<S: Simd, const SHORT: bool>(
    scorer: Scorer<S, SHORT>,
    store: &HostRows,
    block: &QueryBlock,
    weights: &[f32],
    run: Range<usize>,
) -> Vec<f32> {
    let s = scorer.s;
    // Scales are never negative, so they can be applied after the relu.
    let mut factors = scorer.queries.scales.clone();
    for (factor, weight) in factors.iter_mut().zip(weights) {
        *factor *= weight;
    }
    let mut products: Vec<Vector> = zeroed_vec(scorer.queries.vectors() * TILE);
    let mut scratch = Vec::new();
    let mut prefetcher = Prefetcher::new(s, &[store], block, run.clone());
    let mut scores = Vec::with_capacity(run.len());
    for start in run.clone().step_by(TILE) {
        let tile = start..run.end.min(start + TILE);
        let keys = KvTile::load::<SHORT>(store, block, tile.clone(), &mut scratch);
        scorer.score(&keys, &mut prefetcher, 16, &mut products);
        let scales = keys.scales();
        for key in 0..tile.len() {
            let mut sums = s.splat(0.0);
            for (vector, factors) in factors.as_chunks::<LANES>().0.iter().enumerate() {
                let relu = s.max(s.splat(0.0), cast(products[vector * TILE + key]));
                sums = s.mul_add(relu, cast(*factors), sums);
            }
            scores.push(cast::<_, [f32; LANES]>(sums).iter().sum::<f32>() * scales[key]);
        }
    }
    scores
}
