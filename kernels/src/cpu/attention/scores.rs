//! Attention's first product: a tile of keys times a block's queries.
//!
//! A score is the same in whichever lane its query is: integer sums are exact, and f32 sums always run
//! from the first word to the last.

use bytemuck::cast;

use super::prefetch::Prefetcher;
use super::problem::{QUERY_STEP, TILE};
use super::queries::Queries;
use super::tile::{KvTile, multiply_add, to_floats};
use crate::cpu::simd::{LANES, Simd, Vector, scoped, unrolled};

pub struct Scorer<'a, S, const SHORT: bool> {
    pub s: S,
    pub queries: &'a Queries,
}

impl<S: Simd, const SHORT: bool> Scorer<'_, S, SHORT> {
    /// Fills `scores`, which is `[vector][key]` and not yet scaled. Meanwhile, `sixteenths` of a tile are fetched.
    #[inline(always)]
    pub fn score(
        &self,
        keys: &KvTile,
        prefetcher: &mut Prefetcher,
        sixteenths: usize,
        scores: &mut [Vector],
    ) {
        let s = self.s;
        let full = self.queries.full_vectors();
        let keys_at_once = if S::MANY_REGISTERS && self.queries.tail <= LANES { 8 } else { 4 };
        let passes = full.div_ceil(2) + usize::from(self.queries.tail > 0);
        prefetcher.pace(sixteenths, passes * TILE / keys_at_once * self.queries.width / LANES);
        let mut vector = 0;
        while vector < full {
            vector += match full - vector {
                1 if S::MANY_REGISTERS => {
                    scoped!(s, self.score_vectors::<8, 1, LANES>(keys, vector, prefetcher, scores))
                }
                _ if S::MANY_REGISTERS => {
                    scoped!(s, self.score_vectors::<8, 2, LANES>(keys, vector, prefetcher, scores))
                }
                _ => scoped!(s, self.score_vectors::<4, 1, LANES>(keys, vector, prefetcher, scores)),
            };
        }
        match self.queries.tail.div_ceil(QUERY_STEP) {
            0 => {}
            1 if SHORT && S::MANY_REGISTERS => scoped!(s, self.score_tail::<8, 1>(keys, prefetcher, scores)),
            2 if SHORT && S::MANY_REGISTERS => scoped!(s, self.score_tail::<8, 2>(keys, prefetcher, scores)),
            3 if SHORT && S::MANY_REGISTERS => scoped!(s, self.score_tail::<8, 3>(keys, prefetcher, scores)),
            _ if SHORT && S::MANY_REGISTERS => scoped!(s, self.score_tail::<4, 5>(keys, prefetcher, scores)),
            1 if SHORT => scoped!(s, self.score_tail::<4, 1>(keys, prefetcher, scores)),
            _ if SHORT => scoped!(s, self.score_tail::<2, 2>(keys, prefetcher, scores)),
            1 => drop(scoped!(s, self.score_vectors::<8, 1, QUERY_STEP>(keys, full, prefetcher, scores))),
            _ => drop(scoped!(
                s,
                self.score_vectors::<8, 1, { 2 * QUERY_STEP }>(keys, full, prefetcher, scores)
            )),
        }
    }

    /// Scores the tail with four lanes for each query, which costs a sum across them but wastes none.
    #[inline(always)]
    fn score_tail<const K: usize, const V: usize>(
        &self,
        keys: &KvTile,
        prefetcher: &mut Prefetcher,
        scores: &mut [Vector],
    ) {
        let s = self.s;
        let lines = self.queries.width / LANES;
        let queries = &self.queries.tail_words.as_chunks::<V>().0.as_chunks::<4>().0[..lines];
        let scores = &mut scores[self.queries.full_vectors() * TILE..][..V.div_ceil(4) * TILE];
        for group in 0..TILE / K {
            let rows = keys.lines::<K>(group * K, 0, lines);
            let mut sums = [[s.splat_bits(0); V]; K];
            for line in 0..lines {
                prefetcher.step(s);
                unrolled!(part in 4, if S::MANY_REGISTERS, {
                    for k in 0..K {
                        let key = s.splat_four(rows[k][line].as_chunks::<4>().0[part]);
                        for v in 0..V {
                            sums[k][v] = s.dot_shorts(sums[k][v], cast(queries[line][part][v]), key);
                        }
                    }
                });
            }
            for k in 0..K {
                let mut totals = [[[0; 4]; 4]; 2];
                for v in 0..V {
                    totals[v / 4][v % 4] = s.sum_fours(sums[k][v]);
                }
                for vector in 0..V.div_ceil(4) {
                    scores[vector * TILE + group * K + k] = cast(s.to_floats(cast(totals[vector])));
                }
            }
        }
    }

    /// `K` keys at a time against `V` vectors of queries, and returns `V`. Only the first `USED` lanes are
    /// kept, so the registers that hold the others are never computed.
    #[inline(always)]
    fn score_vectors<const K: usize, const V: usize, const USED: usize>(
        &self,
        keys: &KvTile,
        first: usize,
        prefetcher: &mut Prefetcher,
        scores: &mut [Vector],
    ) -> usize {
        let s = self.s;
        let lines = self.queries.width / LANES;
        let mut queries: [&[[Vector; LANES]]; V] = [&[]; V];
        for v in 0..V {
            queries[v] = &self.queries.words.as_chunks().0[(first + v) * lines..][..lines];
        }
        for group in 0..TILE / K {
            let rows = keys.lines::<K>(group * K, 0, lines);
            let mut sums = [[s.splat_bits(0); V]; K];
            for line in 0..lines {
                prefetcher.step(s);
                unrolled!(word in LANES, if SHORT && S::MANY_REGISTERS, {
                    let mut vectors = [s.splat_bits(0); V];
                    for v in 0..V {
                        vectors[v] = cast(queries[v][line][word]);
                    }
                    for k in 0..K {
                        let key = s.splat_bits(rows[k][line][word]);
                        for v in 0..V {
                            sums[k][v] = multiply_add::<S, SHORT>(s, sums[k][v], vectors[v], key);
                        }
                    }
                });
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
