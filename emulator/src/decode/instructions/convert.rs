//! Conversions between types: `cvt`.

use super::float::clamp_modifier;
use crate::decode::lanewise::{lane_by_lane, narrow, wide};
use crate::decode::statement::Statement;
use crate::execute::action::Action;
use crate::number::Type::{self, BF16, F16, F32, F64, Signed, Unsigned};
use crate::number::{Rounding, from_bf16, from_f16, to_bf16, to_f16};

/// The bits of an f32 that a tf32 has.
pub const TF32_BITS: u32 = !0x1fff;

pub fn decode(s: &Statement) -> Option<Action> {
    if s.opcode == ["cvt", "rna", "tf32", "f32"] {
        // To nearest, with ties away from zero.
        return narrow!(s, |a| if f32::from_bits(a).is_nan() { u32::MAX >> 1 } else { a + 0x1000 }
            & TF32_BITS);
    }
    let [to, from] = s.types()[..] else { return None };
    let words: Vec<_> =
        s.opcode[1..].iter().copied().filter(|word| Type::parse(word).is_none() && *word != "ftz").collect();
    let from_width = from.width();
    let to_width = to.width();
    let float = f32::from_bits;
    let into_wide = s.dest(0)?.is_wide();
    match (to, from, &words[..]) {
        (Signed(_) | Unsigned(_), Signed(_) | Unsigned(_), []) if into_wide => {
            wide!(s, |a| to_width.extend_wide(from_width.extend_wide(a)))
        }
        (Signed(_) | Unsigned(_), Signed(_) | Unsigned(_), []) => {
            narrow!(s, |a| to_width.extend(from_width.extend(a)))
        }
        (F32, F16, []) => narrow!(s, |a| from_f16(a).to_bits()),
        (F32, BF16, []) => narrow!(s, |a| from_bf16(a).to_bits()),
        (F16, F32, ["rn"]) if s.is_paired() => narrow!(s, |a, b| to_f16(float(a)) << 16 | to_f16(float(b))),
        (BF16, F32, ["rn"]) if s.is_paired() => {
            narrow!(s, |a, b| to_bf16(float(a)) << 16 | to_bf16(float(b)))
        }
        (F16, F32, ["rn"]) => narrow!(s, |a| to_f16(float(a))),
        (BF16, F32, ["rn"]) => narrow!(s, |a| to_bf16(float(a))),
        (F16, Signed(..=32) | Unsigned(..=16), ["rn"]) => {
            narrow!(s, |a| to_f16(from_width.extend(a) as i32 as f32))
        }
        (F32, Unsigned(32), ["rn"]) => narrow!(s, |a| (a as f32).to_bits()),
        (F32, Signed(..=32) | Unsigned(..=16), ["rn"]) => {
            narrow!(s, |a| (from_width.extend(a) as i32 as f32).to_bits())
        }
        (Signed(32), F32, ["rni"]) if !into_wide => narrow!(s, |a| float(a).round_ties_even() as i32 as u32),
        (Signed(32), F32, ["rzi"]) if !into_wide => narrow!(s, |a| float(a) as i32 as u32),
        (F32, F32, ["rni"]) => narrow!(s, |a| float(a).round_ties_even().to_bits()),
        (F32, F32, ["rzi"]) => narrow!(s, |a| float(a).trunc().to_bits()),
        (F32, F32, ["sat"]) => narrow!(s, |a| if float(a) > 0.0 { float(a).min(1.0).to_bits() } else { 0 }),
        _ => general(s, to, from, &words),
    }
}

fn general(s: &Statement, to: Type, from: Type, words: &[&str]) -> Option<Action> {
    let mut to_integer: fn(f64) -> f64 = |x| x;
    for word in words {
        match *word {
            "rni" => to_integer = f64::round_ties_even,
            "rzi" => to_integer = f64::trunc,
            "rmi" => to_integer = f64::floor,
            "rpi" => to_integer = f64::ceil,
            "rn" | "rz" | "rm" | "rp" | "sat" | "relu" => {}
            _ => return None,
        }
    }
    let rounding = s.rounding();
    let limit = clamp_modifier(s);
    let to_float = move |x: f64| to.round(limit(x), rounding);
    match (to.is_float(), from.is_float()) {
        (false, false) if words == ["sat"] => lane_by_lane(s, move |[a]| to.saturate(from.integer(a))),
        (false, false) => None,
        (false, true) => lane_by_lane(s, move |[a]| to.nearest(to_integer(from.float(a)))),
        (true, true) if s.is_paired() => {
            lane_by_lane(s, move |[a, b]| to_float(from.float(a)) << 16 | to_float(from.float(b)))
        }
        (true, true) => lane_by_lane(s, move |[a]| to_float(to_integer(from.float(a)))),
        (true, false) if to != F64 => lane_by_lane(s, move |[a]| to_float(to_odd(from.integer(a)))),
        (true, false) if rounding == Rounding::Nearest => lane_by_lane(s, move |[a]| to_float(from.float(a))),
        (true, false) => None,
    }
}

/// Rounds to odd: the last bit is set if the result is inexact, so that rounding it again to a narrower type
/// gives what rounding `x` would.
fn to_odd(x: i128) -> f64 {
    let magnitude = x.unsigned_abs() as u64;
    let dropped = (64 - magnitude.leading_zeros()).saturating_sub(f64::MANTISSA_DIGITS);
    let inexact = magnitude.trailing_zeros() < dropped;
    let kept = (magnitude >> dropped | u64::from(inexact)) << dropped;
    if x < 0 { -(kept as f64) } else { kept as f64 }
}
