//! Attention's second product: a tile's weights times its values.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Zeroable, cast, cast_slice_mut, zeroed_vec};

use super::partial::{CHUNK, PartialSoftmax};
use super::prefetch::Prefetcher;
use super::problem::{AttentionProblem, QUERY_STEP, TILE};
use super::tile::KvTile;
use super::word::{Word, is_unrolled, words_at_once};
use crate::cpu::kv_rows::hadamard::STRETCH;
use crate::cpu::kv_rows::padded;
use crate::cpu::simd::{LANES, Simd, Vector, scoped, unrolled};
use crate::options::KvDtype;

/// Rounds of a loop between two prefetches.
const RUN: usize = 8;

pub struct Mixer<S: Simd, W> {
    s: S,
    parts: Vec<ValuePart>,
    /// One vector's weights, before they are rounded.
    unrounded: [S::Floats; TILE],
    /// `[chunk][step]`: the values that one pass over the rows has zipped.
    columns: Vec<[S::Ints; 2]>,
    word: PhantomData<W>,
}

/// The values of a row that share a scale. The scale goes into the weights.
struct ValuePart {
    chunks: Range<usize>,
    scales: [f32; TILE],
    /// `[vector][step]`
    weights: Vec<Vector>,
    /// By lane: what one unit of a sum adds to the output.
    factors: Vec<Vector>,
}

impl<S: Simd, W: Word> Mixer<S, W> {
    /// The words that a tile's keys make.
    const STEPS: usize = TILE / W::VALUES;
    /// The chunks in one pass over the rows.
    const ZIPPED: usize = W::VALUES.div_ceil(2);

    #[inline(always)]
    pub fn new(s: S, problem: &AttentionProblem, vectors: usize) -> Self {
        // A rotated value is spread over its whole stretch.
        let width =
            problem.value_width.next_multiple_of(if W::DTYPE == KvDtype::Q8 { STRETCH } else { CHUNK });
        let part = |part: Range<usize>| ValuePart {
            chunks: part.start / CHUNK..(part.end.min(width) / CHUNK).next_multiple_of(Self::ZIPPED),
            scales: [0.0; TILE],
            weights: zeroed_vec(vectors * Self::STEPS),
            factors: zeroed_vec(vectors),
        };
        let parts = W::parts(padded(problem.values.shape.width)).filter(|part| part.start < width);
        let columns = zeroed_vec(Self::ZIPPED * Self::STEPS);
        Self {
            s,
            parts: parts.map(part).collect(),
            unrounded: Zeroable::zeroed(),
            columns,
            word: PhantomData,
        }
    }

    /// The chunks of output that each query gets.
    pub fn chunks(&self) -> usize {
        self.parts.last().map_or(0, |part| part.chunks.end)
    }

    #[inline(always)]
    pub fn read_scales(&mut self, values: &KvTile) {
        for (index, part) in self.parts.iter_mut().enumerate() {
            part.scales = values.scales(index);
        }
    }

    /// Sets one vector's weights to `shares * tile_scale`.
    #[inline(always)]
    pub fn weigh(&mut self, vector: usize, shares: &[S::Floats; TILE], tile_scale: S::Floats) {
        let s = self.s;
        for part in &mut self.parts {
            let words = cast_slice_mut(&mut part.weights[vector * Self::STEPS..][..Self::STEPS]);
            for key in 0..TILE {
                self.unrounded[key] = s.mul(shares[key], s.splat(part.scales[key]));
            }
            let unit = W::round_weights(s, &self.unrounded, words);
            part.factors[vector] = cast(s.mul(tile_scale, unit));
        }
    }

    /// Adds the weighted values to `partial`. Meanwhile, `sixteenths` of a tile are fetched.
    #[inline(always)]
    pub fn mix(
        &mut self,
        values: &KvTile,
        prefetcher: &mut Prefetcher,
        sixteenths: usize,
        partial: &mut PartialSoftmax,
    ) {
        let s = self.s;
        let queries = partial.queries;
        let passes = if S::MANY_REGISTERS { queries.div_ceil(8) } else { queries / 2 };
        prefetcher.pace(sixteenths, self.chunks() * passes * Self::STEPS / RUN);
        for part in &self.parts {
            for first in part.chunks.clone().step_by(Self::ZIPPED) {
                scoped!(s, zip_columns::<S, W>(s, values, first, &mut self.columns));
                let outputs = partial.output[first * queries..].chunks_exact_mut(queries);
                for (columns, output) in self.columns.chunks_exact(Self::STEPS).zip(outputs) {
                    scoped!(s, part.mix::<S, W>(s, columns, prefetcher, output));
                }
            }
        }
    }
}

/// Zips the chunks of one pass over the rows, from chunk `first` on.
#[inline(always)]
fn zip_columns<S: Simd, W: Word>(s: S, values: &KvTile, first: usize, columns: &mut [[S::Ints; 2]]) {
    let steps = TILE / W::VALUES;
    let columns = &mut columns[..W::VALUES.div_ceil(2) * steps];
    let line = first * 2 / W::VALUES;
    for run in 0..TILE / RUN {
        let rows = values.lines::<RUN>(run * RUN, line, 2usize.div_ceil(W::VALUES));
        for (step, rows) in (run * RUN / W::VALUES..).zip(rows.chunks_exact(W::VALUES)) {
            let mut vectors: [S::Ints; 4] = Zeroable::zeroed();
            for index in 0..W::VALUES.max(2) {
                vectors[index] = cast(rows[index % W::VALUES][index / W::VALUES]);
            }
            let [a, b, c, d] = W::zip(s, vectors);
            columns[step] = [a, b];
            if W::VALUES == 4 {
                columns[steps + step] = [c, d];
            }
        }
    }
}

impl ValuePart {
    /// Adds one chunk of values to each query's `output`.
    #[inline(always)]
    fn mix<S: Simd, W: Word>(
        &self,
        s: S,
        columns: &[[S::Ints; 2]],
        prefetcher: &mut Prefetcher,
        output: &mut [[Vector; 2]],
    ) {
        let mut first = 0;
        while first < output.len() {
            first += match output.len() - first {
                _ if const { !S::MANY_REGISTERS } => {
                    self.mix_for::<S, W, QUERY_STEP, 1>(s, columns, prefetcher, first, output)
                }
                8.. => self.mix_for::<S, W, 8, 2>(s, columns, prefetcher, first, output),
                _ => self.mix_for::<S, W, QUERY_STEP, 2>(s, columns, prefetcher, first, output),
            };
        }
    }

    /// `Q` queries against `V` vectors of values at a time. Returns `Q`.
    #[inline(always)]
    fn mix_for<S: Simd, W: Word, const Q: usize, const V: usize>(
        &self,
        s: S,
        columns: &[[S::Ints; 2]],
        prefetcher: &mut Prefetcher,
        first: usize,
        output: &mut [[Vector; 2]],
    ) -> usize {
        let at_once = words_at_once::<S, W>();
        let steps = TILE / W::VALUES;
        let weights = &self.weights[first / LANES * steps..][..steps];
        let lane = (first % LANES).min(LANES - Q);
        let factors = &self.factors[first / LANES].0[lane..][..Q];
        let output = &mut output[first..][..Q];
        for half in 0..2 / V {
            let mut sums: [[S::Ints; V]; Q] = Zeroable::zeroed();
            let runs = columns[..steps].as_chunks::<RUN>().0.iter().zip(weights.as_chunks::<RUN>().0);
            for (columns, weights) in runs {
                prefetcher.step(s);
                unrolled!(step in RUN / words_at_once::<S, W>(), if is_unrolled::<S, W>(), {
                    let one = step * at_once;
                    let other = one + at_once - 1;
                    let mut values: [[S::Ints; 2]; V] = Zeroable::zeroed();
                    for v in 0..V {
                        values[v] = [columns[one][half + v], columns[other][half + v]];
                    }
                    for q in 0..Q {
                        let weight = s.splat_bits(weights[one].0[lane + q]);
                        let other_weight = s.splat_bits(weights[other].0[lane + q]);
                        for v in 0..V {
                            sums[q][v] = W::multiply_add(s, sums[q][v], [weight, other_weight], values[v]);
                        }
                    }
                });
            }
            for q in 0..Q {
                let factor = cast(s.splat_bits(factors[q]));
                for v in 0..V {
                    let out = &mut output[q][half + v];
                    *out = cast(s.mul_add(W::to_floats(s, sums[q][v]), factor, cast(*out)));
                }
            }
        }
        Q
    }
}
