//! Logic, shifts, and the instructions that move or count bits.

use crate::decode::lanewise::{lane_by_lane, narrow, wide};
use crate::decode::statement::Statement;
use crate::execute::action::Action;
use crate::number::Type;

pub fn decode(s: &Statement) -> Option<Action> {
    let ty = s.ty()?;
    let words = &s.opcode[..s.opcode.len() - 1];
    if ty.bits() == 64 { decode_wide(s, ty, words) } else { decode_narrow(s, ty, words) }
}

fn decode_narrow(s: &Statement, ty: Type, words: &[&str]) -> Option<Action> {
    let width = ty.width();
    match words {
        ["and"] => narrow!(s, |a, b| a & b),
        ["or"] => narrow!(s, |a, b| a | b),
        ["xor"] => narrow!(s, |a, b| a ^ b),
        ["not"] => narrow!(s, |a| !a),
        ["shl"] => narrow!(s, |a, b| a.unbounded_shl(b)),
        ["shr"] if ty.is_signed() => narrow!(s, |a, b| (width.extend(a) as i32 >> b.min(31)) as u32),
        ["shr"] => narrow!(s, |a, b| width.extend(a).unbounded_shr(b)),
        ["shf", "l", "wrap"] => narrow!(s, |low, high, by| funnel(low, high, 32 - by % 32)),
        ["shf", "l", "clamp"] => narrow!(s, |low, high, by| funnel(low, high, 32 - by.min(32))),
        ["shf", "r", "wrap"] => narrow!(s, |low, high, by| funnel(low, high, by % 32)),
        ["shf", "r", "clamp"] => narrow!(s, |low, high, by| funnel(low, high, by.min(32))),
        ["lop3"] => {
            let table = s.literal(4)?;
            let rows: [u32; 8] = std::array::from_fn(|row| if table >> row & 1 == 1 { u32::MAX } else { 0 });
            narrow!(s, |a, b, c, _table| look_up(&rows, a, b, c))
        }
        ["prmt"] => narrow!(s, |a, b, picks| permute(a, b, picks)),
        ["bfe"] if !ty.is_signed() => narrow!(s, |a, at, len| a.unbounded_shr(at & 0xff) & ones(len & 0xff)),
        ["bfi"] => narrow!(s, |field, base, at, len| {
            let mask = ones(len & 0xff).unbounded_shl(at & 0xff);
            select(mask, field.unbounded_shl(at & 0xff), base)
        }),
        ["popc"] => narrow!(s, |a| a.count_ones()),
        _ => rare(s, ty, words),
    }
}

fn decode_wide(s: &Statement, ty: Type, words: &[&str]) -> Option<Action> {
    match words {
        ["and"] => wide!(s, |a, b| a & b),
        ["or"] => wide!(s, |a, b| a | b),
        ["xor"] => wide!(s, |a, b| a ^ b),
        ["not"] => wide!(s, |a| !a),
        ["shl"] => wide!(s, |a, b| a.unbounded_shl(b as u32)),
        ["shr"] if ty.is_signed() => wide!(s, |a, b| (a as i64 >> (b as u32).min(63)) as u64),
        ["shr"] => wide!(s, |a, b| a.unbounded_shr(b as u32)),
        ["bfi"] => lane_by_lane(s, |[field, base, at, len]| {
            let mask = (!u64::MAX.unbounded_shl(len as u8 as u32)).unbounded_shl(at as u8 as u32);
            base & !mask | field.unbounded_shl(at as u8 as u32) & mask
        }),
        ["popc"] => lane_by_lane(s, |[a]| a.count_ones().into()),
        _ => rare(s, ty, words),
    }
}

fn rare(s: &Statement, ty: Type, words: &[&str]) -> Option<Action> {
    let spare = 64 - ty.bits();
    match words {
        ["cnot"] => lane_by_lane(s, move |[a]| (ty.integer(a) == 0).into()),
        ["clz"] => lane_by_lane(s, move |[a]| (a << spare).leading_zeros().min(ty.bits()).into()),
        ["brev"] => lane_by_lane(s, move |[a]| a.reverse_bits() >> spare),
        ["bfe"] => lane_by_lane(s, move |[a, at, len]| {
            // Bits above the value's top repeat its sign, or are zero.
            let field = (ty.integer(a) >> (at as u8).min(64)) as u64;
            match (len as u8).min(64) {
                0 => 0,
                len if ty.is_signed() => ((field << (64 - len)) as i64 >> (64 - len)) as u64,
                len => field << (64 - len) >> (64 - len),
            }
        }),
        ["bfind"] | ["bfind", "shiftamt"] => {
            let from_top = s.has("shiftamt");
            lane_by_lane(s, move |[a]| {
                let value = ty.integer(a);
                let found = if value < 0 { !value } else { value }.checked_ilog2();
                found.map_or(u32::MAX, |bit| if from_top { ty.bits() - 1 - bit } else { bit }).into()
            })
        }
        _ => None,
    }
}

#[inline(always)]
fn ones(count: u32) -> u32 {
    !u32::MAX.unbounded_shl(count)
}

#[inline(always)]
fn select(mask: u32, if_set: u32, if_clear: u32) -> u32 {
    if_set & mask | if_clear & !mask
}

/// The 32 bits of `high:low` that start at a bit from 0 to 32.
#[inline(always)]
fn funnel(low: u32, high: u32, start: u32) -> u32 {
    low.unbounded_shr(start) | high.unbounded_shl(32 - start)
}

/// `lop3`: row `4a + 2b + c` of the table gives each bit.
#[inline(always)]
fn look_up(rows: &[u32; 8], a: u32, b: u32, c: u32) -> u32 {
    let if_a = select(b, select(c, rows[7], rows[6]), select(c, rows[5], rows[4]));
    let if_not_a = select(b, select(c, rows[3], rows[2]), select(c, rows[1], rows[0]));
    select(a, if_a, if_not_a)
}

/// `prmt`: each nibble of `picks` names a byte of `b:a`. A nibble's top bit asks for that byte's sign
/// instead.
#[inline(always)]
fn permute(a: u32, b: u32, picks: u32) -> u32 {
    let mut result = 0;
    for position in 0..4 {
        let pick = picks >> (4 * position);
        let byte = (if pick & 4 == 0 { a } else { b }) >> (pick % 4 * 8) & 0xff;
        let sign = if byte & 0x80 == 0 { 0 } else { 0xff };
        result |= (if pick & 8 == 0 { byte } else { sign }) << (8 * position);
    }
    result
}
