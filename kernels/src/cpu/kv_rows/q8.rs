//! Eight-bit rows, as they are in memory and on disk.
//!
//! A row is a version word, a code for each of its padded values, and a trailer of a byte for every 16 codes, rounded
//! up to whole words.
//!
//! - In version 2 the values are [rotated](super::hadamard), and each is `scale * (code - 128)`. The trailer begins
//!   with the f32 scale of each of the row's [`parts`].
//! - Version 1 has an f32 scale in place of the version word, and signed codes. Each byte of its trailer is a further
//!   factor for 16 codes, which is too few for an integer dot product. Such rows are upgraded as they are read.

use std::ops::Range;

use bytemuck::pod_read_unaligned;

use super::hadamard::rotate;
use crate::cpu::vectors::{largest, nearest};

/// What is added to each code. Most multipliers take one unsigned side.
pub const CODE_BIAS: u8 = 128;
/// A NaN, which no row of version 1 has for its scale.
const VERSION_2: [u8; 4] = 0x7fc0_0002u32.to_ne_bytes();
const CODES_PER_FACTOR: usize = 16;
/// A row of up to this many values is one part.
const SHORTEST_PART: usize = 64;

pub fn row_bytes(padded: usize) -> usize {
    4 + padded + (padded / CODES_PER_FACTOR).next_multiple_of(4)
}

/// The runs of values that share a scale: the first power of two, and any others.
///
/// That parts a latent of 512 values from its 64 positional ones, which can be far larger.
#[inline(always)]
pub fn parts(padded: usize) -> impl Iterator<Item = Range<usize>> {
    let split = SHORTEST_PART.max(1 << padded.ilog2()).min(padded);
    [0..split, split..padded].into_iter().filter(|part| !part.is_empty())
}

/// Leaves the padded `values` rotated.
#[inline(always)]
pub fn encode(values: &mut [f32], row: &mut [u8]) {
    rotate(values);
    let (version, row) = row.split_at_mut(4);
    let (codes, trailer) = row.split_at_mut(values.len());
    version.copy_from_slice(&VERSION_2);
    trailer.fill(0);
    for (part, stored_scale) in parts(values.len()).zip(trailer.as_chunks_mut().0) {
        let scale = largest(&values[part.clone()]) / 127.0;
        let inverse = 1.0 / scale.max(f32::MIN_POSITIVE);
        for (code, value) in codes[part.clone()].iter_mut().zip(&values[part]) {
            *code = nearest(value * inverse) as u8 ^ CODE_BIAS;
        }
        *stored_scale = scale.to_ne_bytes();
    }
}

pub fn decode(row: &[u8], values: &mut [f32]) {
    let (codes, trailer) = row[4..].split_at(values.len());
    for (part, &scale) in parts(values.len()).zip(trailer.as_chunks().0) {
        for (value, code) in values[part.clone()].iter_mut().zip(&codes[part]) {
            *value = f32::from_ne_bytes(scale) * f32::from((code ^ CODE_BIAS) as i8);
        }
    }
    rotate(values);
}

/// Brings a stored row to version 2. `values` is scratch space for a padded row.
pub fn upgrade(row: &mut [u8], values: &mut [f32]) {
    if row.starts_with(&VERSION_2) {
        return;
    }
    let scale: f32 = pod_read_unaligned(&row[..4]);
    let (codes, factors) = row[4..].split_at(values.len());
    for (index, (value, &code)) in values.iter_mut().zip(codes).enumerate() {
        *value = scale * f32::from(factors[index / CODES_PER_FACTOR]) * f32::from(code as i8);
    }
    encode(values, row);
}
