//! A block's queries as words, one query in each lane, so that the softmax has no horizontal step.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::{cast_slice, zeroed_vec};

use super::problem::{AttentionProblem, QUERY_STEP, QueryBlock};
use super::word::{Word, with_word};
use crate::cpu::kv_rows::{padded, q8};
use crate::cpu::simd::{LANES, Simd, Vector};
use crate::options::KvDtype;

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
    pub parts: Vec<QueryPart>,
    /// By lane: the last position that the query sees.
    pub positions: Vec<Vector>,
}

/// The words that meet one of a key's scales.
pub struct QueryPart {
    /// In sixteens.
    pub lines: Range<usize>,
    /// By lane: what one unit of a sum is worth, in units of log 2.
    pub scales: Vec<Vector>,
    /// By lane: what takes the bias of unsigned codes out of a sum again.
    pub corrections: Vec<Vector>,
}

impl Queries {
    pub fn new(problem: &AttentionProblem, block: &QueryBlock) -> Self {
        with_word!(problem.keys, s, W => Self::gather::<_, W>(s, problem, block))
    }

    fn zeros(count: usize, tail: usize, lines: &[Range<usize>]) -> Self {
        let vectors = count.div_ceil(LANES);
        let width = lines[lines.len() - 1].end * LANES;
        let part = |lines| QueryPart { lines, scales: zeroed_vec(vectors), corrections: zeroed_vec(vectors) };
        Self {
            count,
            width,
            words: zeroed_vec(vectors * width),
            tail,
            tail_words: zeroed_vec(tail.div_ceil(QUERY_STEP) * width / 4),
            parts: lines.iter().cloned().map(part).collect(),
            positions: zeroed_vec(vectors),
        }
    }

    #[inline(always)]
    fn gather<S: Simd, W: Word>(_: S, problem: &AttentionProblem, block: &QueryBlock) -> Self {
        let count = problem.query_count(block);
        let padded = padded(problem.keys.shape.width);
        let tail = match count {
            // With registers for them all, these take one pass over the keys instead of two.
            9..=12 | 17..=20 if W::DTYPE != KvDtype::F32 && S::MANY_REGISTERS => count,
            _ if count % LANES <= 2 * QUERY_STEP => count % LANES,
            _ => 0,
        };
        let line = W::VALUES * LANES;
        let lines: Vec<_> = W::parts(padded).map(|part| part.start / line..part.end.div_ceil(line)).collect();
        let mut queries = Self::zeros(count, tail, &lines);
        let mut values = Vec::with_capacity(padded);
        let mut words = vec![0u32; queries.width];
        for query in 0..count {
            let vector = query / LANES;
            let lane = query % LANES;
            values.clear();
            for view in problem.queries {
                values.extend_from_slice(view.row(problem.row(block, query)));
            }
            values.resize(padded, 0.0);
            W::rotate(&mut values);
            for (range, part) in W::parts(padded).zip(&mut queries.parts) {
                let words = &mut words[range.start / W::VALUES..range.end / W::VALUES];
                let unit = W::round_query::<S>(&values[range], words);
                part.scales[vector].0[lane] = (unit * problem.scale * LOG2_E).to_bits();
                if W::DTYPE == KvDtype::Q8 && S::UNSIGNED_CODES {
                    let sum: i32 = cast_slice::<_, i8>(words).iter().map(|&code| i32::from(code)).sum();
                    part.corrections[vector].0[lane] = (-sum * i32::from(q8::CODE_BIAS)) as u32;
                }
            }
            queries.set_words(query, &words);
            let position = block.span.last_visible(block.tokens.start + query / problem.group());
            queries.positions[vector].0[lane] = (position as f32).to_bits();
        }
        queries
    }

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
