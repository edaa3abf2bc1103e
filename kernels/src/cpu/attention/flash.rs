//! Attention for one block of queries: two matrix products per tile of keys, joined by an online
//! softmax, so that each cached row is read once for all the heads that share it.

use std::ops::Range;

use bytemuck::{cast, cast_slice, pod_read_unaligned, zeroed_vec};

use super::partial::{CHUNK, PartialSoftmax};
use super::prefetch::Prefetcher;
use super::problem::{AttentionProblem, MASKED, QUERY_STEP, QueryBlock, TILE, segments};
use super::queries::Queries;
use super::scores::Scorer;
use super::tile::{KvTile, multiply_add, to_floats, uses_shorts, values_per_word};
use crate::cpu::kv_rows::ROW_NORM;
use crate::cpu::simd::{LANES, Simd, Vector, scoped, with_simd};

/// `keys` must be one segment, or start at the first key.
pub fn attend(
    problem: &AttentionProblem,
    block: &QueryBlock,
    queries: &Queries,
    keys: Range<usize>,
) -> PartialSoftmax {
    with_simd!(problem.keys.cpu.isa, s => if uses_shorts(s, problem.keys) {
        FlashAttention::<_, true>::new(s, problem, block, queries, keys.clone()).run(keys)
    } else {
        FlashAttention::<_, false>::new(s, problem, block, queries, keys.clone()).run(keys)
    })
}

/// Rounds of a loop between two prefetches.
const RUN: usize = 8;
/// The sixteenths of a tile's rows that each phase prefetches, roughly by its time in decode.
const FETCHED_IN_SCORES: usize = 6;
const FETCHED_IN_SOFTMAX: usize = 3;
const FETCHED_IN_VALUES: usize = 7;

struct FlashAttention<'a, S: Simd, const SHORT: bool> {
    s: S,
    problem: &'a AttentionProblem<'a>,
    block: &'a QueryBlock<'a>,
    queries: &'a Queries,
    /// `[vector][key]`: scores, and then each key's (or pair of keys') weight.
    scores: Vec<Vector>,
    /// One chunk of the values of each key, or pair of keys.
    columns: Vec<[S::Ints; 2]>,
    /// The online softmax's factors for each query's old sums, and for the tile's.
    old_scale: Vec<f32>,
    tile_scale: Vec<f32>,
    /// The softmax of the current segment so far.
    partial: PartialSoftmax,
    prefetcher: Prefetcher<'a>,
}

impl<'a, S: Simd, const SHORT: bool> FlashAttention<'a, S, SHORT> {
    const STEPS: usize = TILE / values_per_word(SHORT);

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
        Self {
            s,
            problem,
            block,
            queries,
            scores: zeroed_vec(queries.vectors() * TILE),
            columns: zeroed_vec(Self::STEPS),
            old_scale: vec![0.0; queries.vectors() * LANES],
            tile_scale: vec![0.0; queries.vectors() * LANES],
            partial: PartialSoftmax::new(queries.count, problem.value_width, SHORT),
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
                let fresh = PartialSoftmax::new(self.queries.count, self.problem.value_width, SHORT);
                joined = Some(std::mem::replace(&mut self.partial, fresh));
            }
        }
        joined.unwrap_or(self.partial)
    }

    #[inline(always)]
    fn add_tile(&mut self, tile: Range<usize>, scratch: &mut [Vec<u32>; 2]) {
        let Self { s, problem, block, queries, .. } = *self;
        let [key_scratch, value_scratch] = scratch;
        let keys = KvTile::load::<SHORT>(problem.keys, block, tile.clone(), key_scratch);
        Scorer::<S, SHORT> { s, queries }.score(
            &keys,
            &mut self.prefetcher,
            FETCHED_IN_SCORES,
            &mut self.scores,
        );
        let values = if std::ptr::eq(problem.keys, problem.values) {
            &keys
        } else {
            &KvTile::load::<SHORT>(problem.values, block, tile.clone(), value_scratch)
        };
        if block.sees_all(&tile) {
            scoped!(s, self.online_softmax::<false>(tile, &keys.scales(), &values.scales()));
        } else {
            scoped!(s, self.online_softmax::<true>(tile, &keys.scales(), &values.scales()));
        }
        scoped!(s, self.add_values(values));
    }

    /// Turns scores into weights, and brings each query's running softmax up to date.
    #[inline(always)]
    fn online_softmax<const MASK: bool>(
        &mut self,
        tile: Range<usize>,
        key_scales: &[f32; TILE],
        value_scales: &[f32; TILE],
    ) {
        let s = self.s;
        self.prefetcher.pace(FETCHED_IN_SOFTMAX, self.queries.vectors() * TILE / RUN);
        let mut positions = [1e8; TILE];
        if MASK {
            for (position, key) in positions.iter_mut().zip(tile) {
                *position = self.block.position(key) as f32 - 0.5;
            }
        }
        for (vector, scores) in self.scores.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
            let lanes = vector * LANES..(vector + 1) * LANES;
            let query_scales = read::<S>(&self.queries.scales[lanes.clone()]);
            let query_positions = read::<S>(&self.queries.positions[lanes.clone()]);
            let mut max = s.splat(MASKED);
            for key in 0..TILE {
                let mut score = s.mul(cast(scores[key]), s.mul(query_scales, s.splat(key_scales[key])));
                if MASK {
                    // Below `MASKED` if the key comes after the query, and hugely positive if not.
                    let distance = s.sub(query_positions, s.splat(positions[key]));
                    score = s.min(s.mul(distance, s.splat(-4.0 * MASKED)), score);
                }
                max = s.max(max, score);
                scores[key] = cast(score);
            }
            let mut total = s.splat(0.0);
            let mut weight_total = s.splat(1e-12);
            for key in 0..TILE {
                if key % RUN == 0 {
                    self.prefetcher.step(s);
                }
                let score = cast(scores[key]);
                let mut share = s.exp2(s.sub(score, max));
                if MASK {
                    // `exp2` never gives zero, and a later token in the chunk must leave no trace.
                    share = s.min(s.max(s.sub(score, s.splat(MASKED)), s.splat(0.0)), share);
                }
                let weight = s.mul(share, s.splat(value_scales[key]));
                total = s.add(total, share);
                weight_total = s.add(weight_total, weight);
                scores[key] = cast(weight);
            }
            let unit = if SHORT { round_weights(s, scores, weight_total) } else { s.splat(1.0) };

            let old_max = read::<S>(&self.partial.maxima[lanes.clone()]);
            let old_total = read::<S>(&self.partial.totals[lanes.clone()]);
            let new_max = s.max(old_max, max);
            let old_scale = s.exp2(s.sub(old_max, new_max));
            let tile_scale = s.exp2(s.sub(max, new_max));
            let new_total = s.mul_add(old_total, old_scale, s.mul(total, tile_scale));
            self.partial.maxima[lanes.clone()].copy_from_slice(cast_slice(&[new_max]));
            self.partial.totals[lanes.clone()].copy_from_slice(cast_slice(&[new_total]));
            self.old_scale[lanes.clone()].copy_from_slice(cast_slice(&[old_scale]));
            self.tile_scale[lanes].copy_from_slice(cast_slice(&[s.mul(tile_scale, unit)]));
        }
    }

    /// Weights times values.
    #[inline(always)]
    fn add_values(&mut self, values: &KvTile) {
        let s = self.s;
        let chunks = self.problem.value_width.div_ceil(CHUNK);
        let passes =
            if S::MANY_REGISTERS { self.partial.queries.div_ceil(8) } else { self.partial.queries / 2 };
        let mut columns = std::mem::take(&mut self.columns);
        self.prefetcher.pace(FETCHED_IN_VALUES, chunks * (1 + passes) * Self::STEPS / RUN);
        for chunk in 0..chunks {
            for (run, columns) in columns.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
                self.prefetcher.step(s);
                if SHORT {
                    // A word must pair two keys' values, where a row pairs two neighbouring values.
                    let rows = values.lines::<{ 2 * RUN }>(2 * RUN * run, chunk, 1);
                    for step in 0..RUN {
                        columns[step] = s.zip_shorts(cast(rows[2 * step][0]), cast(rows[2 * step + 1][0]));
                    }
                } else {
                    let rows = values.lines::<RUN>(RUN * run, 2 * chunk, 2);
                    for step in 0..RUN {
                        columns[step] = [cast(rows[step][0]), cast(rows[step][1])];
                    }
                }
            }
            let mut query = 0;
            while query < self.partial.queries {
                query += match self.partial.queries - query {
                    8.. if S::MANY_REGISTERS => self.add_values_for::<8, 2>(&columns, chunk, query),
                    _ if S::MANY_REGISTERS => self.add_values_for::<QUERY_STEP, 2>(&columns, chunk, query),
                    _ => self.add_values_for::<QUERY_STEP, 1>(&columns, chunk, query),
                };
            }
        }
        self.columns = columns;
    }

    /// `Q` queries against `V` vectors of values at a time. Returns `Q`.
    #[inline(always)]
    fn add_values_for<const Q: usize, const V: usize>(
        &mut self,
        columns: &[[S::Ints; 2]],
        chunk: usize,
        first: usize,
    ) -> usize {
        let s = self.s;
        let weights = &self.scores.as_chunks::<TILE>().0[first / LANES];
        let lane = (first % LANES).min(LANES - Q);
        let output = &mut self.partial.output[chunk * self.partial.queries + first..][..Q];
        let old_scale = &self.old_scale[first..][..Q];
        let tile_scale = &self.tile_scale[first..][..Q];
        for half in 0..2 / V {
            let mut sums = [[s.splat_bits(0); V]; Q];
            let runs = columns.as_chunks::<RUN>().0.iter().zip(weights.as_chunks::<RUN>().0);
            for (columns, weights) in runs {
                self.prefetcher.step(s);
                for step in 0..RUN {
                    for q in 0..Q {
                        let weight = s.splat_bits(weights[step].0[lane + q]);
                        for v in 0..V {
                            sums[q][v] =
                                multiply_add::<S, SHORT>(s, sums[q][v], columns[step][half + v], weight);
                        }
                    }
                }
            }
            for q in 0..Q {
                for v in 0..V {
                    let kept = s.mul(cast(output[q][half + v]), s.splat(old_scale[q]));
                    let added = to_floats::<S, SHORT>(s, sums[q][v]);
                    output[q][half + v] = cast(s.mul_add(added, s.splat(tile_scale[q]), kept));
                }
            }
        }
        Q
    }
}

/// Packs the weights into pairs of i16 at the front, and returns what one unit of them is worth.
#[inline(always)]
fn round_weights<S: Simd>(s: S, weights: &mut [Vector; TILE], total: S::Floats) -> S::Floats {
    // Weights that sum to `ROW_NORM` cannot overflow an i32 against values that are at most that.
    let factor = s.div(s.splat(ROW_NORM), total);
    for pair in 0..TILE / 2 {
        let first = s.round(s.mul(cast(weights[2 * pair]), factor));
        let second = s.round(s.mul(cast(weights[2 * pair + 1]), factor));
        weights[pair] = cast(s.or(first, s.shl(second, 16)));
    }
    s.div(s.splat(1.0), factor)
}

#[inline(always)]
fn read<S: Simd>(lanes: &[f32]) -> S::Floats {
    pod_read_unaligned(cast_slice(lanes))
}
