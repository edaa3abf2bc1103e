//! Instructions that pass values between the lanes of a warp.

use super::Statement;
use crate::fault::{Fault, Result};
use crate::machine::Flow;
use crate::machine::action::{Action, action, scalar};
use crate::machine::lanes::{self, ALL, Lanes, ballot, holds, per_lane, staged};
use crate::machine::registers::{Predicate, Register};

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
    if mask & ballot!(|lane| !holds(members[lane], lane)) != 0 {
        return Err(Fault::new("divergent warp: a lane is not in its own member mask"));
    }
    Ok(per_lane!(|lane| members[lane] & mask))
}

/// The lane to read, from a lane, its operand and its segment mask.
type Pick = fn(i32, i32, i32) -> i32;

/// The lane that each lane reads, and the lanes whose pick was in range.
fn route(pick: Pick, upwards: bool, operands: &Lanes, controls: &Lanes) -> (Lanes, u32) {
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

fn shuffle(s: &Statement, members: Register, upwards: bool, pick: Pick) -> Option<Action> {
    let (target, target_in_range) = match s.list(0)? {
        [value] => (s.slots.target(value)?, Predicate::SINK),
        [value, in_range] => (s.slots.target(value)?, s.slots.target_predicate(in_range)?),
        _ => return None,
    };
    let [values, operands, controls, _] = s.inputs()?;
    let [butterfly, indexed] = ["bfly", "idx"].map(|mode| if s.has(mode) { ALL } else { 0 });
    Some(action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        let values = registers.get(values);
        let operands = registers.get(operands);
        let controls = registers.get(controls);
        let members = registers.get(members);

        // Nearly every shuffle is `bfly` or `idx` over a whole warp, where each pick is in range.
        let unusual = staged!(|lane| controls[lane] ^ 31 | !members[lane]);
        if mask & (butterfly | indexed) == ALL && lanes::union(&unusual) == 0 {
            let sources = staged!(|lane| (operands[lane] ^ lane as u32 & butterfly) % 32);
            let results = per_lane!(|lane| values[sources[lane] as usize % 32]);
            registers.set(target, ALL, results);
            registers.set_predicate(target_in_range, ALL, ALL);
            return Ok(());
        }

        let partners = partners(members, mask)?;
        let (sources, in_range) = route(pick, upwards, operands, controls);
        // A lane may read from outside its member mask, but the value is undefined.
        let mut results = [u32::MAX; 32];
        for lane in lanes::each(mask) {
            let source = sources[lane] as usize;
            if holds(partners[lane], source) {
                results[lane] = values[source];
            } else if holds(members[lane], source) {
                let message = format!("divergent warp: lane {lane} reads lane {source}, which has exited");
                return Err(Fault::new(message));
            }
        }
        registers.set(target, mask, results);
        registers.set_predicate(target_in_range, mask, in_range);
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
