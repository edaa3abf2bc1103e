//! Attention for one block of queries: two matrix products per tile of keys, joined by an online
//! softmax, so that each cached row is read once for all the heads that share it.

use std::ops::Range;

use bytemuck::{Zeroable, cast};

use super::mixer::Mixer;
use super::partial::PartialSoftmax;
use super::prefetch::Prefetcher;
use super::problem::{AttentionProblem, MASKED, QueryBlock, TILE, segments};
use super::queries::Queries;
use super::scores::Scorer;
use super::tile::KvTile;
use super::word::{Word, with_word};
use crate::cpu::simd::{Simd, scoped};

/// `keys` must be one segment, or start at the first key.
pub fn attend(
    problem: &AttentionProblem,
    block: &QueryBlock,
    queries: &Queries,
    keys: Range<usize>,
) -> PartialSoftmax {
    with_word!(problem.keys, s, W => FlashAttention::<_, W>::new(s, problem, block, queries, keys.clone()).run(keys))
}

/// Keys between two prefetches of the softmax.
const RUN: usize = 4;
/// The sixteenths of a tile's rows that each phase prefetches, roughly by its time in decode.
const FETCHED_IN_SCORES: usize = 6;
const FETCHED_IN_SOFTMAX: usize = 3;
const FETCHED_IN_VALUES: usize = 7;

struct FlashAttention<'a, S: Simd, W> {
    s: S,
    problem: &'a AttentionProblem<'a>,
    block: &'a QueryBlock<'a>,
    queries: &'a Queries,
    scorer: Scorer<'a, S, W>,
    mixer: Mixer<S, W>,
    /// The softmax of the current segment so far.
    partial: PartialSoftmax,
    prefetcher: Prefetcher<'a>,
}

impl<'a, S: Simd, W: Word> FlashAttention<'a, S, W> {
    #[inline(always)]
    fn new(
        s: S,
        problem: &'a AttentionProblem<'a>,
        block: &'a QueryBlock<'a>,
        queries: &'a Queries,
        keys: Range<usize>,
    ) -> Self {
        let stores: &[_] = if std::ptr::eq(problem.keys, problem.values) {
            &[problem.keys]
        } else {
            &[problem.keys, problem.values]
        };
        let mixer = Mixer::new(s, problem, queries.vectors());
        Self {
            s,
            problem,
            block,
            queries,
            scorer: Scorer::new(s, queries),
            partial: PartialSoftmax::new(queries.count, mixer.chunks()),
            mixer,
            prefetcher: Prefetcher::new(s, stores, block, keys),
        }
    }

    #[inline(always)]
    fn run(mut self, keys: Range<usize>) -> PartialSoftmax {
        let s = self.s;
        let mut scratch = [Vec::new(), Vec::new()];
        let mut joined: Option<PartialSoftmax> = None;
        for segment in segments(keys.clone()) {
            for start in segment.clone().step_by(TILE) {
                let tile = start..segment.end.min(start + TILE);
                self.add_tile(tile, &mut scratch);
            }
            if let Some(joined) = &mut joined {
                scoped!(s, joined.merge(&mut self.partial));
            } else if segment.end < keys.end {
                let fresh = PartialSoftmax::new(self.queries.count, self.mixer.chunks());
                joined = Some(std::mem::replace(&mut self.partial, fresh));
            }
        }
        joined.unwrap_or(self.partial)
    }

    #[inline(always)]
    fn add_tile(&mut self, tile: Range<usize>, scratch: &mut [Vec<u32>; 2]) {
        let Self { s, problem, block, .. } = *self;
        let [key_scratch, value_scratch] = scratch;
        let keys = KvTile::load::<S, W>(problem.keys, block, tile.clone(), key_scratch);
        self.scorer.multiply(&keys, &mut self.prefetcher, FETCHED_IN_SCORES);
        let values = if std::ptr::eq(problem.keys, problem.values) {
            &keys
        } else {
            &KvTile::load::<S, W>(problem.values, block, tile.clone(), value_scratch)
        };
        self.mixer.read_scales(values);
        scoped!(s, self.online_softmax(tile));
        self.mixer.mix(values, &mut self.prefetcher, FETCHED_IN_VALUES, &mut self.partial);
    }

    /// Turns scores into the mixer's weights, and brings each query's running softmax up to date.
    #[inline(always)]
    fn online_softmax(&mut self, tile: Range<usize>) {
        let s = self.s;
        self.prefetcher.pace(FETCHED_IN_SOFTMAX, self.queries.vectors() * TILE / RUN);
        let is_masked = !self.block.sees_all(&tile);
        let mut scores: [S::Floats; TILE] = Zeroable::zeroed();
        for vector in 0..self.queries.vectors() {
            self.scorer.scores(vector, &mut scores);
            if is_masked {
                self.mask(&tile, vector, &mut scores);
            }
            let mut max = s.splat(MASKED);
            for &[a, b, c, d] in scores.as_chunks().0 {
                max = s.max(max, s.max(s.max(a, b), s.max(c, d)));
            }
            let mut total = s.splat(0.0);
            for run in scores.as_chunks_mut::<RUN>().0 {
                self.prefetcher.step(s);
                for score in run {
                    let mut share = s.exp2(s.sub(*score, max));
                    if is_masked {
                        // `exp2` never gives zero, and a later token in the chunk must leave no trace.
                        share = s.min(s.max(s.sub(*score, s.splat(MASKED)), s.splat(0.0)), share);
                    }
                    total = s.add(total, share);
                    *score = share;
                }
            }
            let tile_scale = self.partial.add_tile(s, vector, max, total);
            self.mixer.weigh(vector, &scores, tile_scale);
        }
    }

    /// Takes a score below [`MASKED`] if its key comes after its query, or past the tile's end.
    #[inline(always)]
    fn mask(&self, tile: &Range<usize>, vector: usize, scores: &mut [S::Floats; TILE]) {
        let s = self.s;
        let query_positions = cast(self.queries.positions[vector]);
        for (key, score) in (tile.start..).zip(scores) {
            let position = if key < tile.end { self.block.position(key) as f32 - 0.5 } else { 1e8 };
            let distance = s.sub(query_positions, s.splat(position));
            *score = s.min(s.mul(distance, s.splat(-4.0 * MASKED)), *score);
        }
    }
}
