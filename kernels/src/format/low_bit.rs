//! The plain meaning of the types of one to three bits: IQ1, IQ2, IQ3 and the ternary TQ.
//!
//! A block has 256 weights. Each function here gives its `run`-th eight, for `run` below 32. Four runs make a
//! group. The tests hold all of them to ggml's own expansion, bit for bit.

use half::f16;

use super::codebooks;

/// The offset that IQ1 adds to a run's weights, or takes from them.
const IQ1_DELTA: f32 = 0.125;

type WeightRun = [f32; 8];

/// The values of whole blocks.
pub fn expand<'a>(
    blocks: impl Iterator<Item = &'a [u8]>,
    read: impl Fn(&[u8], usize) -> WeightRun,
) -> Vec<f32> {
    let mut values = Vec::with_capacity(blocks.size_hint().0 * 256);
    for block in blocks {
        for run in 0..32 {
            values.extend(read(block, run));
        }
    }
    values
}

/// An f16, 32 low bytes of indices, and 16 bits for each group: four times three high bits, a scale, a sign.
pub fn iq1_s(block: &[u8], run: usize) -> WeightRun {
    let extra = field(block, 34, 16, run / 4);
    let index = usize::from(block[2 + run]) | (extra >> (3 * (run % 4)) & 7) << 8;
    shifted(index, extra >> 15, half(block, 0) * odd(extra >> 12 & 7))
}

/// 32 low bytes of indices, and a nibble for each run: three high bits and a sign. Then four times 16 bits:
/// the three-bit scales of four half groups, and a nibble of the block's f16.
pub fn iq1_m(block: &[u8], run: usize) -> WeightRun {
    let extra = field(block, 32, 4, run);
    let index = usize::from(block[run]) | (extra & 7) << 8;
    let bits: usize = (0..4).map(|nibble| field(block, 48, 16, nibble) >> 12 << (4 * nibble)).sum();
    let scale = field(block, 48, 16, run / 8) >> (3 * (run / 2 % 4)) & 7;
    shifted(index, extra >> 3, f16::from_bits(bits as u16).to_f32() * odd(scale))
}

/// An f16, and for each group four indices and a word: four times seven signs, and a scale.
pub fn iq2_xxs(block: &[u8], run: usize) -> WeightRun {
    let group = &block[2 + 8 * (run / 4)..];
    let extra = field(group, 4, 32, 0);
    let weights = codebooks::IQ2_XXS.weights(group[run % 4].into());
    signed(weights, with_parity(extra >> (7 * (run % 4))), half(block, 0) * odd(extra >> 28) / 8.0)
}

/// An f16, 16 bits for each run (an index of nine, and seven signs), and a nibble of scale for each half group.
pub fn iq2_xs(block: &[u8], run: usize) -> WeightRun {
    let code = field(block, 2, 16, run);
    let scale = half(block, 0) * odd(field(block, 66, 4, run / 2)) / 8.0;
    signed(codebooks::IQ2_XS.weights(code & 511), with_parity(code >> 9), scale)
}

/// An f16, 32 low bytes of indices, 32 bytes of signs, two high bits for each index, and a nibble of scale for
/// each half group.
pub fn iq2_s(block: &[u8], run: usize) -> WeightRun {
    let index = usize::from(block[2 + run]) | field(block, 66, 2, run) << 8;
    let scale = half(block, 0) * odd(field(block, 74, 4, run / 2)) / 8.0;
    signed(codebooks::IQ2_S.weights(index), block[34 + run], scale)
}

/// An f16, 64 indices of four weights each, and a word for each group: four times seven signs, and a scale.
pub fn iq3_xxs(block: &[u8], run: usize) -> WeightRun {
    let extra = field(block, 66, 32, run / 4);
    let weights = [2 * run, 2 * run + 1].map(|quad| codebooks::IQ3_XXS.weights(block[2 + quad].into()));
    let scale = half(block, 0) * odd(extra >> 28) / 4.0;
    signed(bytemuck::cast(weights), with_parity(extra >> (7 * (run % 4))), scale)
}

/// An f16, 64 low bytes of indices, a high bit for each, 32 bytes of signs, and a nibble of scale for each group.
pub fn iq3_s(block: &[u8], run: usize) -> WeightRun {
    let index = |quad: usize| usize::from(block[2 + quad]) | field(block, 66, 1, quad) << 8;
    let weights = [2 * run, 2 * run + 1].map(|quad| codebooks::IQ3_S.weights(index(quad)));
    signed(bytemuck::cast(weights), block[74 + run], half(block, 0) * odd(field(block, 106, 4, run / 4)))
}

/// 52 bytes that are fractions of 256 with up to five ternary digits, and an f16.
pub fn tq1_0(block: &[u8], run: usize) -> WeightRun {
    let scale = half(block, 52);
    std::array::from_fn(|index_in_run| {
        let (byte, power) = tq1_0_position(8 * run + index_in_run);
        let digit = (u16::from(block[byte].wrapping_mul(power)) * 3) >> 8;
        scale * (f32::from(digit) - 1.0)
    })
}

/// The byte that has a column's digit, and the power of three that brings that digit to the front.
#[inline(always)]
pub fn tq1_0_position(column: usize) -> (usize, u8) {
    let (byte, digit) = match column {
        ..160 => (column % 32, column / 32),
        160..240 => (32 + column % 16, (column - 160) / 16),
        _ => (48 + column % 4, column / 4 % 4),
    };
    (byte, [1, 3, 9, 27, 81][digit])
}

/// 64 bytes of two-bit codes, of which 32 hold four groups, and an f16.
pub fn tq2_0(block: &[u8], run: usize) -> WeightRun {
    let scale = half(block, 64);
    let bytes = &block[32 * (run / 16) + 8 * (run % 4)..];
    std::array::from_fn(|index_in_run| {
        scale * (f32::from(bytes[index_in_run] >> (2 * (run / 4 % 4)) & 3) - 1.0)
    })
}

/// The `index`-th field of `bits` bits, a power of two, counting from the lowest bit of byte `offset`.
fn field(block: &[u8], offset: usize, bits: usize, index: usize) -> usize {
    let bytes = &block[offset + bits * index / 8..][..bits.div_ceil(8)];
    let value = bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
    (value >> (bits * index % 8) & ((1 << bits) - 1)) as usize
}

fn half(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

/// Small scales stand for the odd numbers.
fn odd(scale: usize) -> f32 {
    (2 * scale + 1) as f32
}

/// The low seven bits, and an eighth that makes the count of ones even.
fn with_parity(bits: usize) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8 & 1) << 7
}

fn signed(weights: [i8; 8], signs: u8, scale: f32) -> WeightRun {
    std::array::from_fn(|index_in_run| {
        let value = scale * f32::from(weights[index_in_run]);
        if signs >> index_in_run & 1 == 0 { value } else { -value }
    })
}

fn shifted(index: usize, sign: usize, scale: f32) -> WeightRun {
    let delta = if sign == 0 { IQ1_DELTA } else { -IQ1_DELTA };
    codebooks::IQ1_S.weights(index).map(|weight| scale * (f32::from(weight) + delta))
}
