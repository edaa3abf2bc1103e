//! One band of low-bit weights times some tokens.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::readers::{self, LowBit};
use super::runs::ZERO;
use crate::cpu::matmul::activations::Activations;
use crate::cpu::matmul::dots::add_group;
use crate::cpu::matmul::expanded;
use crate::cpu::matmul::panels::{BAND, PREFETCH, PanelBlock};
use crate::cpu::matmul::quant;
use crate::cpu::simd::{CACHE_LINE, Isa, LANES, Simd, with_simd};
use crate::format::Format;

/// Groups in a block.
const GROUPS: usize = 8;

type LowBitExpanded<const PARTS: usize> = quant::Expanded<7, { ZERO as u32 }, false, PARTS>;

/// Sets `out[i]` to the band's rows times row `tokens[i]` of `x`.
pub fn multiply(
    isa: Isa,
    format: Format,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) {
    let product = match format {
        Format::IQ1_S => product::<readers::Iq1S, 1>,
        Format::IQ1_M => product::<readers::Iq1M, 2>,
        Format::IQ2_XXS => product::<readers::Iq2Xxs, 1>,
        Format::IQ2_XS => product::<readers::Iq2Xs, 2>,
        Format::IQ2_S => product::<readers::Iq2S, 2>,
        Format::IQ3_XXS => product::<readers::Iq3Xxs, 1>,
        Format::IQ3_S => product::<readers::Iq3S, 1>,
        Format::TQ1_0 => product::<readers::Tq1, 1>,
        Format::TQ2_0 => product::<readers::Tq2, 1>,
        _ => unreachable!("{format} is not a low-bit format"),
    };
    product(isa, band, x, tokens, out);
}

fn product<B: LowBit<PARTS>, const PARTS: usize>(
    isa: Isa,
    band: &[u8],
    x: &Activations,
    tokens: &[u32],
    out: &mut [[f32; BAND]],
) {
    if let &[token] = tokens {
        return with_simd!(isa, s => for (half, panel) in band.chunks_exact(band.len() / 2).enumerate() {
            out[0].as_chunks_mut::<LANES>().0[half] = cast(one_token::<_, B, PARTS>(s, panel, x, token));
        });
    }
    let expand = |out: &mut [_]| with_simd!(isa, s => expand::<_, B, PARTS>(s, band, cast_slice_mut(out)));
    expanded::multiply::<LowBitExpanded<PARTS>>(isa, band, &expand, x, tokens, out);
}

/// Does the arithmetic of [`expanded::multiply`], so that a token has the same result in any company.
#[inline(always)]
fn one_token<S: Simd, B: LowBit<PARTS>, const PARTS: usize>(
    s: S,
    panel: &[u8],
    x: &Activations,
    token: u32,
) -> S::Floats {
    let mut sums = [[s.splat(0.0)]];
    let inputs = x.groups(token as usize).as_chunks::<GROUPS>().0;
    for (block, inputs) in panel.chunks_exact(LANES * B::BYTES).zip(inputs) {
        for group in 0..GROUPS {
            let mut vectors = [s.splat_bits(0); 10];
            read::<S, B, PARTS>(PanelBlock(s, block), group, &mut vectors);
            let fields = [PanelBlock(s, cast_slice(&vectors))];
            add_group::<S, LowBitExpanded<PARTS>, 1, 1>(fields, 0, [&inputs[group]], &mut sums);
        }
    }
    sums[0][0]
}

#[inline(always)]
fn expand<S: Simd, B: LowBit<PARTS>, const PARTS: usize>(s: S, band: &[u8], out: &mut [S::Ints]) {
    let mut groups = out.chunks_exact_mut(8 + PARTS);
    for block in band.chunks_exact(LANES * B::BYTES) {
        for (group, out) in (0..GROUPS).zip(&mut groups) {
            read::<S, B, PARTS>(PanelBlock(s, block), group, out);
        }
    }
}

/// Writes a group in the form of [`LowBitExpanded`].
#[inline(always)]
fn read<S: Simd, B: LowBit<PARTS>, const PARTS: usize>(
    block: PanelBlock<S>,
    group: usize,
    out: &mut [S::Ints],
) {
    let share = LANES * B::BYTES / GROUPS;
    for line in 0..share.div_ceil(CACHE_LINE) {
        block.0.prefetch(block.1.as_ptr().wrapping_add(PREFETCH + group * share + line * CACHE_LINE));
    }
    out[..8].copy_from_slice(&B::codes(block, group));
    for part in 0..PARTS {
        out[8 + part] = cast(B::scale(block, group * PARTS + part));
    }
}
