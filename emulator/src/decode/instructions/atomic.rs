//! Atomics, the loads and stores that have a memory order, and fences.
//!
//! Lanes take their turns in order. Only a fence of the whole device or system orders anything between
//! blocks.

use crate::decode::statement::{Statement, parse_space};
use crate::execute::action::{Action, scalar};
use crate::execute::registers::Register;
use crate::lanes;
use crate::number::Type;

/// The new value, from the type, the old value and the operands; `None` leaves memory alone.
type AtomicOp = fn(Type, u64, [u64; 2]) -> Option<u64>;

pub fn decode(s: &Statement) -> Option<Action> {
    let is_order = |word: &str| {
        matches!(word, "relaxed" | "acquire" | "release" | "acq_rel" | "sc" | "cta" | "gpu" | "gl" | "sys")
    };
    let is_fence = matches!(s.name(), "membar" | "fence");
    let fences = (is_fence || s.has("release") || s.has("acq_rel")) && !s.has("cta");
    if is_fence {
        s.allow(is_order)?;
        return Some(scalar(move |warp, memory, mask| {
            if fences {
                memory.fence(warp.index, mask);
            }
            Ok(())
        }));
    }

    s.allow(|word| {
        is_order(word) || word == "noftz" || parse_space(word).is_some() || operation(word).is_some()
    })?;
    let operation: AtomicOp = match s.name() {
        "ld" => |_, _, _| None,
        "st" => operation("exch")?,
        _ if s.is_paired() && s.has("add") => {
            |ty, old, [b, _]| Some(add(ty, old, b) | add(ty, old >> 16, b >> 16) << 16)
        }
        _ if s.is_paired() => return None,
        _ => s.opcode.iter().find_map(|word| operation(word))?,
    };
    let has_result = matches!(s.name(), "atom" | "ld");
    let dest = if has_result { s.dest(0)? } else { Register::SINK };
    let first = usize::from(has_result);
    let address = s.address(first, s.space())?;
    let operand =
        |index: usize| if index < s.operands.len() { s.source(index) } else { Some(Register::ZERO) };
    let operands = [operand(first + 1)?, operand(first + 2)?];
    let ty = s.ty()?;
    let size = if s.is_paired() { 4 } else { ty.bytes() };
    let width = Type::width(if ty.is_float() { Type::Unsigned(64) } else { ty });
    let reads = s.name() != "st";
    let pc = s.pc;
    Some(scalar(move |warp, memory, mask| {
        if fences {
            memory.fence(warp.index, mask);
        }
        let accessor = memory.clock.accessor(warp.index, pc);
        let addresses = address.resolve(&warp.registers);
        let [b, c] = operands.map(|source| warp.registers.get_wide(source));
        let mut results = [0; 32];
        for lane in lanes::each(mask) {
            let change = |old| operation(ty, old, [b[lane], c[lane]]);
            results[lane] =
                width.extend_wide(memory.atomic(&addresses, lane, size, &accessor, reads, change)?);
        }
        warp.registers.set_wide(dest, mask, results);
        Ok(())
    }))
}

fn operation(name: &str) -> Option<AtomicOp> {
    Some(match name {
        "add" => |ty, old, [b, _]| Some(add(ty, old, b)),
        "min" => |ty, old, [b, _]| Some(ty.integer(old).min(ty.integer(b)) as u64),
        "max" => |ty, old, [b, _]| Some(ty.integer(old).max(ty.integer(b)) as u64),
        "and" => |_, old, [b, _]| Some(old & b),
        "or" => |_, old, [b, _]| Some(old | b),
        "xor" => |_, old, [b, _]| Some(old ^ b),
        "exch" => |_, _, [b, _]| Some(b),
        "cas" => |ty, old, [b, c]| Some(if ty.integer(old) == ty.integer(b) { c } else { old }),
        "inc" => |ty, old, [b, _]| Some(if ty.integer(old) >= ty.integer(b) { 0 } else { old + 1 }),
        "dec" => {
            |ty, old, [b, _]| Some(if old == 0 || ty.integer(old) > ty.integer(b) { b } else { old - 1 })
        }
        _ => return None,
    })
}

fn add(ty: Type, a: u64, b: u64) -> u64 {
    if ty.is_float() { ty.nearest(ty.float(a) + ty.float(b)) } else { a.wrapping_add(b) }
}
