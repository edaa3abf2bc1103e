//! The tensor-core instructions: `mma`, and the loads that feed it.
//!
//! A register of a matrix is a tile of 8 rows by 4 words, with lane `l` holding word `l % 4` of row `l / 4`.
//! The tiles of A go down and then across; those of B, whose rows are the product's columns, go across.

use std::hint::black_box;

use super::convert::TF32_BITS;
use crate::decode::statement::{Statement, parse_space};
use crate::execute::Flow;
use crate::execute::action::{Action, action};
use crate::execute::registers::{Register, RegisterFile};
use crate::fault::{KernelFault, Result};
use crate::lanes::{ALL, PerLane, per_lane, staged};
use crate::memory::{ReadKind, StateSpace};
use crate::number::{Type, from_bf16, from_f16, to_f16};
use crate::ptx::Operand;

pub fn decode(s: &Statement) -> Option<Flow> {
    let action = match s.opcode {
        ["ldmatrix", ..] => load(s),
        ["movmatrix", "sync", "aligned", "m8n8", "trans", "b16"] => {
            let dest = s.dest(0)?;
            let [source] = s.inputs()?;
            Some(action!(|warp, _, mask| {
                require_whole_warp(mask)?;
                warp.registers.set(dest, ALL, transpose(warp.registers.get(source)));
                Ok(())
            }))
        }
        ["mma", "sync", "aligned", shape, "row", "col", types @ ..] => multiply(s, shape, types),
        _ => None,
    };
    Some(Flow::Collective {
        member_mask: s.register_map.source(&Operand::Literal(ALL.into()))?,
        action: action?,
    })
}

#[inline(always)]
fn require_whole_warp(mask: u32) -> Result {
    if mask == ALL {
        Ok(())
    } else {
        Err(KernelFault::new("divergent warp: a matrix instruction needs all 32 lanes"))
    }
}

/// `ldmatrix`. Lanes `8 * i..8 * i + 8` name the rows of tile `i`.
fn load(s: &Statement) -> Option<Action> {
    let is_known = |word: &str| matches!(word, "sync" | "aligned" | "m8n8" | "x1" | "x2" | "x4" | "trans");
    s.allow(|word| is_known(word) || parse_space(word) == Some(StateSpace::Shared))?;
    let dests = s.dests(0).filter(|dests| matches!(dests.len(), 1 | 2 | 4))?;
    let address = s.address(1, StateSpace::Shared)?;
    let transposed = s.has("trans");
    let row_lanes = ALL >> (32 - 8 * dests.len());
    let pc = s.pc;
    Some(action!(|warp, memory, mask| {
        require_whole_warp(mask)?;
        let accessor = memory.clock.accessor(warp.index, pc);
        let rows =
            memory.load::<16>(&address.resolve(&warp.registers), row_lanes, &accessor, ReadKind::Plain)?;
        let (words, _) = rows.as_flattened().as_chunks::<4>();
        let (tiles, _) = words.as_chunks::<32>();
        for (dest, tile) in dests.iter().zip(tiles) {
            let tile = per_lane!(|lane| u32::from_le_bytes(tile[lane]));
            warp.registers.set(*dest, ALL, if transposed { transpose(&tile) } else { tile });
        }
        Ok(())
    }))
}

/// Transposes a tile of 8 by 8 halves.
#[inline(always)]
fn transpose(tile: &PerLane) -> PerLane {
    // A lane's two halves come from the same word of two neighbouring rows.
    let upper = staged!(|lane| tile[lane % 4 * 8 + lane / 8]);
    let lower = staged!(|lane| tile[lane % 4 * 8 + lane / 8 + 4]);
    let shifts = per_lane!(|lane| lane as u32 / 4 % 2 * 16);
    per_lane!(|lane| upper[lane] >> shifts[lane] & 0xffff | lower[lane] >> shifts[lane] << 16)
}

fn multiply(s: &Statement, shape: &str, types: &[&str]) -> Option<Action> {
    let factors = MmaFragments { a: s.sources(1)?, b: s.sources(2)? };
    let dests = s.dests(0)?;
    let addends = s.sources(3)?;
    let depth: usize = shape.strip_prefix("m16n8k")?.parse().ok()?;
    let (packed, accumulators) = match types {
        ["f32", "tf32", "tf32", "f32"] => (1, 4),
        ["f32", "f16", "f16", "f32"] | ["f32", "bf16", "bf16", "f32"] => (2, 4),
        ["f16", "f16", "f16", "f16"] => (2, 2),
        ["s32", "s8" | "u8", "s8" | "u8", "s32"] => (4, 4),
        _ => return None,
    };
    let tiles = depth / (4 * packed);
    let counts = [dests.len(), factors.a.len(), factors.b.len(), addends.len()];
    if !matches!(tiles, 1 | 2) || counts != [accumulators, 2 * tiles, tiles, accumulators] {
        return None;
    }

    // `$a` and `$b` give an item of a word, and `$add` gives a result from an addend and two neighbouring
    // sums.
    macro_rules! product {
        ($packed:literal, |$word:ident, $item:ident| $a:expr, $b:expr, |$c:ident, $sums:ident, $i:ident, $lane:ident| $add:expr) => {
            action!(|warp, _, mask| {
                require_whole_warp(mask)?;
                let $sums = factors.product::<$packed>(
                    &warp.registers,
                    #[inline(always)]
                    |$word: u32, $item: usize| $a,
                    #[inline(always)]
                    |$word: u32, $item: usize| $b,
                );
                let mut results = [[0; 32]; 4];
                for ($i, (result, addend)) in results.iter_mut().zip(&addends).enumerate() {
                    let addend = warp.registers.get(*addend);
                    *result = per_lane!(|$lane| {
                        let $c = addend[$lane];
                        $add
                    });
                }
                for (dest, result) in dests.iter().zip(results) {
                    warp.registers.set(*dest, ALL, result);
                }
                Ok(())
            })
        };
    }
    macro_rules! float_product {
        ($packed:literal, |$word:ident, $item:ident| $value:expr) => {
            product!($packed, |$word, $item| $value, $value, |c, sums, i, lane| {
                (f32::from_bits(c) + sums[i][lane]).to_bits()
            })
        };
    }
    Some(match types {
        ["f32", "tf32", ..] => float_product!(1, |word, _item| f32::from_bits(word & TF32_BITS)),
        ["f32", "f16", ..] => float_product!(2, |word, item| from_f16(word >> (16 * item))),
        ["f32", ..] => float_product!(2, |word, item| from_bf16(word >> (16 * item))),
        ["f16", ..] => product!(
            2,
            |word, item| from_f16(word >> (16 * item)),
            from_f16(word >> (16 * item)),
            |c, sums, i, lane| {
                to_f16(from_f16(c) + sums[2 * i % 4][lane])
                    | to_f16(from_f16(c >> 16) + sums[(2 * i + 1) % 4][lane]) << 16
            }
        ),
        _ => {
            let a_byte = Type::parse(types[1])?.width();
            let b_byte = Type::parse(types[2])?.width();
            product!(
                4,
                |word, item| a_byte.extend(word >> (8 * item)) as i32 as f32,
                b_byte.extend(word >> (8 * item)) as i32 as f32,
                |c, sums, i, lane| c.wrapping_add(exact_integer(sums[i][lane]))
            )
        }
    })
}

/// The integer that a float holds exactly, if it is under 2^22 in size. A sum of 32 products of bytes
/// always is.
#[inline(always)]
fn exact_integer(x: f32) -> u32 {
    const BIAS: f32 = (3 << 22) as f32;
    (x + BIAS).to_bits().wrapping_sub(BIAS.to_bits())
}

struct MmaFragments {
    a: Vec<Register>,
    b: Vec<Register>,
}

impl MmaFragments {
    /// A times B, laid out as the four accumulators are. A word holds `PACKED` items.
    #[inline(always)]
    fn product<const PACKED: usize>(
        &self,
        registers: &RegisterFile,
        a_item: impl Fn(u32, usize) -> f32,
        b_item: impl Fn(u32, usize) -> f32,
    ) -> [PerLane<f32>; 4] {
        // A's columns, and B's values, for each item of a word in each tile.
        let mut left = [[[0.0f32; 16]; 4]; 8];
        let mut right = [[0.0f32; 32]; 8];
        for (tile, (a, b)) in self.a.as_chunks::<2>().0.iter().zip(&self.b).enumerate() {
            let top = registers.get(a[0]);
            let bottom = registers.get(a[1]);
            let b = registers.get(*b);
            let top = staged!(|lane| top[lane % 8 * 4 + lane / 8]);
            let bottom = staged!(|lane| bottom[lane % 8 * 4 + lane / 8]);
            let mut words = [[0; 16]; 4];
            for (word, column) in words.iter_mut().enumerate() {
                column[..8].copy_from_slice(&top[8 * word..][..8]);
                column[8..].copy_from_slice(&bottom[8 * word..][..8]);
            }
            black_box(&mut words);
            for item in 0..PACKED {
                let group = tile * PACKED + item;
                for (value, word) in left[group].as_flattened_mut().iter_mut().zip(words.as_flattened()) {
                    *value = a_item(*word, item);
                }
                right[group] = per_lane!(|lane| b_item(b[lane], item));
            }
        }

        // Each `k` is one vector multiply-add for each column of the product. `black_box` keeps the compiler
        // from vectorising over `k` instead.
        let mut sums = [[0.0f32; 16]; 8];
        for k in 0..4 * PACKED * self.b.len() {
            let a_column = *black_box(&left[k / 4 % 8][k % 4]);
            let b_row = &right[k / 4 % 8][k % 4..];
            let mut factors = [0.0; 8];
            for (index, factor) in factors.iter_mut().enumerate() {
                *factor = b_row[4 * index];
            }
            for (row, a) in a_column.iter().enumerate() {
                for (sum, factor) in sums.iter_mut().zip(&factors) {
                    sum[row] = a.mul_add(*factor, sum[row]);
                }
            }
        }
        let mut columns = sums;
        black_box(&mut columns);
        [
            staged!(|lane| columns[lane % 4 * 2][lane / 4]),
            staged!(|lane| columns[lane % 4 * 2 + 1][lane / 4]),
            staged!(|lane| columns[lane % 4 * 2][lane / 4 + 8]),
            staged!(|lane| columns[lane % 4 * 2 + 1][lane / 4 + 8]),
        ]
    }
}
