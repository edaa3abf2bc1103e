//! Instructions that pass values between the lanes of a warp.

use crate::decode::statement::Statement;
use crate::execute::Flow;
use crate::execute::action::{Action, action, scalar};
use crate::execute::registers::{Predicate, Register};
use crate::fault::{KernelFault, Result};
use crate::lanes::{self, ALL, PerLane, ballot, has_lane, per_lane, staged};

pub fn decode(s: &Statement) -> Option<Flow> {
    if s.opcode == ["activemask", "b32"] {
        let dest = s.dest(0)?;
        return Some(Flow::Plain(scalar(move |warp, _, mask| {
            warp.registers.set(dest, mask, [mask; 32]);
            Ok(())
        })));
    }
    let member_mask = s.source(s.operands.len().checked_sub(1)?)?;
    let action = match s.opcode {
        ["shfl", "sync", "up", "b32"] => shuffle(s, member_mask, true, |lane, by, _| lane - by),
        ["shfl", "sync", "down", "b32"] => shuffle(s, member_mask, false, |lane, by, _| lane + by),
        ["shfl", "sync", "bfly", "b32"] => shuffle(s, member_mask, false, |lane, by, _| lane ^ by),
        ["shfl", "sync", "idx", "b32"] => {
            shuffle(s, member_mask, false, |lane, index, segment| lane & segment | index & !segment)
        }
        ["vote", "sync", mode, _] => vote(s, member_mask, mode),
        ["redux", "sync", operation, _] => reduce(s, member_mask, operation),
        ["match", "any", "sync", _] => match_any(s, member_mask),
        _ => None,
    };
    Some(Flow::Collective { member_mask, action: action? })
}

/// Each lane's partners: the active lanes that its member mask names.
#[inline(always)]
fn partners(member_mask: &PerLane, mask: u32) -> Result<PerLane> {
    if mask & ballot!(|lane| !has_lane(member_mask[lane], lane)) != 0 {
        return Err(KernelFault::new("divergent warp: a lane is not in its own member mask"));
    }
    Ok(per_lane!(|lane| member_mask[lane] & mask))
}

/// The lane to read, from a lane, its operand and its segment mask.
type SourceLane = fn(i32, i32, i32) -> i32;

/// The lane that each lane reads, and the lanes whose pick was in range.
fn route(pick: SourceLane, upwards: bool, operands: &PerLane, controls: &PerLane) -> (PerLane, u32) {
    let mut sources = [0; 32];
    let mut in_range = 0;
    for (lane, source) in (0..).zip(&mut sources) {
        let control = controls[lane as usize] as i32;
        let segment = control >> 8 & 31;
        let limit = lane & segment | control & 31 & !segment;
        let picked = pick(lane, operands[lane as usize] as i32 & 31, segment);
        let fits = if upwards { picked >= limit } else { picked <= limit };
        *source = if fits { picked } else { lane } as u32;
        in_range |= u32::from(fits) << lane;
    }
    (sources, in_range)
}

fn shuffle(s: &Statement, member_mask: Register, upwards: bool, pick: SourceLane) -> Option<Action> {
    let (dest, dest_in_range) = match s.list(0)? {
        [value] => (s.register_map.dest(value)?, Predicate::SINK),
        [value, in_range] => (s.register_map.dest(value)?, s.register_map.dest_predicate(in_range)?),
        _ => return None,
    };
    let [values, operands, controls, _] = s.inputs()?;
    let [butterfly, indexed] = ["bfly", "idx"].map(|mode| if s.has(mode) { ALL } else { 0 });
    Some(action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        let values = registers.get(values);
        let operands = registers.get(operands);
        let controls = registers.get(controls);
        let member_mask = registers.get(member_mask);

        // Nearly every shuffle is `bfly` or `idx` over a whole warp, where each pick is in range.
        let unusual = staged!(|lane| controls[lane] ^ 31 | !member_mask[lane]);
        if mask & (butterfly | indexed) == ALL && lanes::union(&unusual) == 0 {
            let sources = staged!(|lane| (operands[lane] ^ lane as u32 & butterfly) % 32);
            let results = per_lane!(|lane| values[sources[lane] as usize % 32]);
            registers.set(dest, ALL, results);
            registers.set_predicate(dest_in_range, ALL, ALL);
            return Ok(());
        }

        let partners = partners(member_mask, mask)?;
        let (sources, in_range) = route(pick, upwards, operands, controls);
        // A lane may read from outside its member mask, but the value is undefined.
        let mut results = [u32::MAX; 32];
        for lane in lanes::each(mask) {
            let source = sources[lane] as usize;
            if has_lane(partners[lane], source) {
                results[lane] = values[source];
            } else if has_lane(member_mask[lane], source) {
                let message = format!("divergent warp: lane {lane} reads lane {source}, which has exited");
                return Err(KernelFault::new(message));
            }
        }
        registers.set(dest, mask, results);
        registers.set_predicate(dest_in_range, mask, in_range);
        Ok(())
    }))
}

fn vote(s: &Statement, member_mask: Register, mode: &str) -> Option<Action> {
    let input = s.predicate(1)?;
    if mode == "ballot" {
        let dest = s.dest(0)?;
        return Some(action!(|warp, _, mask| {
            let partners = partners(warp.registers.get(member_mask), mask)?;
            let votes = warp.registers.test(input);
            warp.registers.set(dest, mask, per_lane!(|lane| votes & partners[lane]));
            Ok(())
        }));
    }
    let (if_none, if_some, if_all) = match mode {
        "any" => (0, ALL, ALL),
        "all" => (0, 0, ALL),
        "uni" => (ALL, 0, ALL),
        _ => return None,
    };
    let dest = s.dest_predicate(0)?;
    Some(action!(|warp, _, mask| {
        let partners = partners(warp.registers.get(member_mask), mask)?;
        let votes = warp.registers.test(input);
        let none = ballot!(|lane| votes & partners[lane] == 0);
        let all = ballot!(|lane| !votes & partners[lane] == 0);
        warp.registers.set_predicate(dest, mask, none & if_none | all & if_all | !none & !all & if_some);
        Ok(())
    }))
}

fn reduce(s: &Statement, member_mask: Register, operation: &str) -> Option<Action> {
    let combine: fn(u32, u32) -> u32 = match (operation, s.ty()?.is_signed()) {
        ("add", _) => u32::wrapping_add,
        ("min", false) => u32::min,
        ("max", false) => u32::max,
        ("min", true) => |a, b| (a as i32).min(b as i32) as u32,
        ("max", true) => |a, b| (a as i32).max(b as i32) as u32,
        ("and", _) => |a, b| a & b,
        ("or", _) => |a, b| a | b,
        ("xor", _) => |a, b| a ^ b,
        _ => return None,
    };
    let dest = s.dest(0)?;
    let [source, _] = s.inputs()?;
    Some(scalar(move |warp, _, mask| {
        let partners = partners(warp.registers.get(member_mask), mask)?;
        let values = *warp.registers.get(source);
        let mut rest = mask;
        while rest != 0 {
            let group = partners[lanes::first(rest)];
            let total = lanes::each(group).map(|lane| values[lane]).reduce(combine);
            warp.registers.set(dest, group, [total.expect("a lane is its own partner"); 32]);
            rest &= !group;
        }
        Ok(())
    }))
}

fn match_any(s: &Statement, member_mask: Register) -> Option<Action> {
    let dest = s.dest(0)?;
    let [source, _] = s.inputs()?;
    Some(scalar(move |warp, _, mask| {
        let partners = partners(warp.registers.get(member_mask), mask)?;
        let values = warp.registers.get_wide(source);
        let results = per_lane!(|lane| partners[lane] & ballot!(|other| values[other] == values[lane]));
        warp.registers.set(dest, mask, results);
        Ok(())
    }))
}
