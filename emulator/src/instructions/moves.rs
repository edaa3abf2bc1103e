//! Moves between registers, with packing and unpacking, and casts between state spaces.

use super::Statement;
use super::lanewise::map_registers;
use super::statement::parse_space;
use crate::machine::action::{Action, action, scalar};
use crate::machine::lanes::{ballot, per_lane};
use crate::machine::registers::Register;
use crate::memory::Window;

pub fn decode(s: &Statement) -> Option<Action> {
    s.allow(|word| word == "to" || parse_space(word).is_some())?;
    if s.name() == "isspacep" {
        return is_in_space(s);
    }
    let bits = s.ty()?.bits();
    let targets = s.targets(0)?;
    let sources = s.sources(1)?;
    match (bits, &targets[..], &sources[..]) {
        (64, [target], [source]) => Some(move_halves(*target, *source, source.high_half())),
        (64, [target], [low, high]) => Some(move_halves(*target, *low, *high)),
        (_, [target], [source]) => map_registers(*target, [*source], |[a]| a),
        (32, [target], [low, high]) => {
            map_registers(*target, [*low, *high], |[low, high]| low & 0xffff | high << 16)
        }
        (32, [low, high], [source]) => Some(split(*low, *high, *source)),
        (_, [_], [_, ..]) | (_, [_, ..], [_]) => Some(repack(bits as usize, targets, sources)),
        _ => None,
    }
}

fn move_halves(target: Register, low: Register, high: Register) -> Action {
    action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        registers.set_halves(target, mask, *registers.get(low), *registers.get(high));
        Ok(())
    })
}

fn split(low: Register, high: Register, source: Register) -> Action {
    action!(|warp, _, mask| {
        let values = *warp.registers.get(source);
        warp.registers.set(low, mask, values);
        warp.registers.set(high, mask, per_lane!(|lane| values[lane] >> 16));
        Ok(())
    })
}

fn repack(bits: usize, targets: Vec<Register>, sources: Vec<Register>) -> Action {
    let target_bits = bits / targets.len();
    let source_bits = bits / sources.len();
    let source_mask = u64::MAX >> (64 - source_bits);
    action!(|warp, _, mask| {
        let mut whole = [0; 32];
        for (index, source) in sources.iter().enumerate() {
            let part = warp.registers.get_wide(*source);
            whole = per_lane!(|lane| whole[lane] | (part[lane] & source_mask) << (index * source_bits));
        }
        for (index, target) in targets.iter().enumerate() {
            warp.registers.set_wide(*target, mask, per_lane!(|lane| whole[lane] >> (index * target_bits)));
        }
        Ok(())
    })
}

fn is_in_space(s: &Statement) -> Option<Action> {
    let target = s.target_predicate(0)?;
    let source = s.source(1)?;
    let space = s.space();
    Some(scalar(move |warp, _, mask| {
        let addresses = warp.registers.get_wide(source);
        warp.registers.set_predicate(
            target,
            mask,
            ballot!(|lane| Window::of(addresses[lane]).0.is_in(space)),
        );
        Ok(())
    }))
}
