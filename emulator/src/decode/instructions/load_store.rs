//! Loads, stores and `cp.async`.
//!
//! Cache hints change nothing here. A `.volatile` access is checked as a plain one.

use crate::decode::statement::{Statement, parse_space};
use crate::execute::action::{Action, action, scalar};
use crate::execute::registers::{Register, RegisterFile};
use crate::fault::{KernelFault, Result};
use crate::lanes::{self, PerLane, ballot, has_lane, per_lane, staged};
use crate::memory::{AccessStamp, Accessor, DeviceMemory, LaneAddresses, ReadKind, StateSpace, Window};
use crate::number::Type;

/// Calls a function whose const parameter is the size of an access.
macro_rules! by_size {
    ($size:expr, [$($known:literal),+], $function:ident $arguments:tt) => {
        match $size {
            $($known => $function::<$known> $arguments,)+
            _ => None,
        }
    };
}

pub fn decode(s: &Statement) -> Option<Action> {
    let is_hint = |word: &str| {
        matches!(word, "ca" | "cg" | "cs" | "lu" | "cv" | "wb" | "wt" | "nc" | "weak" | "volatile")
            || word.starts_with("L1")
            || word.starts_with("L2")
    };
    match s.opcode {
        ["cp", "async", "commit_group"] => Some(action!(|warp, _, mask| {
            warp.copies.commit(mask);
            Ok(())
        })),
        ["cp", "async", "wait_group"] => {
            let groups_left = s.literal(0)? as u32;
            Some(scalar(move |warp, memory, mask| {
                warp.copies.wait(memory, warp.index, mask, groups_left);
                Ok(())
            }))
        }
        ["cp", "async", "wait_all"] => Some(scalar(|warp, memory, mask| {
            warp.copies.wait_all(memory, warp.index, mask);
            Ok(())
        })),
        ["cp", "async", "ca" | "cg", "shared" | "shared::cta", "global", hints @ ..] => {
            hints.iter().all(|word| is_hint(word)).then_some(())?;
            by_size!(s.literal(2)?, [4, 8, 16], copy(s))
        }
        ["prefetch", ..] => Some(scalar(|_, _, _| Ok(()))),
        [name, ..] => {
            s.allow(|word| is_hint(word) || parse_space(word).is_some() || matches!(word, "v2" | "v4"))?;
            let item = if s.is_paired() { Type::Unsigned(32) } else { s.ty()? };
            if *name == "st" {
                let sources = s.sources(1)?;
                by_size!(item.bytes() * sources.len(), [1, 2, 4, 8, 16], store(s, item, sources))
            } else {
                let dests = s.dests(0)?;
                by_size!(item.bytes() * dests.len(), [1, 2, 4, 8, 16], load(s, item, dests))
            }
        }
        [] => None,
    }
}

/// The 32-bit words of each lane's bytes. An access of under four bytes fills part of the first.
type Words = [PerLane; 4];

fn load<const SIZE: usize>(s: &Statement, item: Type, dests: Vec<Register>) -> Option<Action> {
    let address = s.address(1, s.space())?;
    let kind = if s.has("nc") { ReadKind::NonCoherent } else { ReadKind::Plain };
    let pc = s.pc;
    // A parameter at a fixed address is the same for every lane, and needs no check but its bounds.
    let parameter = match s.fixed_address(1).map(Window::of) {
        Some((Window::Parameters, at)) if at.is_multiple_of(SIZE) => Some(at..at + SIZE),
        _ => None,
    };
    Some(action!(|warp, memory, mask| {
        let mut words: Words = [[0; 32]; 4];
        if let Some(bytes) = parameter.clone().and_then(|range| memory.parameters.get(range)) {
            for (index, word) in words.iter_mut().enumerate().take(SIZE.div_ceil(4)) {
                *word = [word_of::<SIZE>(bytes, index); 32];
            }
        } else {
            let accessor = memory.clock.accessor(warp.index, pc);
            let values = memory.load::<SIZE>(&address.resolve(&warp.registers), mask, &accessor, kind)?;
            for (index, word) in words.iter_mut().enumerate().take(SIZE.div_ceil(4)) {
                *word = staged!(|lane| word_of::<SIZE>(&values[lane], index));
            }
        }
        unpack(&mut warp.registers, &dests, item, mask, &words);
        Ok(())
    }))
}

#[inline(always)]
fn word_of<const SIZE: usize>(bytes: &[u8], index: usize) -> u32 {
    let mut word = [0; 4];
    word[..SIZE.min(4)].copy_from_slice(&bytes[4 * index..][..SIZE.min(4)]);
    u32::from_le_bytes(word)
}

/// A register that is wider than its item gets the item extended.
#[inline(always)]
fn unpack(registers: &mut RegisterFile, dests: &[Register], item: Type, mask: u32, words: &Words) {
    let width = item.width();
    for (index, dest) in dests.iter().enumerate() {
        let at = index * item.bytes();
        let word = &words[at / 4];
        if item.bytes() == 8 {
            registers.set_halves(*dest, mask, *word, words[at / 4 + 1]);
            continue;
        }
        let low = per_lane!(|lane| width.extend(word[lane] >> (at % 4 * 8)));
        registers.set(*dest, mask, low);
        if dest.is_wide() {
            let high = per_lane!(|lane| if item.is_signed() { (low[lane] as i32 >> 31) as u32 } else { 0 });
            registers.set(dest.high_half(), mask, high);
        }
    }
}

#[inline(always)]
fn pack(registers: &RegisterFile, sources: &[Register], item: Type) -> Words {
    let width = Type::Unsigned(item.bits()).width();
    let mut words: Words = [[0; 32]; 4];
    for (index, source) in sources.iter().enumerate() {
        let at = index * item.bytes();
        let low = registers.get(*source);
        let word = words[at / 4];
        words[at / 4] = per_lane!(|lane| word[lane] | width.extend(low[lane]) << (at % 4 * 8));
        if item.bytes() == 8 {
            words[at / 4 + 1] = *registers.get(source.high_half());
        }
    }
    words
}

fn store<const SIZE: usize>(s: &Statement, item: Type, sources: Vec<Register>) -> Option<Action> {
    let address = s.address(0, s.space())?;
    let pc = s.pc;
    Some(action!(|warp, memory, mask| {
        let words = pack(&warp.registers, &sources, item);
        let mut values = [[0; SIZE]; 32];
        for (lane, value) in values.iter_mut().enumerate() {
            for (part, word) in value.chunks_mut(4).zip(&words) {
                part.copy_from_slice(&word[lane].to_le_bytes()[..SIZE.min(4)]);
            }
        }
        let addresses = address.resolve(&warp.registers);
        let accessor = memory.clock.accessor(warp.index, pc);
        let mut rest = mask;
        while rest != 0 {
            rest &= !memory.store(&addresses, rest, &accessor, accessor.stamp.time, &values)?.mask;
        }
        Ok(())
    }))
}

fn copy<const SIZE: usize>(s: &Statement) -> Option<Action> {
    let to = s.address(0, StateSpace::Shared)?;
    let from = s.address(1, StateSpace::Global)?;
    // The operand after the size is the number of bytes to read, or a predicate that asks for none.
    let has_extra = s.operands.len() > 3 + usize::from(s.has("L2::cache_hint"));
    let (present, ignored) = match s.source(3) {
        _ if !has_extra => (s.source(2)?, None),
        Some(present) => (present, None),
        None => (s.source(2)?, Some(s.predicate(3)?)),
    };
    let pc = s.pc;
    Some(action!(|warp, memory, mask| {
        let accessor = memory.clock.accessor(warp.index, pc);
        let present = warp.registers.get(present);
        let reading =
            mask & ballot!(|lane| present[lane] != 0) & !ignored.map_or(0, |p| warp.registers.test(p));
        let whole = reading & ballot!(|lane| present[lane] == SIZE as u32);
        let sources = from.resolve(&warp.registers);
        let mut values = memory.load::<SIZE>(&sources, whole, &accessor, ReadKind::Plain)?;
        for lane in lanes::each(mask & !whole) {
            values[lane] = [0; SIZE];
            if has_lane(reading, lane) {
                read_part(memory, &sources, lane, &accessor, present[lane] as usize, &mut values[lane])?;
            }
        }

        let dests = to.resolve(&warp.registers);
        let mut rest = mask;
        while rest != 0 {
            let access = memory.store(&dests, rest, &accessor, AccessStamp::IN_FLIGHT, &values)?;
            rest &= !access.mask;
            warp.copies.start(access, SIZE, pc);
        }
        Ok(())
    }))
}

/// Reads the first `len` bytes of one lane's copy.
fn read_part(
    memory: &mut DeviceMemory,
    sources: &LaneAddresses,
    lane: usize,
    accessor: &Accessor,
    len: usize,
    value: &mut [u8],
) -> Result {
    let size = value.len();
    if len > size {
        return Err(KernelFault::new(format!(
            "out of bounds: lane {lane} asks for {len} bytes of a copy of {size}"
        )));
    }
    if !(sources.low[lane] as usize).is_multiple_of(size) {
        return Err(KernelFault::new(format!(
            "misaligned: lane {lane} copies {size} bytes from {:#x}",
            sources.of(lane)
        )));
    }
    for (at, byte) in value[..len].iter_mut().enumerate() {
        let low = [sources.low[lane] + at as u32; 32];
        [*byte] =
            memory.load(&LaneAddresses { low, ..*sources }, 1 << lane, accessor, ReadKind::Plain)?[lane];
    }
    Ok(())
}
