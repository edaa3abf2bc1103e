//! The online softmax of a block's queries over some of their keys, and how two such are joined.
//!
//! [`PartialSoftmax::merge`] and [`PartialSoftmax::write`] join with the same two functions, so it changes no bit which
//! of them does it.

use bytemuck::{cast, zeroed_vec};

use super::problem::{MASKED, QUERY_STEP};
use crate::cpu::simd::{LANES, Vector};

/// Values that the second product takes at a time.
pub const CHUNK: usize = 2 * LANES;

/// Scores are in units of log 2.
pub struct PartialSoftmax {
    /// By lane: the highest score, and the sum of the exponentials relative to it.
    pub maxima: Vec<f32>,
    pub totals: Vec<f32>,
    /// `[chunk][query]`. With `short`, a chunk's values go to its two vectors in turns of four.
    pub output: Vec<[Vector; 2]>,
    /// The number of queries, padded to a multiple of [`QUERY_STEP`].
    pub queries: usize,
    short: bool,
}

/// One query's part of a [`PartialSoftmax`], apart from its values.
#[derive(Clone, Copy)]
struct Normalizer {
    max: f32,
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
        let max = self.max.max(later.max);
        let factors = Rescaling { earlier: (self.max - max).exp2(), later: (later.max - max).exp2() };
        *self = Self { max, total: self.total * factors.earlier + later.total * factors.later };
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
    pub fn new(queries: usize, value_width: usize, short: bool) -> Self {
        let lanes = queries.next_multiple_of(LANES);
        let queries = queries.next_multiple_of(QUERY_STEP);
        let output = zeroed_vec(value_width.div_ceil(CHUNK) * queries);
        Self { maxima: vec![MASKED; lanes], totals: vec![0.0; lanes], output, queries, short }
    }

    #[inline(always)]
    fn normalizer(&self, query: usize) -> Normalizer {
        Normalizer { max: self.maxima[query], total: self.totals[query] }
    }

    /// Takes in the next segment's sums, and leaves that partial as new.
    #[inline(always)]
    pub fn merge(&mut self, later: &mut Self) {
        let mut factors = Vec::with_capacity(self.queries);
        for query in 0..self.queries {
            let mut normalizer = self.normalizer(query);
            factors.push(normalizer.join(later.normalizer(query)));
            self.maxima[query] = normalizer.max;
            self.totals[query] = normalizer.total;
        }
        let chunks = self.output.chunks_mut(self.queries).zip(later.output.chunks_mut(self.queries));
        for (ours, theirs) in chunks {
            for ((ours, theirs), factors) in ours.iter_mut().zip(theirs).zip(&factors) {
                *ours = factors.blend(*ours, *theirs);
                *theirs = bytemuck::Zeroable::zeroed();
            }
        }
        later.maxima.fill(MASKED);
        later.totals.fill(0.0);
    }

    /// Writes one query's result from value `first` on, over this partial's keys and then those of the `later`
    /// segments. `first` must begin a chunk.
    #[inline(always)]
    pub fn write(&self, later: &[Self], query: usize, first: usize, out: &mut [f32]) {
        let mut normalizer = self.normalizer(query);
        let factors: Vec<_> = later.iter().map(|later| normalizer.join(later.normalizer(query))).collect();
        let scale = normalizer.total.recip();
        for (chunk, out) in (first / CHUNK..).zip(out.chunks_mut(CHUNK)) {
            let index = chunk * self.queries + query;
            let mut output = self.output[index];
            for (later, factors) in later.iter().zip(&factors) {
                output = factors.blend(output, later.output[index]);
            }
            let mut values: [f32; CHUNK] = cast(output);
            if self.short {
                let [first, second]: [[[f32; 4]; 4]; 2] = cast(values);
                values = cast(std::array::from_fn::<_, 4, _>(|four| [first[four], second[four]]));
            }
            for (out, value) in out.iter_mut().zip(values) {
                *out = value * scale;
            }
        }
    }
}
