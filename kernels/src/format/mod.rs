//! The number formats that weights are stored in, and their plain, scalar meaning. A new format is defined
//! here, and gets a reader in `cpu` and one in `gpu/source/formats.h`.

mod codebook;
pub mod codebooks;
mod low_bit;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt;

use candle_core::quantized::GgmlDType;
use candle_core::{CpuStorage, Result, bail};
use half::{bf16, f16};

pub(crate) use codebook::Codebook;
pub(crate) use low_bit::tq1_0_position;

/// The values that IQ4_NL's and IQ4_XS's four-bit codes stand for.
pub(crate) const IQ4_VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of MXFP4's E2M1 codes, so that they are integers.
pub(crate) const FP4_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A row is a run of blocks. All but `Fp8` are laid out as in GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, reason = "the names that GGUF files go by")]
#[non_exhaustive]
pub enum Format {
    F32,
    F16,
    BF16,
    /// An f32 scale and 128 E4M3 values; a row's last block is padded.
    Fp8,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    TQ1_0,
    TQ2_0,
}

use Format::*;

impl Format {
    pub const ALL: [Self; 26] = [
        F32, F16, BF16, Fp8, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS,
        MXFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0,
    ];

    /// Values in one block.
    pub const fn block_len(self) -> usize {
        match self {
            F32 | F16 | BF16 => 1,
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL | MXFP4 => 32,
            Fp8 => 128,
            Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_XS => 256,
            IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | TQ1_0 | TQ2_0 => 256,
        }
    }

    /// A block's fields in order, as runs of (bytes in a field, number of fields). Integer codes
    /// count as four-byte words.
    pub(crate) const fn fields(self) -> &'static [(usize, usize)] {
        match self {
            F32 => &[(4, 1)],
            F16 | BF16 => &[(2, 1)],
            Fp8 => &[(4, 1), (1, 128)],
            Q4_0 | IQ4_NL => &[(2, 1), (4, 4)],
            Q4_1 => &[(2, 2), (4, 4)],
            Q5_0 => &[(2, 1), (4, 5)],
            Q5_1 => &[(2, 2), (4, 5)],
            Q8_0 => &[(2, 1), (4, 8)],
            Q2_K => &[(4, 20), (2, 2)],
            Q3_K => &[(4, 27), (2, 1)],
            Q4_K => &[(2, 2), (4, 35)],
            Q5_K => &[(2, 2), (4, 43)],
            Q6_K => &[(4, 52), (2, 1)],
            IQ4_XS => &[(2, 2), (4, 33)],
            MXFP4 => &[(1, 1), (4, 4)],
            IQ1_S => &[(2, 1), (4, 8), (2, 8)],
            IQ1_M => &[(4, 8), (2, 12)],
            IQ2_XXS => &[(2, 1), (4, 16)],
            IQ2_XS => &[(2, 1), (4, 18)],
            IQ2_S => &[(2, 1), (4, 20)],
            IQ3_XXS => &[(2, 1), (4, 24)],
            IQ3_S => &[(2, 1), (4, 27)],
            TQ1_0 => &[(4, 13), (2, 1)],
            TQ2_0 => &[(4, 16), (2, 1)],
        }
    }

    pub const fn block_bytes(self) -> usize {
        let fields = self.fields();
        let mut bytes = 0;
        let mut run = 0;
        while run < fields.len() {
            bytes += fields[run].0 * fields[run].1;
            run += 1;
        }
        bytes
    }

    pub const fn row_bytes(self, cols: usize) -> usize {
        cols.div_ceil(self.block_len()) * self.block_bytes()
    }

    /// Whether a row of this length can be stored.
    pub const fn fits(self, cols: usize) -> bool {
        matches!(self, Fp8) || cols.is_multiple_of(self.block_len())
    }

    /// Whether the values are scaled integers.
    pub const fn is_quantized(self) -> bool {
        !matches!(self, F32 | F16 | BF16 | Fp8)
    }

    /// Whether this is one of the codebook or ternary types, of one to three bits.
    pub const fn is_low_bit(self) -> bool {
        matches!(self, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | TQ1_0 | TQ2_0)
    }

    /// The table that the format's blocks index, with a byte for each weight: four in an entry for IQ3, else
    /// eight.
    pub fn codebook(self) -> Option<Vec<i8>> {
        Some(match self {
            IQ1_S | IQ1_M => codebooks::IQ1_S.expanded(),
            IQ2_XXS => codebooks::IQ2_XXS.expanded(),
            IQ2_XS => codebooks::IQ2_XS.expanded(),
            IQ2_S => codebooks::IQ2_S.expanded(),
            IQ3_XXS => codebooks::IQ3_XXS.expanded(),
            IQ3_S => codebooks::IQ3_S.expanded(),
            _ => return None,
        })
    }

    pub(crate) fn candle(self) -> Option<GgmlDType> {
        Some(match self {
            F32 => GgmlDType::F32,
            F16 => GgmlDType::F16,
            BF16 => GgmlDType::BF16,
            Q4_0 => GgmlDType::Q4_0,
            Q4_1 => GgmlDType::Q4_1,
            Q5_0 => GgmlDType::Q5_0,
            Q5_1 => GgmlDType::Q5_1,
            Q8_0 => GgmlDType::Q8_0,
            Q2_K => GgmlDType::Q2K,
            Q3_K => GgmlDType::Q3K,
            Q4_K => GgmlDType::Q4K,
            Q5_K => GgmlDType::Q5K,
            Q6_K => GgmlDType::Q6K,
            _ => return None,
        })
    }

    /// The values of whole blocks.
    pub(crate) fn decode(self, bytes: &[u8]) -> Result<Vec<f32>> {
        let blocks = bytes.chunks_exact(self.block_bytes());
        let half = |b: &[u8]| f16::from_le_bytes([b[0], b[1]]).to_f32();
        let single = |b: &[u8]| f32::from_le_bytes([b[0], b[1], b[2], b[3]]);
        Ok(match self {
            F32 => blocks.map(single).collect(),
            F16 => blocks.map(half).collect(),
            BF16 => blocks.map(|b| bf16::from_le_bytes([b[0], b[1]]).to_f32()).collect(),
            Fp8 => blocks.flat_map(|b| b[4..].iter().map(move |&code| single(b) * e4m3(code))).collect(),
            IQ4_NL => blocks.flat_map(|b| look_up(&b[2..], &IQ4_VALUES, half(b))).collect(),
            MXFP4 => blocks
                .flat_map(|b| look_up(&b[1..], &FP4_DOUBLED, (f32::from(b[0]) - 128.0).exp2()))
                .collect(),
            IQ4_XS => blocks
                .flat_map(|b| (0..8).map(move |group| (b, group)))
                .flat_map(|(b, group)| {
                    let low = b[4 + group / 2] >> (4 * (group % 2)) & 15;
                    let high = b[2 + group / 4] >> (2 * (group % 4)) & 3;
                    let scale = half(b) * (f32::from(low | high << 4) - 32.0);
                    look_up(&b[8 + 16 * group..][..16], &IQ4_VALUES, scale)
                })
                .collect(),
            IQ1_S => low_bit::expand(blocks, low_bit::iq1_s),
            IQ1_M => low_bit::expand(blocks, low_bit::iq1_m),
            IQ2_XXS => low_bit::expand(blocks, low_bit::iq2_xxs),
            IQ2_XS => low_bit::expand(blocks, low_bit::iq2_xs),
            IQ2_S => low_bit::expand(blocks, low_bit::iq2_s),
            IQ3_XXS => low_bit::expand(blocks, low_bit::iq3_xxs),
            IQ3_S => low_bit::expand(blocks, low_bit::iq3_s),
            TQ1_0 => low_bit::expand(blocks, low_bit::tq1_0),
            TQ2_0 => low_bit::expand(blocks, low_bit::tq2_0),
            _ => {
                let dtype = self.candle().expect("the formats that candle lacks are handled above");
                match dtype.from_data(Cow::Borrowed(bytes)).dequantize(blocks.len() * self.block_len())? {
                    CpuStorage::F32(values) => values,
                    _ => bail!("candle expanded {self} to something other than f32"),
                }
            }
        })
    }

    /// Rounds whole blocks of values to this format.
    pub(crate) fn encode(self, values: &[f32]) -> Result<Vec<u8>> {
        use candle_core::{Device, Tensor, quantized::QTensor};
        let Some(dtype) = self.candle() else { bail!("weights cannot be converted to {self}") };
        Ok(QTensor::quantize(&Tensor::new(values, &Device::Cpu)?, dtype)?.data()?.into_owned())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Scales each nibble's entry in `table`: all low nibbles, then all high ones.
fn look_up<'a>(codes: &'a [u8], table: &'a [i8; 16], scale: f32) -> impl Iterator<Item = f32> + 'a {
    let nibbles = codes.iter().map(|byte| byte & 15).chain(codes.iter().map(|byte| byte >> 4));
    nibbles.map(move |code| scale * f32::from(table[usize::from(code)]))
}

fn e4m3(code: u8) -> f32 {
    // An f16 with the same bits in its exponent and mantissa is 256 times smaller.
    let bits = u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7;
    f16::from_bits(bits).to_f32() * 256.0
}
