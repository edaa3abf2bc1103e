//! The online softmax of a block's queries over some of their keys, and how two such are joined.
//!
//! [`Partial::absorb`] and [`Partial::write`] join with the same two functions, so it changes no bit which
//! of them does it.

use bytemuck::{cast, zeroed_vec};

use super::job::{MASKED, QUERY_STEP};
use crate::cpu::simd::{LANES, Vector};

/// Values that the second product takes at a time.
pub const CHUNK: usize = 2 * LANES;

/// Scores are in units of log 2.
pub struct Partial {
    /// By lane: the highest score, and the sum of the shares relative to it.
    pub peaks: Vec<f32>,
    pub totals: Vec<f32>,
    /// `[chunk][query]`. With `short`, a chunk's values go to its two vectors in turns of four.
    pub mixed: Vec<[Vector; 2]>,
    /// Padded to a multiple of [`QUERY_STEP`].
    pub queries: usize,
    short: bool,
}

/// One query's part of a [`Partial`], apart from its values.
#[derive(Clone, Copy)]
struct Normalizer {
    peak: f32,
    total: f32,
}

/// What to multiply the earlier and the later values by.
#[derive(Clone, Copy)]
struct Factors {
    earlier: f32,
    later: f32,
}

impl Normalizer {
    #[inline(always)]
    fn join(&mut self, later: Self) -> Factors {
        let peak = self.peak.max(later.peak);
        let factors = Factors { earlier: (self.peak - peak).exp2(), later: (later.peak - peak).exp2() };
        *self = Self { peak, total: self.total * factors.earlier + later.total * factors.later };
        factors
    }
}

impl Factors {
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

impl Partial {
    /// Over no keys.
    pub fn new(queries: usize, value_width: usize, short: bool) -> Self {
        let lanes = queries.next_multiple_of(LANES);
        let queries = queries.next_multiple_of(QUERY_STEP);
        let mixed = zeroed_vec(value_width.div_ceil(CHUNK) * queries);
        Self { peaks: vec![MASKED; lanes], totals: vec![0.0; lanes], mixed, queries, short }
    }

    #[inline(always)]
    fn normalizer(&self, query: usize) -> Normalizer {
        Normalizer { peak: self.peaks[query], total: self.totals[query] }
    }

    /// Takes in the next segment's sums, and leaves that partial as new.
    #[inline(always)]
    pub fn absorb(&mut self, later: &mut Self) {
        let mut factors = Vec::with_capacity(self.queries);
        for query in 0..self.queries {
            let mut normalizer = self.normalizer(query);
            factors.push(normalizer.join(later.normalizer(query)));
            self.peaks[query] = normalizer.peak;
            self.totals[query] = normalizer.total;
        }
        let chunks = self.mixed.chunks_mut(self.queries).zip(later.mixed.chunks_mut(self.queries));
        for (ours, theirs) in chunks {
            for ((ours, theirs), factors) in ours.iter_mut().zip(theirs).zip(&factors) {
                *ours = factors.blend(*ours, *theirs);
                *theirs = bytemuck::Zeroable::zeroed();
            }
        }
        later.peaks.fill(MASKED);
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
            let mut mixed = self.mixed[index];
            for (later, factors) in later.iter().zip(&factors) {
                mixed = factors.blend(mixed, later.mixed[index]);
            }
            let mut values: [f32; CHUNK] = cast(mixed);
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
