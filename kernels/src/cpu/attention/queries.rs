//! A block's queries as words, one query in each lane, so that the softmax has no horizontal step.

use bytemuck::{cast_slice, cast_slice_mut, zeroed_vec};

use super::problem::{AttentionProblem, QUERY_STEP, QueryBlock};
use super::tile::{uses_shorts, values_per_word};
use crate::cpu::kv_rows::round_row;
use crate::cpu::simd::{LANES, Simd, Vector, with_simd};

pub struct Queries {
    pub count: usize,
    /// The words in one query, padded with zeros to a multiple of sixteen.
    pub width: usize,
    /// `[vector][word]`
    pub words: Vec<Vector>,
    /// How many queries come last, and are not worth a vector of sixteen.
    pub tail: usize,
    /// The tail's words once more, as `[four words][four queries]`. Only for integers, whose sums are the same in any
    /// order.
    pub tail_words: Vec<Vector>,
    /// By lane: what one unit of a score is worth, in units of log 2.
    pub scales: Vec<f32>,
    /// By lane: the position of the query's token.
    pub positions: Vec<f32>,
}

impl Queries {
    pub fn new(problem: &AttentionProblem, block: &QueryBlock) -> Self {
        with_simd!(problem.keys.cpu.isa, s => Self::gather(s, problem, block))
    }

    #[inline(always)]
    fn gather<S: Simd>(s: S, problem: &AttentionProblem, block: &QueryBlock) -> Self {
        let short = uses_shorts(s, problem.keys);
        let count = problem.query_count(block);
        let vectors = count.div_ceil(LANES);
        let width = problem.keys.shape.width.div_ceil(values_per_word(short)).next_multiple_of(LANES);
        let tail = match count {
            // With registers for them all, these take one pass over the keys instead of two.
            9..=12 | 17..=20 if short && S::MANY_REGISTERS => count,
            _ if count % LANES <= 2 * QUERY_STEP => count % LANES,
            _ => 0,
        };
        let tail_vectors = if short { tail.div_ceil(QUERY_STEP) } else { 0 };
        let mut queries = Self {
            count,
            width,
            words: zeroed_vec(vectors * width),
            tail,
            tail_words: zeroed_vec(tail_vectors * width / 4),
            scales: vec![0.0; vectors * LANES],
            positions: vec![0.0; vectors * LANES],
        };
        let mut values = Vec::with_capacity(problem.keys.shape.width);
        let mut rounded = vec![0u32; width];
        for query in 0..count {
            values.clear();
            for part in problem.queries {
                values.extend_from_slice(part.row(problem.row(block, query)));
            }
            let unit = if short { round_row(&values, cast_slice_mut(&mut rounded)) } else { 1.0 };
            queries.set_words(query, if short { &rounded } else { cast_slice(&values) });
            queries.scales[query] = unit * problem.scale * std::f32::consts::LOG2_E;
            queries.positions[query] =
                block.span.position(block.tokens.start + query / problem.group()) as f32;
        }
        queries
    }

    #[inline(always)]
    fn set_words(&mut self, query: usize, words: &[u32]) {
        let lane = query % LANES;
        for (vector, word) in self.words[query / LANES * self.width..].iter_mut().zip(words) {
            vector.0[lane] = *word;
        }
        if let Some(tail_query) = (query + self.tail).checked_sub(self.count) {
            let steps = self.tail_words.chunks_mut(self.tail.div_ceil(QUERY_STEP));
            for (vectors, four) in steps.zip(words.as_chunks::<4>().0) {
                vectors[tail_query / QUERY_STEP].0.as_chunks_mut().0[tail_query % QUERY_STEP] = *four;
            }
        }
    }

    /// Vectors of sixteen queries.
    #[inline(always)]
    pub fn vectors(&self) -> usize {
        self.count.div_ceil(LANES)
    }

    /// The vectors before the tail's.
    #[inline(always)]
    pub fn full_vectors(&self) -> usize {
        (self.count - self.tail).div_ceil(LANES)
    }
}
