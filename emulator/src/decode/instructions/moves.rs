//! Moves between registers, with packing and unpacking, and casts between state spaces.

use crate::decode::lanewise::map_registers;
use crate::decode::statement::{Statement, parse_space};
use crate::execute::action::{Action, action, scalar};
use crate::execute::registers::Register;
use crate::lanes::{ballot, per_lane};
use crate::memory::Window;

pub fn decode(s: &Statement) -> Option<Action> {
    s.allow(|word| word == "to" || parse_space(word).is_some())?;
    if s.name() == "isspacep" {
        return is_in_space(s);
    }
    let bits = s.ty()?.bits();
    let dests = s.dests(0)?;
    let sources = s.sources(1)?;
    match (bits, &dests[..], &sources[..]) {
        (64, [dest], [source]) => Some(move_halves(*dest, *source, source.high_half())),
        (64, [dest], [low, high]) => Some(move_halves(*dest, *low, *high)),
        (_, [dest], [source]) => map_registers(*dest, [*source], |[a]| a),
        (32, [dest], [low, high]) => {
            map_registers(*dest, [*low, *high], |[low, high]| low & 0xffff | high << 16)
        }
        (32, [low, high], [source]) => Some(split(*low, *high, *source)),
        (_, [_], [_, ..]) | (_, [_, ..], [_]) => Some(repack(bits as usize, dests, sources)),
        _ => None,
    }
}

fn move_halves(dest: Register, low: Register, high: Register) -> Action {
    action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        registers.set_halves(dest, mask, *registers.get(low), *registers.get(high));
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

fn repack(bits: usize, dests: Vec<Register>, sources: Vec<Register>) -> Action {
    let dest_bits = bits / dests.len();
    let source_bits = bits / sources.len();
    let source_mask = u64::MAX >> (64 - source_bits);
    action!(|warp, _, mask| {
        let mut whole = [0; 32];
        for (index, source) in sources.iter().enumerate() {
            let part = warp.registers.get_wide(*source);
            whole = per_lane!(|lane| whole[lane] | (part[lane] & source_mask) << (index * source_bits));
        }
        for (index, dest) in dests.iter().enumerate() {
            warp.registers.set_wide(*dest, mask, per_lane!(|lane| whole[lane] >> (index * dest_bits)));
        }
        Ok(())
    })
}

fn is_in_space(s: &Statement) -> Option<Action> {
    let dest = s.dest_predicate(0)?;
    let source = s.source(1)?;
    let space = s.space();
    Some(scalar(move |warp, _, mask| {
        let addresses = warp.registers.get_wide(source);
        warp.registers.set_predicate(dest, mask, ballot!(|lane| Window::of(addresses[lane]).0.is_in(space)));
        Ok(())
    }))
}
