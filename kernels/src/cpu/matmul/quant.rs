//! What the kernels need to know of a quantised format.
//!
//! In all of them a weight is `scale * (code - ZERO) + offset`. A *group* is 32 columns, which share
//! one activation scale, and a *quad* is four columns, which one lane multiplies at once.

use bytemuck::cast;

use super::activations::GROUP;
use super::panels::PanelBlock;
use crate::cpu::simd::Simd;

/// One format's blocks.
pub trait Quant {
    /// The same weights once they are unpacked.
    type Expanded: Quant;

    /// The bytes of one row's block, and the groups in it.
    const BYTES: usize;
    const GROUPS: usize;
    /// Bits in a code. Eight-bit codes are signed, or 128 higher where the multiplier takes them as unsigned.
    const BITS: u32;
    /// The zero point, which is zero or a power of two.
    const ZERO: u32 = 0;
    const HAS_OFFSET: bool = false;
    /// Scales in a group: one, or one for each half.
    const PARTS: usize = 1;

    fn codes<S: Simd>(block: PanelBlock<S>, group: usize, quad: usize) -> S::Ints;

    /// `part` counts from the start of the block.
    #[inline(always)]
    fn scale<S: Simd>(block: PanelBlock<S>, _part: usize) -> S::Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn offset<S: Simd>(block: PanelBlock<S>, _part: usize) -> S::Floats {
        block.f16(2)
    }
}

/// A group of one panel once it is read: eight quads of codes, each part's scale, and each part's offset if any.
pub struct Expanded<const BITS: u32, const ZERO: u32, const HAS_OFFSET: bool, const PARTS: usize>;

impl<const BITS: u32, const ZERO: u32, const HAS_OFFSET: bool, const PARTS: usize> Quant
    for Expanded<BITS, ZERO, HAS_OFFSET, PARTS>
{
    type Expanded = Self;

    const BYTES: usize = GROUP + 4 * PARTS * (1 + HAS_OFFSET as usize);
    const GROUPS: usize = 1;
    const BITS: u32 = BITS;
    const ZERO: u32 = ZERO;
    const HAS_OFFSET: bool = HAS_OFFSET;
    const PARTS: usize = PARTS;

    #[inline(always)]
    fn codes<S: Simd>(block: PanelBlock<S>, _group: usize, quad: usize) -> S::Ints {
        block.word(4 * quad)
    }

    #[inline(always)]
    fn scale<S: Simd>(block: PanelBlock<S>, part: usize) -> S::Floats {
        cast(block.word(GROUP + 4 * part))
    }

    #[inline(always)]
    fn offset<S: Simd>(block: PanelBlock<S>, part: usize) -> S::Floats {
        cast(block.word(GROUP + 4 * (PARTS + part)))
    }
}
