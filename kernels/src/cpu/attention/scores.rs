//! Attention's first product: a tile of keys times a block's queries.
//!
//! A score is the same in whichever lane its query is: integer sums are exact, and f32 sums always run
//! from the first word to the last.

use std::ops::Range;

use bytemuck::cast;

use super::job::{Block, QUERY_STEP, TILE};
use super::queries::Queries;
use super::tile::{Tile, multiply_add, to_floats};
use crate::cpu::rows::HostRows;
use crate::cpu::simd::{LANES, Simd, Vector};

pub struct Scorer<'a, S, const SHORT: bool> {
    pub s: S,
    pub store: &'a HostRows,
    pub block: &'a Block<'a>,
    pub queries: &'a Queries,
}

impl<S: Simd, const SHORT: bool> Scorer<'_, S, SHORT> {
    /// Fills `scores`, which is `[vector][key]` and not yet scaled. The `next` tile is fetched meanwhile.
    #[inline(always)]
    pub fn score(&self, keys: &Tile, mut next: Range<usize>, scores: &mut [Vector]) {
        let full = self.queries.vectors() - usize::from(self.queries.has_stragglers());
        let mut vector = 0;
        while vector < full {
            let ahead = std::mem::take(&mut next);
            vector += match full - vector {
                1 if S::ROOMY => self.score_vectors::<8, 1, LANES>(keys, vector, ahead, scores),
                _ if S::ROOMY => self.score_vectors::<8, 2, LANES>(keys, vector, ahead, scores),
                _ => self.score_vectors::<4, 1, LANES>(keys, vector, ahead, scores),
            };
        }
        if !self.queries.has_stragglers() {
            return;
        }
        if SHORT {
            self.score_stragglers(keys, next, &mut scores[full * TILE..][..TILE]);
        } else {
            self.score_vectors::<8, 1, QUERY_STEP>(keys, full, next, scores);
        }
    }

    #[inline(always)]
    fn address(&self, key: usize) -> *const u8 {
        self.store.raw_row(self.block.slot(key), self.block.kv_head).as_ptr()
    }

    /// With the lanes along the row, which costs a sum across them but wastes none.
    #[inline(always)]
    fn score_stragglers(&self, keys: &Tile, mut next: Range<usize>, scores: &mut [Vector]) {
        let s = self.s;
        for (row, out) in keys.words.iter().zip(scores) {
            let ahead = next.next().map_or(row.as_ptr().cast(), |key| self.address(key));
            let mut sums = [s.splat_bits(0); QUERY_STEP];
            let parts = row.as_chunks::<LANES>().0.iter().zip(&self.queries.stragglers);
            for (index, (part, queries)) in parts.enumerate() {
                s.prefetch(ahead.wrapping_add(index * size_of::<Vector>()));
                for q in 0..QUERY_STEP {
                    sums[q] = s.dot_shorts(sums[q], cast(*part), cast(queries[q]));
                }
            }
            let mut scores = [0.0; LANES];
            for q in 0..QUERY_STEP {
                scores[q] = cast::<_, [i32; LANES]>(sums[q]).into_iter().fold(0, i32::wrapping_add) as f32;
            }
            *out = cast(scores);
        }
    }

    /// `K` keys at a time against `V` vectors of queries, and returns `V`. Only the first `USED` lanes are
    /// kept, so the registers that hold the others are never computed.
    #[inline(always)]
    fn score_vectors<const K: usize, const V: usize, const USED: usize>(
        &self,
        keys: &Tile,
        first: usize,
        mut next: Range<usize>,
        scores: &mut [Vector],
    ) -> usize {
        let s = self.s;
        let len = self.queries.width;
        let mut queries: [&[Vector]; V] = [&[]; V];
        for v in 0..V {
            queries[v] = &self.queries.words[(first + v) * len..][..len];
        }
        for (group, rows) in keys.words.as_chunks::<K>().0.iter().enumerate() {
            let mut rows = *rows;
            for k in 0..K {
                rows[k] = &rows[k][..len];
            }
            let mut sums = [[s.splat_bits(0); V]; K];
            let mut ahead = [rows[0].as_ptr().cast::<u8>(); K];
            for (ahead, key) in ahead.iter_mut().zip(&mut next) {
                *ahead = self.address(key);
            }
            for word in 0..len {
                s.prefetch(ahead[word % K].wrapping_add(4 * word));
                let mut vectors = [s.splat_bits(0); V];
                for v in 0..V {
                    vectors[v] = cast(queries[v][word]);
                }
                for k in 0..K {
                    let key = s.splat_bits(rows[k][word]);
                    for v in 0..V {
                        sums[k][v] = multiply_add::<S, SHORT>(s, sums[k][v], vectors[v], key);
                    }
                }
            }
            for k in 0..K {
                for v in 0..V {
                    let lanes: Vector = cast(to_floats::<S, SHORT>(s, sums[k][v]));
                    let out = &mut scores[(first + v) * TILE + group * K + k].0;
                    out[..USED].copy_from_slice(&lanes.0[..USED]);
                    out[USED..].fill(0);
                }
            }
        }
        V
    }
}
