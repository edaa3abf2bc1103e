//! Floating-point arithmetic.
//!
//! `.approx` forms are as exact as the others here, and `.ftz` keeps subnormals. Halves are computed in f32,
//! so their `fma` is rounded twice.

use crate::decode::lanewise::{lane_by_lane, narrow};
use crate::decode::statement::Statement;
use crate::execute::action::Action;
use crate::number::{Rounding, Type, from_bf16, from_f16, to_bf16, to_f16};

/// An action on f32 values: `single!(statement, |a, b| a + b)`.
macro_rules! single {
    ($statement:expr, |$($input:ident),+| $result:expr) => {
        narrow!($statement, |$($input),+| {
            $(let $input = f32::from_bits($input);)+
            f32::to_bits($result)
        })
    };
}

/// An action on both halves of each register. For a lone half, the upper result is never read.
macro_rules! halves {
    ($statement:expr, $widen:ident, $narrow:ident, |$($input:ident),+| $result:expr) => {
        narrow!($statement, |$($input),+| {
            let mut pair = 0;
            for at in [0, 16] {
                $(let $input = $widen($input >> at);)+
                pair |= $narrow($result) << at;
            }
            pair
        })
    };
}

macro_rules! single_or_halves {
    ($statement:expr, $ty:expr, |$($input:ident),+| $result:expr) => {
        match $ty {
            Type::F16 => halves!($statement, from_f16, to_f16, |$($input),+| $result),
            Type::BF16 => halves!($statement, from_bf16, to_bf16, |$($input),+| $result),
            _ => single!($statement, |$($input),+| $result),
        }
    };
}

pub fn decode(s: &Statement) -> Option<Action> {
    let is_neutral = |word: &str| matches!(word, "rn" | "ftz" | "approx" | "full");
    let ty = s.ty()?;
    if ty == Type::F64 || s.allow(is_neutral).is_none() {
        s.allow(|word| is_neutral(word) || matches!(word, "rz" | "rm" | "rp" | "sat" | "relu" | "NaN"))?;
        return general(s, ty);
    }
    match (s.name(), ty) {
        ("add", _) => single_or_halves!(s, ty, |a, b| a + b),
        ("sub", _) => single_or_halves!(s, ty, |a, b| a - b),
        ("mul", _) => single_or_halves!(s, ty, |a, b| a * b),
        ("fma" | "mad", _) => single_or_halves!(s, ty, |a, b, c| a.mul_add(b, c)),
        ("min", Type::F32) => single!(s, |a, b| if a == b { min_of_equals(a, b) } else { a.min(b) }),
        ("max", Type::F32) => single!(s, |a, b| if a == b { -min_of_equals(-a, -b) } else { a.max(b) }),
        ("neg", Type::F32) => single!(s, |a| -a),
        ("abs", Type::F32) => single!(s, |a| a.abs()),
        ("div", Type::F32) => single!(s, |a, b| a / b),
        ("rcp", Type::F32) => single!(s, |a| a.recip()),
        ("sqrt", Type::F32) => single!(s, |a| a.sqrt()),
        ("rsqrt", Type::F32) => single!(s, |a| f64::from(a).sqrt().recip() as f32),
        ("copysign", Type::F32) => single!(s, |a, b| b.copysign(a)),
        ("ex2", Type::F32) => single!(s, |a| a.exp2()),
        _ => general(s, ty),
    }
}

/// The lesser of two equal values, as PTX takes -0 to be less than +0.
#[inline(always)]
fn min_of_equals(a: f32, b: f32) -> f32 {
    f32::from_bits(a.to_bits() | b.to_bits())
}

/// Computes in f64, and rounds once.
fn general(s: &Statement, ty: Type) -> Option<Action> {
    let is_double = ty == Type::F64;
    if is_double && s.rounding() != Rounding::Nearest {
        return None;
    }
    match s.name() {
        "add" if is_double => rounded(s, ty, |[a, b]| a + b),
        "sub" if is_double => rounded(s, ty, |[a, b]| a - b),
        "fma" | "mad" if is_double => rounded(s, ty, |[a, b, c]| a.mul_add(b, c)),
        "add" => rounded(s, ty, |[a, b]| sum_to_odd(a, b)),
        "sub" => rounded(s, ty, |[a, b]| sum_to_odd(a, -b)),
        "fma" | "mad" => rounded(s, ty, |[a, b, c]| sum_to_odd(a * b, c)),
        "mul" => rounded(s, ty, |[a, b]| a * b),
        "div" => rounded(s, ty, |[a, b]| a / b),
        "min" if s.has("NaN") => {
            rounded(s, ty, |[a, b]| if a.is_nan() || b.is_nan() { a + b } else { min(a, b) })
        }
        "max" if s.has("NaN") => {
            rounded(s, ty, |[a, b]| if a.is_nan() || b.is_nan() { a + b } else { max(a, b) })
        }
        "min" => rounded(s, ty, |[a, b]| min(a, b)),
        "max" => rounded(s, ty, |[a, b]| max(a, b)),
        "copysign" => rounded(s, ty, |[a, b]| b.copysign(a)),
        "neg" => rounded(s, ty, |[a]| -a),
        "abs" => rounded(s, ty, |[a]| a.abs()),
        "rcp" => rounded(s, ty, |[a]| a.recip()),
        "sqrt" => rounded(s, ty, |[a]| a.sqrt()),
        "rsqrt" => rounded(s, ty, |[a]| a.sqrt().recip()),
        "ex2" => rounded(s, ty, |[a]| a.exp2()),
        "lg2" => rounded(s, ty, |[a]| a.log2()),
        "sin" => rounded(s, ty, |[a]| a.sin()),
        "cos" => rounded(s, ty, |[a]| a.cos()),
        "tanh" => rounded(s, ty, |[a]| a.tanh()),
        _ => None,
    }
}

fn rounded<const N: usize>(s: &Statement, ty: Type, operation: fn([f64; N]) -> f64) -> Option<Action> {
    let rounding = s.rounding();
    let limit = clamp_modifier(s);
    let one = move |inputs: [u64; N]| ty.round(limit(operation(inputs.map(|x| ty.float(x)))), rounding);
    let paired = s.is_paired();
    lane_by_lane(
        s,
        move |inputs| if paired { one(inputs) | one(inputs.map(|x| x >> 16)) << 16 } else { one(inputs) },
    )
}

/// What `.sat` or `.relu` does to a result.
pub fn clamp_modifier(s: &Statement) -> fn(f64) -> f64 {
    if s.has("sat") {
        |x| if x > 0.0 { x.min(1.0) } else { 0.0 }
    } else if s.has("relu") {
        |x| if x <= 0.0 { 0.0 } else { x }
    } else {
        |x| x
    }
}

fn min(a: f64, b: f64) -> f64 {
    if a == b && a.is_sign_negative() {
        a
    } else if a == b {
        b
    } else {
        a.min(b)
    }
}

fn max(a: f64, b: f64) -> f64 {
    -min(-a, -b)
}

/// A sum rounded to odd: the last bit is set if the sum is inexact, so that rounding it again to a narrower
/// type gives what rounding the exact sum would.
fn sum_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    // Knuth's two-sum.
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    match sum.to_bits() & 1 {
        0 if error > 0.0 => sum.next_up(),
        0 if error < 0.0 => sum.next_down(),
        _ => sum,
    }
}
