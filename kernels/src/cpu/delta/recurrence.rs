//! Takes one strip of one head's state through a run of tokens, while it stays in the first-level cache.
//!
//! A token needs two passes over the strip: one to decay it and recall the key, and one to write and answer the
//! query. A token's second pass and the next token's first are done as one.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::inputs::{key_record_len, value_record_len};
use crate::cpu::simd::{LANES, Simd, Vector};
use crate::cpu::vectors::padded;
use crate::spec::{DeltaRule, STRIP};

const VECTORS: usize = STRIP / LANES;

/// One key channel of a strip, padded with zeros.
pub type StateRow = [Vector; VECTORS];
type Columns<S> = [<S as Simd>::Floats; VECTORS];

pub fn load(rows: &mut [StateRow], stored: &[f32]) {
    let width = stored.len() / rows.len();
    if width == STRIP {
        return cast_slice_mut(rows).copy_from_slice(stored);
    }
    for (row, stored) in rows.iter_mut().zip(stored.chunks_exact(width)) {
        *row = cast(padded::<STRIP>(stored));
    }
}

pub fn store(rows: &[StateRow], stored: &mut [f32]) {
    let width = stored.len() / rows.len();
    if width == STRIP {
        return copy_past_caches(cast_slice(rows), stored);
    }
    for (row, stored) in rows.iter().zip(stored.chunks_exact_mut(width)) {
        stored.copy_from_slice(&cast_slice(row)[..width]);
    }
}

/// A saved state has left the caches by the time that it is read. An ordinary store would first fetch what it
/// overwrites, which is half as much traffic again for a decode.
#[cfg(target_arch = "x86_64")]
fn copy_past_caches(from: &[f32], to: &mut [f32]) {
    use std::arch::x86_64::{__m128, _mm_sfence, _mm_stream_ps};

    let Ok(quads) = bytemuck::try_cast_slice_mut::<_, __m128>(to) else { return to.copy_from_slice(from) };
    // SAFETY: every x86-64 CPU has SSE, each quad is ours and aligned, and the fence completes the stores before
    // anything else can touch them.
    unsafe {
        for (quad, values) in quads.iter_mut().zip(from.as_chunks::<4>().0) {
            _mm_stream_ps(std::ptr::from_mut(quad).cast(), cast(*values));
        }
        _mm_sfence();
    }
}

/// Arm's cores do this by themselves for a run of whole lines.
#[cfg(not(target_arch = "x86_64"))]
fn copy_past_caches(from: &[f32], to: &mut [f32]) {
    to.copy_from_slice(from);
}

/// One head's records for all tokens of the step, and the columns of the strip.
pub struct Strip<'a> {
    pub rule: &'a DeltaRule,
    pub key_records: &'a [f32],
    pub value_records: &'a [f32],
    pub columns: Range<usize>,
    /// The stored strip that this thread is likely to need next, or an empty one.
    pub next: &'a [f32],
}

#[derive(Clone, Copy)]
struct TokenRecord<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decays: &'a [f32],
    beta: f32,
}

impl Strip<'_> {
    /// Takes `rows` through these tokens of the step, and gives `answer` each token with its `Sᵀ q`.
    #[inline(always)]
    pub fn advance<S: Simd, const PER_CHANNEL: bool>(
        &self,
        s: S,
        rows: &mut [StateRow],
        tokens: Range<usize>,
        answer: impl Fn(usize, [f32; STRIP]),
    ) {
        let mut token = self.token(tokens.start);
        let unused = [s.splat(0.0); VECTORS];
        let (_, mut recalled) = self.pass::<S, PER_CHANNEL, false, true>(s, rows, token, unused, token);
        for index in tokens.start..tokens.end - 1 {
            let next = self.token(index + 1);
            let output;
            (output, recalled) = self.pass::<S, PER_CHANNEL, true, true>(s, rows, token, recalled, next);
            answer(index, cast(output));
            token = next;
        }
        let (output, _) = self.pass::<S, PER_CHANNEL, true, false>(s, rows, token, recalled, token);
        answer(tokens.end - 1, cast(output));
    }

    #[inline(always)]
    fn token(&self, index: usize) -> TokenRecord<'_> {
        let shape = self.rule.shape;
        let key_len = key_record_len(self.rule);
        let value_len = value_record_len(self.rule);
        let (query, key) = self.key_records[index * key_len..][..key_len].split_at(shape.key_width);
        let record = &self.value_records[index * value_len..][..value_len];
        let decays = &record[shape.value_width..value_len - 1];
        TokenRecord { query, key, value: &record[self.columns.clone()], decays, beta: record[value_len - 1] }
    }

    /// With `FINISHES`, writes `token`, whose key has `recalled` this, and gives the answer to its query. With
    /// `STARTS`, then decays the state for `next`, and gives what that token's key recalls.
    #[inline(always)]
    fn pass<S: Simd, const PER_CHANNEL: bool, const FINISHES: bool, const STARTS: bool>(
        &self,
        s: S,
        rows: &mut [StateRow],
        token: TokenRecord,
        recalled: Columns<S>,
        next: TokenRecord,
    ) -> (Columns<S>, Columns<S>) {
        let mut update: Columns<S> = cast(padded::<STRIP>(token.value));
        for vector in 0..VECTORS {
            update[vector] = s.mul(s.sub(update[vector], recalled[vector]), s.splat(token.beta));
        }
        let count = rows.len();
        let query = &token.query[..count];
        let key = &token.key[..count];
        let next_key = &next.key[..count];
        let decays = &next.decays[..if PER_CHANNEL { count } else { 1 }];
        let mut output = [s.splat(0.0); VECTORS];
        let mut recalled = [s.splat(0.0); VECTORS];
        for channel in 0..count {
            // A decode waits for memory, so its two passes each ask for half of the next strip.
            if FINISHES != STARTS {
                let line = if STARTS { channel } else { count + channel };
                s.prefetch(self.next.as_ptr().wrapping_add(line * LANES).cast());
            }
            let mut row: Columns<S> = cast(rows[channel]);
            for vector in 0..VECTORS {
                if FINISHES {
                    row[vector] = s.mul_add(s.splat(key[channel]), update[vector], row[vector]);
                    output[vector] = s.mul_add(s.splat(query[channel]), row[vector], output[vector]);
                }
                if STARTS {
                    row[vector] = s.mul(row[vector], s.splat(decays[if PER_CHANNEL { channel } else { 0 }]));
                    recalled[vector] = s.mul_add(s.splat(next_key[channel]), row[vector], recalled[vector]);
                }
            }
            rows[channel] = cast(row);
        }
        (output, recalled)
    }
}
