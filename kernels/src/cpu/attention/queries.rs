//! A block's queries as words, one query in each lane, so that the softmax has no horizontal step.

use bytemuck::{cast_slice, cast_slice_mut, zeroed_vec};

use super::job::{Attention, Block, QUERY_STEP};
use super::tile::{uses_shorts, values_per_word};
use crate::cpu::rows::round_row;
use crate::cpu::simd::{LANES, Vector, with_simd};

pub struct Queries {
    pub count: usize,
    /// The words in one query.
    pub width: usize,
    /// `[vector][word]`
    pub words: Vec<Vector>,
    /// The words of the [stragglers](Self::has_stragglers) once more, as `[part of a row][query]`. Only for
    /// integers, whose sums are the same in any order.
    pub stragglers: Vec<[Vector; QUERY_STEP]>,
    /// By lane: what one unit of a score is worth, in units of log 2.
    pub scales: Vec<f32>,
    /// By lane: the position of the query's token.
    pub positions: Vec<f32>,
}

impl Queries {
    pub fn new(job: &Attention, block: &Block) -> Self {
        with_simd!(job.keys.cpu.isa, s => Self::gather(job, block, uses_shorts(s, job.keys)))
    }

    #[inline(always)]
    fn gather(job: &Attention, block: &Block, short: bool) -> Self {
        let count = job.query_count(block);
        let vectors = count.div_ceil(LANES);
        let width = job.keys.shape.width.div_ceil(values_per_word(short));
        let mut queries = Self {
            count,
            width,
            words: zeroed_vec(vectors * width),
            stragglers: Vec::new(),
            scales: vec![0.0; vectors * LANES],
            positions: vec![0.0; vectors * LANES],
        };
        if short && queries.has_stragglers() {
            queries.stragglers = zeroed_vec(width.div_ceil(LANES));
        }
        let mut values = Vec::with_capacity(job.keys.shape.width);
        let mut rounded = vec![0u32; width];
        for query in 0..count {
            values.clear();
            for part in job.queries {
                values.extend_from_slice(part.row(job.row(block, query)));
            }
            let unit = if short { round_row(&values, cast_slice_mut(&mut rounded)) } else { 1.0 };
            queries.set_words(query, if short { &rounded } else { cast_slice(&values) });
            queries.scales[query] = unit * job.scale * std::f32::consts::LOG2_E;
            queries.positions[query] = block.span.position(block.tokens.start + query / job.group()) as f32;
        }
        queries
    }

    #[inline(always)]
    fn set_words(&mut self, query: usize, words: &[u32]) {
        let lane = query % LANES;
        for (vector, word) in self.words[query / LANES * self.width..].iter_mut().zip(words) {
            vector.0[lane] = *word;
        }
        if query >= self.count / LANES * LANES {
            for (part, words) in self.stragglers.iter_mut().zip(words.chunks(LANES)) {
                part[lane].0[..words.len()].copy_from_slice(words);
            }
        }
    }

    /// Vectors of sixteen queries.
    #[inline(always)]
    pub fn vectors(&self) -> usize {
        self.count.div_ceil(LANES)
    }

    /// Whether the last few queries would leave most of a vector's lanes empty.
    #[inline(always)]
    pub fn has_stragglers(&self) -> bool {
        (1..=QUERY_STEP).contains(&(self.count % LANES))
    }
}
