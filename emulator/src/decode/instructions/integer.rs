//! Integer arithmetic.

use crate::decode::lanewise::{lane_by_lane, narrow, wide};
use crate::decode::statement::Statement;
use crate::execute::action::{Action, action, scalar};
use crate::execute::registers::Register;
use crate::lanes::per_lane;
use crate::number::Type;

pub fn decode(s: &Statement) -> Option<Action> {
    let ty = s.ty()?;
    if s.has("cc") || matches!(s.name(), "addc" | "subc" | "madc") {
        return with_carry(s, ty);
    }
    let width = ty.width();
    let is_wide = ty.bits() == 64;
    match &s.opcode[..s.opcode.len() - 1] {
        ["add"] if is_wide => add_wide(s),
        ["add"] => narrow!(s, |a, b| a.wrapping_add(b)),
        ["sub"] if is_wide => wide!(s, |a, b| a.wrapping_sub(b)),
        ["sub"] => narrow!(s, |a, b| a.wrapping_sub(b)),
        ["neg"] if is_wide => wide!(s, |a| a.wrapping_neg()),
        ["neg"] => narrow!(s, |a| a.wrapping_neg()),
        ["mul", "lo"] if is_wide => wide!(s, |a, b| a.wrapping_mul(b)),
        ["mul", "lo"] => narrow!(s, |a, b| a.wrapping_mul(b)),
        ["mad", "lo"] if is_wide => wide!(s, |a, b, c| a.wrapping_mul(b).wrapping_add(c)),
        ["mad", "lo"] => narrow!(s, |a, b, c| a.wrapping_mul(b).wrapping_add(c)),
        ["mul", "wide"] => wide!(s, |a, b| width.extend_wide(a).wrapping_mul(width.extend_wide(b))),
        ["mad", "wide"] => {
            wide!(s, |a, b, c| width.extend_wide(a).wrapping_mul(width.extend_wide(b)).wrapping_add(c))
        }
        ["mul", "hi"] if !is_wide => {
            let bits = ty.bits();
            wide!(s, |a, b| width.extend_wide(a).wrapping_mul(width.extend_wide(b)) >> bits)
        }
        ["min"] if !is_wide => narrow!(s, |a, b| if width.sort_key(a) < width.sort_key(b) { a } else { b }),
        ["max"] if !is_wide => narrow!(s, |a, b| if width.sort_key(a) > width.sort_key(b) { a } else { b }),
        ["abs"] if !is_wide => narrow!(s, |a| (width.extend(a) as i32).unsigned_abs()),
        // A GPU's result for a division by zero is unspecified.
        ["div"] if ty == Type::Unsigned(32) => narrow!(s, |a, b| a.checked_div(b).unwrap_or(u32::MAX)),
        ["rem"] if ty == Type::Unsigned(32) => narrow!(s, |a, b| a.checked_rem(b).unwrap_or(u32::MAX)),
        ["div"] if ty.is_signed() => lane_by_lane(s, move |[a, b]| match width.extend_wide(b) as i64 {
            0 => u64::MAX,
            b => (width.extend_wide(a) as i64).wrapping_div(b) as u64,
        }),
        ["rem"] if ty.is_signed() => lane_by_lane(s, move |[a, b]| match width.extend_wide(b) as i64 {
            0 => u64::MAX,
            b => (width.extend_wide(a) as i64).wrapping_rem(b) as u64,
        }),
        words => rare(s, ty, words),
    }
}

fn rare(s: &Statement, ty: Type, words: &[&str]) -> Option<Action> {
    let int = move |x: u64| ty.integer(x);
    let int24 = move |x: u64| int(x << 8) >> 8;
    match words {
        ["add", "sat"] => lane_by_lane(s, move |[a, b]| ty.saturate(int(a) + int(b))),
        ["sub", "sat"] => lane_by_lane(s, move |[a, b]| ty.saturate(int(a) - int(b))),
        ["mul", "hi"] => lane_by_lane(s, move |[a, b]| high_product(ty, a, b)),
        ["mad", "hi"] => lane_by_lane(s, move |[a, b, c]| high_product(ty, a, b).wrapping_add(c)),
        ["mul24", "lo"] => lane_by_lane(s, move |[a, b]| (int24(a) * int24(b)) as u64),
        ["mad24", "lo"] => lane_by_lane(s, move |[a, b, c]| (int24(a) * int24(b) + int(c)) as u64),
        ["sad"] => lane_by_lane(s, move |[a, b, c]| ((int(a) - int(b)).abs() + int(c)) as u64),
        ["div"] => lane_by_lane(s, move |[a, b]| int(a).checked_div(int(b)).unwrap_or(-1) as u64),
        ["rem"] => lane_by_lane(s, move |[a, b]| int(a).checked_rem(int(b)).unwrap_or(-1) as u64),
        ["min"] => lane_by_lane(s, move |[a, b]| int(a).min(int(b)) as u64),
        ["max"] => lane_by_lane(s, move |[a, b]| int(a).max(int(b)) as u64),
        ["abs"] => lane_by_lane(s, move |[a]| int(a).unsigned_abs() as u64),
        _ => None,
    }
}

fn high_product(ty: Type, a: u64, b: u64) -> u64 {
    (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits()) as u64
}

/// Nearly every address comes from a 64-bit `add`, so this one adds the halves without joining them.
fn add_wide(s: &Statement) -> Option<Action> {
    let dest = s.dest(0)?;
    let [a, b] = s.inputs()?;
    Some(action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        let [a_low, b_low] = [registers.get(a), registers.get(b)];
        let [a_high, b_high] = [registers.get(a.high_half()), registers.get(b.high_half())];
        let low = per_lane!(|lane| a_low[lane].wrapping_add(b_low[lane]));
        let carry = per_lane!(|lane| u32::from(low[lane] < a_low[lane]));
        let high = per_lane!(|lane| a_high[lane].wrapping_add(b_high[lane]).wrapping_add(carry[lane]));
        registers.set_halves(dest, mask, low, high);
        Ok(())
    }))
}

/// The instructions that read or write the carry flag.
fn with_carry(s: &Statement, ty: Type) -> Option<Action> {
    s.allow(|word| matches!(word, "cc" | "lo" | "hi"))?;
    let dest = s.dest(0)?;
    let (a, b, c) = match s.name() {
        "add" | "addc" | "sub" | "subc" => (s.source(1)?, None, s.source(2)?),
        "mad" | "madc" => (s.source(1)?, Some(s.source(2)?), s.source(3)?),
        _ => return None,
    };
    let carry_in = if s.name().ends_with('c') { Register::CARRY } else { Register::ZERO };
    let carry_out = if s.has("cc") { Register::CARRY } else { Register::SINK };
    let sign = if s.name().starts_with("sub") { -1 } else { 1 };
    let high = s.has("hi");
    let unsigned = Type::Unsigned(ty.bits());
    Some(scalar(move |warp, _, mask| {
        let registers = &mut warp.registers;
        let [a, c, carry] = [a, c, carry_in].map(|source| registers.get_wide(source));
        let first = match b.map(|b| registers.get_wide(b)) {
            Some(b) if high => per_lane!(|lane| high_product(ty, a[lane], b[lane])),
            Some(b) => per_lane!(|lane| a[lane].wrapping_mul(b[lane])),
            None => a,
        };
        let second = per_lane!(|lane| unsigned.integer(c[lane]) + i128::from(carry[lane] & 1));
        let exact = per_lane!(|lane| unsigned.integer(first[lane]) + sign * second[lane]);
        registers.set_wide(dest, mask, exact.map(|x| x as u64));
        registers.set(carry_out, mask, exact.map(|x| u32::from(x >> ty.bits() != 0)));
        Ok(())
    }))
}
