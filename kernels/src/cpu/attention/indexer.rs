//! The scores of sparse attention's indexer: attention's first product, summed over the heads.

use std::ops::Range;

use bytemuck::{Zeroable, cast};

use super::prefetch::Prefetcher;
use super::problem::{AttentionProblem, QueryBlock, TILE};
use super::queries::Queries;
use super::scores::Scorer;
use super::tile::KvTile;
use super::word::{Word, with_word};
use crate::cpu::kv_rows::HostRows;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::vectors::padded;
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
        with_word!(keys, s, W => score_run::<_, W>(s, queries, keys, block, weights, run))
    });

    let mut scores: Vec<_> = blocks.iter().map(|block| Vec::with_capacity(block.key_count())).collect();
    for ((index, _), run) in tasks.iter().zip(runs) {
        scores[*index].extend(run);
    }
    scores
}

#[inline(always)]
fn score_run<S: Simd, W: Word>(
    s: S,
    queries: &Queries,
    store: &HostRows,
    block: &QueryBlock,
    weights: &[f32],
    run: Range<usize>,
) -> Vec<f32> {
    let mut scorer = Scorer::<S, W>::new(s, queries);
    let mut products: [S::Floats; TILE] = Zeroable::zeroed();
    let mut scratch = Vec::new();
    let mut prefetcher = Prefetcher::new(s, &[store], block, run.clone());
    let mut scores = Vec::with_capacity(run.len());
    for start in run.clone().step_by(TILE) {
        let tile = start..run.end.min(start + TILE);
        scorer.multiply(&KvTile::load::<S, W>(store, block, tile.clone(), &mut scratch), &mut prefetcher, 16);
        let mut sums: [S::Floats; TILE] = Zeroable::zeroed();
        for (vector, weights) in weights.chunks(LANES).enumerate() {
            scorer.scores(vector, &mut products);
            let weights = cast(padded::<LANES>(weights));
            for key in 0..TILE {
                sums[key] = s.mul_add(s.max(s.splat(0.0), products[key]), weights, sums[key]);
            }
        }
        scores.extend(
            sums[..tile.len()].iter().map(|&lanes| cast::<_, [f32; LANES]>(lanes).iter().sum::<f32>()),
        );
    }
    scores
}
