//! Instructions on the bytes or halves packed in a register: dot products, and the video instructions.

use crate::decode::lanewise::{lane_by_lane, narrow};
use crate::decode::statement::Statement;
use crate::execute::action::Action;
use crate::number::Type;

pub fn decode(s: &Statement) -> Option<Action> {
    match (s.opcode, &s.types()[..]) {
        (["dp4a", _, _], [a_type, b_type]) => {
            let a_byte = item(*a_type, 8).width();
            let b_byte = item(*b_type, 8).width();
            narrow!(s, |a, b, c| {
                let mut sum = c;
                for at in [0, 8, 16, 24] {
                    sum = sum.wrapping_add(a_byte.extend(a >> at).wrapping_mul(b_byte.extend(b >> at)));
                }
                sum
            })
        }
        (["dp2a", half @ ("lo" | "hi"), _, _], [a_type, b_type]) => {
            let a_half = item(*a_type, 16);
            let b_byte = item(*b_type, 8);
            let skip = if *half == "hi" { 16 } else { 0 };
            lane_by_lane(s, move |[a, b, c]| {
                let product = |i: u32| a_half.integer(a >> (16 * i)) * b_byte.integer(b >> (skip + 8 * i));
                c.wrapping_add((product(0) + product(1)) as u64)
            })
        }
        _ => video(s),
    }
}

/// The type of an item of `bits` bits in a register of type `whole`.
fn item(whole: Type, bits: u32) -> Type {
    if whole.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) }
}

/// `vsub4`, `vmax2` and the like, without selectors on their operands.
fn video(s: &Statement) -> Option<Action> {
    let (name, bits) = match s.name().split_at_checked(s.name().len() - 1)? {
        (name, "4") => (name, 8),
        (name, "2") => (name, 16),
        _ => return None,
    };
    let comparison = if name == "vset" { *s.opcode.get(3)? } else { "" };
    s.allow(|word| matches!(word, "sat" | "add") || word == comparison)?;
    let operation: fn(i128, i128) -> i128 = match (name, comparison) {
        ("vadd", _) => |a, b| a + b,
        ("vsub", _) => |a, b| a - b,
        ("vmin", _) => i128::min,
        ("vmax", _) => i128::max,
        ("vabsdiff", _) => |a, b| (a - b).abs(),
        ("vavrg", _) => |a, b| (a + b + i128::from(a + b >= 0)) >> 1,
        (_, "eq") => |a, b| (a == b).into(),
        (_, "ne") => |a, b| (a != b).into(),
        (_, "lt") => |a, b| (a < b).into(),
        (_, "le") => |a, b| (a <= b).into(),
        (_, "gt") => |a, b| (a > b).into(),
        (_, "ge") => |a, b| (a >= b).into(),
        _ => return None,
    };
    let types: Vec<_> = s.types().into_iter().map(|ty| item(ty, bits)).collect();
    let [.., a_item, b_item] = types[..] else { return None };
    let saturated = s.has("sat").then_some(types[0]);
    let accumulate = s.has("add");
    lane_by_lane(s, move |[a, b, c]| {
        let mut result = if accumulate { c } else { 0 };
        for at in (0..32).step_by(bits as usize) {
            let exact = operation(a_item.integer(a >> at), b_item.integer(b >> at));
            let value = saturated.map_or(exact as u64, |ty| ty.saturate(exact));
            result = result.wrapping_add(if accumulate { value } else { (value % (1 << bits)) << at });
        }
        result
    })
}
