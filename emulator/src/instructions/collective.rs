//! Instructions that pass values between the lanes of a warp.

use super::Statement;
use crate::fault::{Fault, Result};
use crate::machine::Flow;
use crate::machine::action::{Action, action, scalar};
use crate::machine::lanes::{self, ALL, BITS, Lanes, ballot, holds, per_lane};
use crate::machine::registers::Register;

pub fn decode(s: &Statement) -> Option<Flow> {
    if s.opcode == ["activemask", "b32"] {
        let target = s.target(0)?;
        return Some(Flow::Plain(scalar(move |warp, _, mask| {
            warp.registers.set(target, mask, [mask; 32]);
            Ok(())
        })));
    }
    let members = s.source(s.operands.len().checked_sub(1)?)?;
    let action = match s.opcode {
        ["shfl", "sync", "up", "b32"] => shuffle(s, members, true, |lane, by, _| lane - by),
        ["shfl", "sync", "down", "b32"] => shuffle(s, members, false, |lane, by, _| lane + by),
        ["shfl", "sync", "bfly", "b32"] => shuffle(s, members, false, |lane, by, _| lane ^ by),
        ["shfl", "sync", "idx", "b32"] => {
            shuffle(s, members, false, |lane, index, segment| lane & segment | index & !segment)
        }
        ["vote", "sync", mode, _] => vote(s, members, mode),
        ["redux", "sync", operation, _] => reduce(s, members, operation),
        ["match", "any", "sync", _] => match_any(s, members),
        _ => None,
    };
    Some(Flow::Collective { members, action: action? })
}

/// Each lane's partners: the active lanes that its member mask names.
#[inline(always)]
fn partners(members: &Lanes, mask: u32) -> Result<Lanes> {
    if mask & ballot!(|lane| members[lane] & BITS[lane] == 0) != 0 {
        return Err(Fault::new("divergent warp: a lane is not in its own member mask"));
    }
    Ok(per_lane!(|lane| members[lane] & mask))
}

/// `pick` gives the lane to read, from a lane, its operand and its segment mask.
fn shuffle(
    s: &Statement,
    members: Register,
    upwards: bool,
    pick: impl Fn(i32, i32, i32) -> i32 + Send + Sync + 'static,
) -> Option<Action> {
    let (target, target_in_range) = match s.list(0)? {
        [value] => (s.slots.target(value)?, None),
        [value, in_range] => (s.slots.target(value)?, Some(s.slots.target_predicate(in_range)?)),
        _ => return None,
    };
    let [values, operands, controls, _] = s.inputs()?;
    Some(action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        let values = registers.get(values);
        let operands = registers.get(operands);
        let controls = registers.get(controls);
        let partners = partners(registers.get(members), mask)?;

        let segments = per_lane!(|lane| (controls[lane] >> 8 & 31) as i32);
        let limits =
            per_lane!(|lane| lane as i32 & segments[lane] | controls[lane] as i32 & 31 & !segments[lane]);
        let picks = per_lane!(|lane| pick(lane as i32, operands[lane] as i32 & 31, segments[lane]));
        let in_range =
            per_lane!(|lane| if upwards { picks[lane] >= limits[lane] } else { picks[lane] <= limits[lane] });
        let sources = per_lane!(|lane| if in_range[lane] { picks[lane] as u32 % 32 } else { lane as u32 });
        let mut results = per_lane!(|lane| values[sources[lane] as usize % 32]);

        let stranded = mask & ballot!(|lane| partners[lane] >> sources[lane] & 1 == 0);
        for lane in lanes::each(stranded) {
            let source = sources[lane] as usize;
            if holds(registers.get(members)[lane], source) {
                return Err(Fault::new(format!(
                    "divergent warp: lane {lane} reads lane {source}, which has exited"
                )));
            }
            // A lane may read from outside its member mask, but the value is undefined.
            results[lane] = u32::MAX;
        }
        registers.set(target, mask, results);
        if let Some(target) = target_in_range {
            registers.set_predicate(target, mask, ballot!(|lane| in_range[lane]));
        }
        Ok(())
    }))
}

fn vote(s: &Statement, members: Register, mode: &str) -> Option<Action> {
    let input = s.predicate(1)?;
    if mode == "ballot" {
        let target = s.target(0)?;
        return Some(action!(|warp, _, mask| {
            let partners = partners(warp.registers.get(members), mask)?;
            let votes = warp.registers.test(input);
            warp.registers.set(target, mask, per_lane!(|lane| votes & partners[lane]));
            Ok(())
        }));
    }
    let (if_none, if_some, if_all) = match mode {
        "any" => (0, ALL, ALL),
        "all" => (0, 0, ALL),
        "uni" => (ALL, 0, ALL),
        _ => return None,
    };
    let target = s.target_predicate(0)?;
    Some(action!(|warp, _, mask| {
        let partners = partners(warp.registers.get(members), mask)?;
        let votes = warp.registers.test(input);
        let none = ballot!(|lane| votes & partners[lane] == 0);
        let all = ballot!(|lane| !votes & partners[lane] == 0);
        warp.registers.set_predicate(target, mask, none & if_none | all & if_all | !none & !all & if_some);
        Ok(())
    }))
}

fn reduce(s: &Statement, members: Register, operation: &str) -> Option<Action> {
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
    let target = s.target(0)?;
    let [source, _] = s.inputs()?;
    Some(scalar(move |warp, _, mask| {
        let partners = partners(warp.registers.get(members), mask)?;
        let values = *warp.registers.get(source);
        let mut rest = mask;
        while rest != 0 {
            let group = partners[lanes::first(rest)];
            let total = lanes::each(group).map(|lane| values[lane]).reduce(combine);
            warp.registers.set(target, group, [total.expect("a lane is its own partner"); 32]);
            rest &= !group;
        }
        Ok(())
    }))
}

fn match_any(s: &Statement, members: Register) -> Option<Action> {
    let target = s.target(0)?;
    let [source, _] = s.inputs()?;
    Some(scalar(move |warp, _, mask| {
        let partners = partners(warp.registers.get(members), mask)?;
        let values = warp.registers.get_wide(source);
        let results = per_lane!(|lane| partners[lane] & ballot!(|other| values[other] == values[lane]));
        warp.registers.set(target, mask, results);
        Ok(())
    }))
}
