//! The online softmax of a block's queries over some of their keys, and how two such are joined.
//!
//! [`PartialSoftmax::merge`] and [`PartialSoftmax::write`] join with the same two functions, so it changes no bit which
//! of them does it.

use bytemuck::{cast, zeroed_vec};

use super::problem::{MASKED, QUERY_STEP};
use super::word::{Word, unzip};
use crate::cpu::kv_rows::hadamard::STRETCH;
use crate::cpu::simd::{LANES, Simd, Vector};

/// Values that the second product takes at a time.
pub const CHUNK: usize = 2 * LANES;

/// How far a score may rise above its query's base before the base moves. Moving it rescales all the output so far.
const HEADROOM: f32 = 16.0;

/// Scores are in units of log 2.
pub struct PartialSoftmax {
    /// By lane: a score within [`HEADROOM`] of the highest, and the sum of the exponentials relative to it.
    bases: Vec<f32>,
    totals: Vec<f32>,
    /// `[chunk][query]`, with the values in the order that [`Word::zip`] gives them.
    pub output: Vec<[Vector; 2]>,
    /// The number of queries, padded to a multiple of [`QUERY_STEP`].
    pub queries: usize,
}

/// One query's part of a [`PartialSoftmax`], apart from its values.
#[derive(Clone, Copy)]
struct Normalizer {
    base: f32,
    total: f32,
}

/// What to multiply the earlier and the later values by.
#[derive(Clone, Copy)]
struct Rescaling {
    earlier: f32,
    later: f32,
}

impl Normalizer {
    #[inline(always)]
    fn join(&mut self, later: Self) -> Rescaling {
        let base = self.base.max(later.base);
        let factors = Rescaling { earlier: (self.base - base).exp2(), later: (later.base - base).exp2() };
        *self = Self { base, total: self.total * factors.earlier + later.total * factors.later };
        factors
    }
}

impl Rescaling {
    #[inline(always)]
    fn blend(self, earlier: [Vector; 2], later: [Vector; 2]) -> [Vector; 2] {
        let mut values: [f32; CHUNK] = cast(earlier);
        let later: [f32; CHUNK] = cast(later);
        for index in 0..CHUNK {
            values[index] = values[index] * self.earlier + later[index] * self.later;
        }
        cast(values)
    }
}

impl PartialSoftmax {
    /// A softmax over no keys yet.
    pub fn new(queries: usize, chunks: usize) -> Self {
        let lanes = queries.next_multiple_of(LANES);
        let queries = queries.next_multiple_of(QUERY_STEP);
        Self {
            bases: vec![MASKED; lanes],
            totals: vec![0.0; lanes],
            output: zeroed_vec(chunks * queries),
            queries,
        }
    }

    #[inline(always)]
    fn normalizer(&self, query: usize) -> Normalizer {
        Normalizer { base: self.bases[query], total: self.totals[query] }
    }

    /// Takes in a tile's highest scores for one vector of queries, and the sums of the exponentials relative to those.
    /// Returns the factors that make the tile's exponentials relative to the bases.
    #[inline(always)]
    pub fn add_tile<S: Simd>(&mut self, s: S, vector: usize, max: S::Floats, total: S::Floats) -> S::Floats {
        let maxima: [f32; LANES] = cast(max);
        for (query, max) in (vector * LANES..self.queries).zip(maxima) {
            if max > self.bases[query] + HEADROOM {
                self.move_base(query, max);
            }
        }
        let scale = s.exp2(s.sub(max, cast(self.bases.as_chunks::<LANES>().0[vector])));
        let totals = &mut self.totals.as_chunks_mut::<LANES>().0[vector];
        *totals = cast(s.mul_add(total, scale, cast(*totals)));
        scale
    }

    fn move_base(&mut self, query: usize, base: f32) {
        let old = std::mem::replace(&mut self.bases[query], base);
        if old == MASKED {
            return;
        }
        let factor = (old - base).exp2();
        self.totals[query] *= factor;
        for chunk in self.output[query..].iter_mut().step_by(self.queries) {
            *chunk = cast(cast::<_, [f32; CHUNK]>(*chunk).map(|value| value * factor));
        }
    }

    /// Takes in the next segment's sums, and leaves that partial as new.
    #[inline(always)]
    pub fn merge(&mut self, later: &mut Self) {
        let mut factors = Vec::with_capacity(self.queries);
        for query in 0..self.queries {
            let mut normalizer = self.normalizer(query);
            factors.push(normalizer.join(later.normalizer(query)));
            self.bases[query] = normalizer.base;
            self.totals[query] = normalizer.total;
        }
        let chunks = self.output.chunks_mut(self.queries).zip(later.output.chunks_mut(self.queries));
        for (ours, theirs) in chunks {
            for ((ours, theirs), factors) in ours.iter_mut().zip(theirs).zip(&factors) {
                *ours = factors.blend(*ours, *theirs);
                *theirs = bytemuck::Zeroable::zeroed();
            }
        }
        later.bases.fill(MASKED);
        later.totals.fill(0.0);
    }

    /// Writes one query's result from value `first` on, over this partial's keys and then those of the `later`
    /// segments. `first` must begin a stretch, in rows of `padded` values.
    #[inline(always)]
    pub fn write<W: Word>(&self, later: &[Self], query: usize, first: usize, padded: usize, out: &mut [f32]) {
        let mut normalizer = self.normalizer(query);
        let factors: Vec<_> = later.iter().map(|later| normalizer.join(later.normalizer(query))).collect();
        let scale = normalizer.total.recip();
        let mut zipped = [0.0; STRETCH];
        let mut values = [0.0; STRETCH];
        for (start, out) in (first..).step_by(STRETCH).zip(out.chunks_mut(STRETCH)) {
            let indices = (start / CHUNK * self.queries + query..self.output.len()).step_by(self.queries);
            for (index, chunk) in indices.zip(zipped.as_chunks_mut::<CHUNK>().0) {
                let mut output = self.output[index];
                for (later, factors) in later.iter().zip(&factors) {
                    output = factors.blend(output, later.output[index]);
                }
                *chunk = cast(output);
            }
            unzip::<W>(&zipped, &mut values);
            W::rotate(&mut values[..STRETCH.min(padded - start)]);
            for (out, value) in out.iter_mut().zip(&values) {
                *out = value * scale;
            }
        }
    }
}
