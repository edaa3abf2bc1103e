//! Attention's first product: a tile of keys times a block's queries.
//!
//! A score is the same in whichever lane its query is: integer sums are exact, and f32 sums always run
//! from the first word to the last.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Zeroable, cast, zeroed_vec};

use super::prefetch::Prefetcher;
use super::problem::{QUERY_STEP, TILE};
use super::queries::Queries;
use super::tile::KvTile;
use super::word::{PAIR_DISTANCE, Word, is_unrolled, words_at_once};
use crate::cpu::simd::{LANES, Simd, Vector, scoped, unrolled};
use crate::options::KvDtype;

pub struct Scorer<'a, S, W> {
    s: S,
    queries: &'a Queries,
    /// `[part][vector]`, for the last tile.
    sums: Vec<[Vector; TILE]>,
    /// `[part]`
    key_scales: Vec<[f32; TILE]>,
    word: PhantomData<W>,
}

impl<'a, S: Simd, W: Word> Scorer<'a, S, W> {
    #[inline(always)]
    pub fn new(s: S, queries: &'a Queries) -> Self {
        let parts = queries.parts.len();
        let sums = zeroed_vec(parts * queries.vectors());
        Self { s, queries, sums, key_scales: zeroed_vec(parts), word: PhantomData }
    }

    /// Multiplies a tile. Meanwhile, `sixteenths` of a tile are fetched.
    #[inline(always)]
    pub fn multiply(&mut self, keys: &KvTile, prefetcher: &mut Prefetcher, sixteenths: usize) {
        let Self { s, queries, .. } = *self;
        let keys_at_once = if S::MANY_REGISTERS && queries.tail <= LANES { 8 } else { 4 };
        let passes = queries.full_vectors().div_ceil(2) + usize::from(queries.tail > 0);
        prefetcher.pace(sixteenths, passes * TILE / keys_at_once * queries.width / LANES);
        for (index, sums) in self.sums.chunks_exact_mut(queries.vectors()).enumerate() {
            let lines = queries.parts[index].lines.clone();
            PartProduct::<S, W> { s, queries, keys, lines, word: PhantomData }.run(prefetcher, sums);
            self.key_scales[index] = keys.scales(index);
        }
    }

    /// The last tile's scores for one vector of queries, in units of log 2.
    #[inline(always)]
    pub fn scores(&self, vector: usize, scores: &mut [S::Floats; TILE]) {
        let s = self.s;
        for (index, part) in self.queries.parts.iter().enumerate() {
            let sums = &self.sums[index * self.queries.vectors() + vector];
            let key_scales = &self.key_scales[index];
            let query_scales = cast(part.scales[vector]);
            let correction = cast(part.corrections[vector]);
            for key in 0..TILE {
                let mut sum = cast(sums[key]);
                if W::DTYPE == KvDtype::Q8 {
                    sum = s.add_ints(sum, correction);
                }
                let score = s.mul(W::to_floats(s, sum), s.mul(query_scales, s.splat(key_scales[key])));
                scores[key] =
                    if W::DTYPE == KvDtype::Q8 && index > 0 { s.add(scores[key], score) } else { score };
            }
        }
    }
}

/// The sums over one part of the rows.
struct PartProduct<'a, S, W> {
    s: S,
    queries: &'a Queries,
    keys: &'a KvTile<'a>,
    lines: Range<usize>,
    word: PhantomData<W>,
}

impl<S: Simd, W: Word> PartProduct<'_, S, W> {
    const AT_ONCE: usize = words_at_once::<S, W>();
    const IS_INTEGER: bool = W::VALUES > 1;

    #[inline(always)]
    fn run(&self, prefetcher: &mut Prefetcher, out: &mut [[Vector; TILE]]) {
        let s = self.s;
        let full = self.queries.full_vectors();
        let mut first = 0;
        while first < full {
            first += match full - first {
                _ if const { !S::MANY_REGISTERS } => {
                    scoped!(s, self.vectors::<4, 1, LANES>(first, prefetcher, out))
                }
                1 => scoped!(s, self.vectors::<8, 1, LANES>(first, prefetcher, out)),
                _ => scoped!(s, self.vectors::<8, 2, LANES>(first, prefetcher, out)),
            };
        }
        match self.queries.tail.div_ceil(QUERY_STEP) {
            0 => {}
            1 if const { !Self::IS_INTEGER } => {
                _ = scoped!(s, self.vectors::<8, 1, QUERY_STEP>(full, prefetcher, out))
            }
            _ if const { !Self::IS_INTEGER } => {
                scoped!(s, self.vectors::<8, 1, { 2 * QUERY_STEP }>(full, prefetcher, out));
            }
            1 if const { !S::MANY_REGISTERS } => scoped!(s, self.tail::<4, 1>(prefetcher, out)),
            _ if const { !S::MANY_REGISTERS } => scoped!(s, self.tail::<2, 2>(prefetcher, out)),
            1 => scoped!(s, self.tail::<8, 1>(prefetcher, out)),
            2 => scoped!(s, self.tail::<8, 2>(prefetcher, out)),
            3 => scoped!(s, self.tail::<8, 3>(prefetcher, out)),
            _ => scoped!(s, self.tail::<4, 5>(prefetcher, out)),
        }
    }

    /// Multiplies the tail with four lanes for each query, which costs a sum across them but wastes none.
    #[inline(always)]
    fn tail<const K: usize, const V: usize>(&self, prefetcher: &mut Prefetcher, out: &mut [[Vector; TILE]]) {
        let s = self.s;
        let queries = &self.queries.tail_words.as_chunks::<V>().0.as_chunks::<4>().0[self.lines.clone()];
        let out = &mut out[self.queries.full_vectors()..][..V.div_ceil(4)];
        for group in 0..TILE / K {
            let rows = self.keys.lines::<K>(group * K, self.lines.start, queries.len());
            let mut sums: [[S::Ints; V]; K] = Zeroable::zeroed();
            for line in 0..queries.len() {
                prefetcher.step(s);
                unrolled!(step in 4 / Self::AT_ONCE, if is_unrolled::<S, W>(), {
                    let one = step * Self::AT_ONCE;
                    let other = one + Self::AT_ONCE - 1;
                    let mut vectors: [[S::Ints; 2]; V] = Zeroable::zeroed();
                    for v in 0..V {
                        vectors[v] = [cast(queries[line][one][v]), cast(queries[line][other][v])];
                    }
                    for k in 0..K {
                        let fours = rows[k][line].as_chunks::<PAIR_DISTANCE>().0;
                        let key = [s.splat_four(fours[one]), s.splat_four(fours[other])];
                        for v in 0..V {
                            sums[k][v] = W::multiply_add(s, sums[k][v], key, vectors[v]);
                        }
                    }
                });
            }
            for k in 0..K {
                let mut vectors: [[S::Ints; 4]; 2] = Zeroable::zeroed();
                for v in 0..V {
                    vectors[v / 4][v % 4] = sums[k][v];
                }
                for vector in 0..V.div_ceil(4) {
                    out[vector][group * K + k] = cast(s.sum_fours(vectors[vector]));
                }
            }
        }
    }

    /// `K` keys at a time against `V` vectors of queries, and returns `V`. Only the first `USED` lanes are
    /// kept, so the registers that hold the others are never computed.
    #[inline(always)]
    fn vectors<const K: usize, const V: usize, const USED: usize>(
        &self,
        first: usize,
        prefetcher: &mut Prefetcher,
        out: &mut [[Vector; TILE]],
    ) -> usize {
        let s = self.s;
        let lines = self.lines.len();
        let mut queries: [&[[Vector; LANES]]; V] = [&[]; V];
        for v in 0..V {
            let start = (first + v) * self.queries.width / LANES + self.lines.start;
            queries[v] = &self.queries.words.as_chunks().0[start..][..lines];
        }
        let out = &mut out[first..][..V];
        for group in 0..TILE / K {
            let rows = self.keys.lines::<K>(group * K, self.lines.start, lines);
            let mut sums: [[S::Ints; V]; K] = Zeroable::zeroed();
            for line in 0..lines {
                prefetcher.step(s);
                unrolled!(step in LANES / Self::AT_ONCE, if is_unrolled::<S, W>(), {
                    let one = step % PAIR_DISTANCE + step / PAIR_DISTANCE * PAIR_DISTANCE * Self::AT_ONCE;
                    let other = one + PAIR_DISTANCE * (Self::AT_ONCE - 1);
                    let mut vectors: [[S::Ints; 2]; V] = Zeroable::zeroed();
                    for v in 0..V {
                        vectors[v] = [cast(queries[v][line][one]), cast(queries[v][line][other])];
                    }
                    for k in 0..K {
                        let key = [s.splat_bits(rows[k][line][one]), s.splat_bits(rows[k][line][other])];
                        for v in 0..V {
                            sums[k][v] = W::multiply_add(s, sums[k][v], key, vectors[v]);
                        }
                    }
                });
            }
            for k in 0..K {
                for v in 0..V {
                    let lanes: Vector = cast(sums[k][v]);
                    out[v][group * K + k].0[..USED].copy_from_slice(&lanes.0[..USED]);
                }
            }
        }
        V
    }
}
