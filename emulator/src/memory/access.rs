//! A warp's loads, stores and atomics.
//!
//! Invariant: no byte moves until its span has passed `locate`, which checks the state space, the card, the
//! bounds and the alignment.

use super::address::{Addresses, Space, Span, Window};
use super::buffer::{Allocation, Buffer, Watch};
use super::clock::{Actor, Stamp};
use super::races::{Check, Read};
use super::{EarlyRead, Memory};
use crate::fault::{Fault, Result};
use crate::machine::lanes::{self, Lanes, staged};

/// The number of reads of an allocation that are kept in case the launch goes on to write it.
const MAX_EARLY_READS: usize = 8192;

impl Memory {
    /// Lanes outside the mask get any value.
    #[inline(always)]
    pub fn load<const SIZE: usize>(
        &mut self,
        addresses: &Addresses,
        mask: u32,
        actor: &Actor,
        kind: Read,
    ) -> Result<Lanes<[u8; SIZE]>> {
        let mut values = [[0; SIZE]; 32];
        let mut rest = mask;
        while rest != 0 {
            let span = self.locate(addresses, rest, SIZE, actor)?;
            match span.window {
                Window::Global(index) => {
                    self.read_global::<SIZE>(index, &span, actor, kind, addresses.space)?
                }
                Window::Shared(index) => self.read_shared::<SIZE>(index, &span, actor)?,
                _ => {}
            }
            let (items, _) = self.bytes(span.window)[span.base..].as_chunks::<SIZE>();
            if rest == mask {
                for (value, offset) in values.iter_mut().zip(&span.offsets) {
                    *value = items[*offset as usize / SIZE];
                }
            } else {
                for lane in lanes::each(span.mask) {
                    values[lane] = items[span.offsets[lane] as usize / SIZE];
                }
            }
            rest &= !span.mask;
        }
        Ok(values)
    }

    /// Stores one span, and returns it. `time` is the actor's, or that of a copy in flight.
    #[inline(always)]
    pub fn store<const SIZE: usize>(
        &mut self,
        addresses: &Addresses,
        mask: u32,
        actor: &Actor,
        time: u32,
        values: &Lanes<[u8; SIZE]>,
    ) -> Result<Span> {
        let span = self.locate(addresses, mask, SIZE, actor)?;
        self.write(&span, actor, time, values)?;
        Ok(span)
    }

    /// One lane's atomic access, which returns the old value. `change` gives the new one, or `None` for a load.
    pub fn atomic(
        &mut self,
        addresses: &Addresses,
        lane: usize,
        size: usize,
        actor: &Actor,
        reads: bool,
        change: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64> {
        let span = self.locate(addresses, 1 << lane, size, actor)?;
        let at = span.at(lane);
        let mut old = [0; 8];
        old[..size].copy_from_slice(&self.bytes(span.window)[at..at + size]);
        let old = u64::from_le_bytes(old);
        let new = change(old);

        if let Window::Global(index) = span.window {
            self.watch_everything(index);
            let written = &mut live(&mut self.allocations, index).written;
            if reads && !written.covers(at, size) {
                return Err(unwritten(at, size));
            }
            written.set(at..at + size, true);
            if reads {
                self.fences.acquire(addresses.of(lane), actor, lane);
            }
            if new.is_some() {
                self.fences.release(addresses.of(lane), actor, lane);
            }
        }
        let (buffer, shared) = writable(&mut self.allocations, &mut self.shared, span.window)?;
        let check = Check { actor: *actor, fences: &self.fences, shared };
        for cell in self.history.of(&mut buffer.pages).at(at, size) {
            if reads {
                check.check_writer(cell.writer, lane, Read::Atomic)?;
            }
            if new.is_some() {
                check.write_atomically(cell, lane)?;
            }
        }
        if let Some(new) = new {
            buffer.bytes[at..at + size].copy_from_slice(&new.to_le_bytes()[..size]);
        }
        Ok(old)
    }

    /// Turns some lanes of a copy in flight into writes that happen now.
    pub(super) fn land(&mut self, span: &Span, mask: u32, size: usize, actor: &Actor) {
        let Window::Shared(index) = span.window else { unreachable!("copies go to shared memory") };
        let mut cells = self.history.of(&mut self.shared[index].pages);
        for lane in lanes::each(mask) {
            for cell in cells.at(span.at(lane), size) {
                cell.writer = actor.lane(lane);
            }
        }
    }

    /// The first span of an access, with offsets into `bytes`.
    #[inline(always)]
    fn locate(&self, addresses: &Addresses, mask: u32, size: usize, actor: &Actor) -> Result<Span> {
        let mut span = addresses.first_span(mask);
        let last_offset = self.len(span.window).and_then(|len| len.checked_sub(span.base + size));
        let limit = u32::try_from(last_offset.unwrap_or(0)).unwrap_or(u32::MAX);
        let misalignment = size as u32 - 1;
        let flaws =
            staged!(|lane| span.offsets[lane].saturating_sub(limit) | span.offsets[lane] & misalignment);
        if last_offset.is_none() || lanes::union(&flaws) != 0 || !span.window.is_in(addresses.space) {
            return Err(self.bad_address(addresses, span.mask, size));
        }
        if span.window == Window::Local {
            span.base = 32 * actor.stamp.warp() as usize * self.local_bytes;
            for (lane, offset) in span.offsets.iter_mut().enumerate() {
                *offset += (lane * self.local_bytes) as u32;
            }
        }
        Ok(span)
    }

    /// The size of what is in a window, if the running kernel may touch it.
    #[inline(always)]
    fn len(&self, window: Window) -> Option<usize> {
        match window {
            Window::Global(index) => {
                let allocation = self.allocations.get(index)?.as_ref()?;
                (allocation.card == self.card).then(|| allocation.buffer.bytes.len())
            }
            Window::Shared(index) => Some(self.shared.get(index)?.bytes.len()),
            Window::Parameters => Some(self.parameters.len()),
            Window::Local => Some(self.local_bytes),
            Window::Nothing => None,
        }
    }

    #[inline(always)]
    fn bytes(&mut self, window: Window) -> &[u8] {
        match window {
            Window::Global(index) => &live(&mut self.allocations, index).buffer.bytes,
            Window::Shared(index) => &self.shared[index].bytes,
            Window::Parameters => &self.parameters,
            Window::Local => &self.local,
            Window::Nothing => &[],
        }
    }

    #[cold]
    fn bad_address(&self, addresses: &Addresses, mask: u32, size: usize) -> Box<Fault> {
        let problem = |lane: usize| {
            let address = addresses.of(lane);
            let (window, at) = Window::of(address);
            if let Window::Global(index) = window
                && let Some(Some(allocation)) = self.allocations.get(index)
                && allocation.card != self.card
            {
                let cards = format!("memory of card {} from card {}", allocation.card, self.card);
                return Some(format!("wrong card: lane {lane} touches {cards}"));
            }
            let Some(len) = self.len(window) else {
                return Some(format!(
                    "out of bounds: lane {lane} names {address:#x}, which is in no live buffer"
                ));
            };
            let buffer = match window {
                Window::Global(_) => "an allocation",
                Window::Shared(0) => "dynamic shared memory",
                Window::Shared(_) => "a shared array",
                Window::Parameters => "parameters",
                _ => "local memory",
            };
            let kind = if !window.is_in(addresses.space) {
                "wrong state space"
            } else if at + size > len {
                "out of bounds"
            } else if !at.is_multiple_of(size) {
                "misaligned"
            } else {
                return None;
            };
            Some(format!("{kind}: lane {lane} names {size} bytes at offset {at} of {buffer} of {len} bytes"))
        };
        Fault::new(lanes::each(mask).find_map(problem).expect("some lane has a bad address"))
    }

    #[inline(always)]
    fn read_global<const SIZE: usize>(
        &mut self,
        index: usize,
        span: &Span,
        actor: &Actor,
        kind: Read,
        space: Space,
    ) -> Result {
        let allocation = live(&mut self.allocations, index);
        if !allocation.written.is_complete() {
            check_written(allocation, span, SIZE)?;
        }
        if let Some(counter) = &mut self.counter
            && space != Space::Constant
        {
            counter.read_global(allocation, span, SIZE);
        }
        let reads = match allocation.watch {
            Watch::Reads(MAX_EARLY_READS) => return Ok(()),
            Watch::Reads(reads) => reads,
            Watch::Untouched => {
                self.touched_allocations.push(index);
                0
            }
            Watch::Everything => {
                let check = Check { actor: *actor, fences: &self.fences, shared: false };
                let mut cells = self.history.of(&mut allocation.buffer.pages);
                for lane in lanes::each(span.mask) {
                    for cell in cells.at(span.at(lane), SIZE) {
                        check.read(cell, lane, kind)?;
                    }
                }
                return Ok(());
            }
        };
        allocation.watch = Watch::Reads(reads + 1);
        self.early_reads.push(EarlyRead { span: span.clone(), size: SIZE, actor: *actor });
        Ok(())
    }

    #[inline(always)]
    fn read_shared<const SIZE: usize>(&mut self, index: usize, span: &Span, actor: &Actor) -> Result {
        if let Some(counter) = &mut self.counter {
            counter.touch_shared(span, SIZE);
        }
        let check = Check { actor: *actor, fences: &self.fences, shared: true };
        let mut cells = self.history.of(&mut self.shared[index].pages);
        for lane in lanes::each(span.mask) {
            for cell in cells.at(span.at(lane), SIZE) {
                check.read(cell, lane, Read::Plain)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn write<const SIZE: usize>(
        &mut self,
        span: &Span,
        actor: &Actor,
        time: u32,
        values: &Lanes<[u8; SIZE]>,
    ) -> Result {
        match span.window {
            Window::Local => {
                for lane in lanes::each(span.mask) {
                    self.local[span.at(lane)..][..SIZE].copy_from_slice(&values[lane]);
                }
                return Ok(());
            }
            Window::Global(index) => {
                self.watch_everything(index);
                mark_written(live(&mut self.allocations, index), span, SIZE);
            }
            _ => {
                if let Some(counter) = &mut self.counter {
                    counter.touch_shared(span, SIZE);
                }
            }
        }
        let (buffer, shared) = writable(&mut self.allocations, &mut self.shared, span.window)?;
        let check = Check { actor: *actor, fences: &self.fences, shared };
        let mut cells = self.history.of(&mut buffer.pages);
        let (items, _) = buffer.bytes.as_chunks_mut::<SIZE>();
        for lane in lanes::each(span.mask) {
            let item = &mut items[span.at(lane) / SIZE];
            let mut stamp: Stamp = actor.lane(lane);
            stamp.time = time;
            for cell in cells.at(span.at(lane), SIZE) {
                check.write(cell, lane, stamp, || *item == values[lane])?;
            }
            *item = values[lane];
        }
        Ok(())
    }

    /// Starts an allocation's history with the reads that were set aside.
    fn watch_everything(&mut self, index: usize) {
        let allocation = live(&mut self.allocations, index);
        match std::mem::replace(&mut allocation.watch, Watch::Everything) {
            Watch::Everything => {}
            Watch::Untouched => self.touched_allocations.push(index),
            Watch::Reads(_) => {
                let mut cells = self.history.of(&mut allocation.buffer.pages);
                for read in self.early_reads.iter().filter(|read| read.span.window == Window::Global(index)) {
                    let check = Check { actor: read.actor, fences: &self.fences, shared: false };
                    for lane in lanes::each(read.span.mask) {
                        for cell in cells.at(read.span.at(lane), read.size) {
                            check.note_reader(cell, lane);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn live(allocations: &mut [Option<Box<Allocation>>], index: usize) -> &mut Allocation {
    allocations[index].as_mut().expect("the span was located")
}

/// The buffer in a window that threads can race on, and whether it is shared memory.
#[inline(always)]
fn writable<'a>(
    allocations: &'a mut [Option<Box<Allocation>>],
    shared: &'a mut [Buffer],
    window: Window,
) -> Result<(&'a mut Buffer, bool)> {
    match window {
        Window::Global(index) => Ok((&mut live(allocations, index).buffer, false)),
        Window::Shared(index) => Ok((&mut shared[index], true)),
        _ => Err(Fault::new("wrong state space: a store to a parameter, or an atomic on private memory")),
    }
}

fn check_written(allocation: &Allocation, span: &Span, size: usize) -> Result {
    match (0..32).map(|lane| span.at(lane)).find(|at| !allocation.written.covers(*at, size)) {
        Some(at) => Err(unwritten(at, size)),
        None => Ok(()),
    }
}

fn mark_written(allocation: &mut Allocation, span: &Span, size: usize) {
    if allocation.written.is_complete() {
        return;
    }
    for at in lanes::each(span.mask).map(|lane| span.at(lane)) {
        if !allocation.written.covers(at, size) {
            allocation.written.set(at..at + size, true);
        }
    }
}

fn unwritten(at: usize, size: usize) -> Box<Fault> {
    Fault::new(format!(
        "unwritten: reads {size} bytes at offset {at} of an allocation before they are written"
    ))
}
