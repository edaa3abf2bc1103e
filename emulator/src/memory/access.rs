//! A warp's loads, stores and atomics.
//!
//! Invariant: no byte moves until its access has passed `locate`, which checks the state space, the device,
//! the bounds and the alignment.

use super::address::{LaneAddresses, StateSpace, Window, WindowAccess};
use super::buffer::{GlobalAllocation, RaceTracking, ShadowedBuffer};
use super::races::{Accessor, RaceCheck, ReadKind};
use super::state::{DeviceMemory, EarlyRead};
use crate::fault::{KernelFault, Result};
use crate::lanes::{self, PerLane, staged};

/// The number of reads of an allocation that are kept in case the launch goes on to write it.
const MAX_EARLY_READS: usize = 8192;

impl DeviceMemory {
    /// Loads a value for each lane of `mask`. The other lanes get any value.
    #[inline(always)]
    pub fn load<const SIZE: usize>(
        &mut self,
        addresses: &LaneAddresses,
        mask: u32,
        accessor: &Accessor,
        kind: ReadKind,
    ) -> Result<PerLane<[u8; SIZE]>> {
        let mut values = [[0; SIZE]; 32];
        let mut rest = mask;
        while rest != 0 {
            let access = self.locate(addresses, rest, SIZE, accessor)?;
            match access.window {
                Window::Global(index) => {
                    self.read_global::<SIZE>(index, &access, accessor, kind, addresses.space)?
                }
                Window::Shared(index) => self.read_shared::<SIZE>(index, &access, accessor)?,
                _ => {}
            }
            let (items, _) = self.bytes(access.window)[access.base..].as_chunks::<SIZE>();
            if rest == mask {
                for (value, offset) in values.iter_mut().zip(&access.offsets) {
                    *value = items[*offset as usize / SIZE];
                }
            } else {
                for lane in lanes::each(access.mask) {
                    values[lane] = items[access.offsets[lane] as usize / SIZE];
                }
            }
            rest &= !access.mask;
        }
        Ok(values)
    }

    /// Stores for the lanes in the first window, and returns their access. `time` is the accessor's, or
    /// `AccessStamp::IN_FLIGHT` for a `cp.async`.
    #[inline(always)]
    pub fn store<const SIZE: usize>(
        &mut self,
        addresses: &LaneAddresses,
        mask: u32,
        accessor: &Accessor,
        time: u32,
        values: &PerLane<[u8; SIZE]>,
    ) -> Result<WindowAccess> {
        let access = self.locate(addresses, mask, SIZE, accessor)?;
        self.write(&access, accessor, time, values)?;
        Ok(access)
    }

    /// One lane's atomic access, which returns the old value. `change` gives the new one, or `None` for a
    /// load.
    pub fn atomic(
        &mut self,
        addresses: &LaneAddresses,
        lane: usize,
        size: usize,
        accessor: &Accessor,
        reads: bool,
        change: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<u64> {
        let access = self.locate(addresses, 1 << lane, size, accessor)?;
        let at = access.at(lane);
        let mut old = [0; 8];
        old[..size].copy_from_slice(&self.bytes(access.window)[at..at + size]);
        let old = u64::from_le_bytes(old);
        let new = change(old);

        if let Window::Global(index) = access.window {
            self.track_fully(index);
            let written = &mut live(&mut self.allocations, index).written;
            if reads && !written.covers(at, size) {
                return Err(unwritten(at, size));
            }
            written.set(at..at + size, true);
            if reads {
                self.fences.acquire(addresses.of(lane), accessor, lane);
            }
            if new.is_some() {
                self.fences.release(addresses.of(lane), accessor, lane);
            }
        }
        let (buffer, shared) = writable(&mut self.allocations, &mut self.shared, access.window)?;
        let check = RaceCheck { accessor: *accessor, fences: &self.fences, shared };
        for cell in self.shadow.of(&mut buffer.page_table).at(at, size) {
            if reads {
                check.check_writer(cell.writer, lane, ReadKind::Atomic)?;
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
    pub(super) fn complete_copy(
        &mut self,
        access: &WindowAccess,
        mask: u32,
        size: usize,
        accessor: &Accessor,
    ) {
        let Window::Shared(index) = access.window else { unreachable!("copies go to shared memory") };
        let mut cells = self.shadow.of(&mut self.shared[index].page_table);
        for lane in lanes::each(mask) {
            for cell in cells.at(access.at(lane), size) {
                cell.writer = accessor.lane(lane);
            }
        }
    }

    /// Checks the addresses of the lanes in the first window, and gives their offsets into `bytes`.
    #[inline(always)]
    fn locate(
        &self,
        addresses: &LaneAddresses,
        mask: u32,
        size: usize,
        accessor: &Accessor,
    ) -> Result<WindowAccess> {
        let mut access = addresses.first_window_access(mask);
        let last_offset = self.len(access.window).and_then(|len| len.checked_sub(access.base + size));
        let limit = u32::try_from(last_offset.unwrap_or(0)).unwrap_or(u32::MAX);
        let misalignment = size as u32 - 1;
        let violations =
            staged!(|lane| access.offsets[lane].saturating_sub(limit) | access.offsets[lane] & misalignment);
        if last_offset.is_none() || lanes::union(&violations) != 0 || !access.window.is_in(addresses.space) {
            return Err(self.bad_address(addresses, access.mask, size));
        }
        if access.window == Window::Local {
            access.base = 32 * accessor.stamp.warp() as usize * self.local_bytes;
            for (lane, offset) in access.offsets.iter_mut().enumerate() {
                *offset += (lane * self.local_bytes) as u32;
            }
        }
        Ok(access)
    }

    /// The size of what is in a window, if the running kernel may touch it.
    #[inline(always)]
    fn len(&self, window: Window) -> Option<usize> {
        match window {
            Window::Global(index) => {
                let allocation = self.allocations.get(index)?.as_ref()?;
                (allocation.device == self.device).then(|| allocation.buffer.bytes.len())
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
    fn bad_address(&self, addresses: &LaneAddresses, mask: u32, size: usize) -> Box<KernelFault> {
        let problem = |lane: usize| {
            let address = addresses.of(lane);
            let (window, at) = Window::of(address);
            if let Window::Global(index) = window
                && let Some(Some(allocation)) = self.allocations.get(index)
                && allocation.device != self.device
            {
                let devices = format!("memory of card {} from card {}", allocation.device, self.device);
                return Some(format!("wrong card: lane {lane} touches {devices}"));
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
        KernelFault::new(lanes::each(mask).find_map(problem).expect("some lane has a bad address"))
    }

    #[inline(always)]
    fn read_global<const SIZE: usize>(
        &mut self,
        index: usize,
        access: &WindowAccess,
        accessor: &Accessor,
        kind: ReadKind,
        space: StateSpace,
    ) -> Result {
        let allocation = live(&mut self.allocations, index);
        if !allocation.written.is_complete() {
            check_written(allocation, access, SIZE)?;
        }
        if let Some(counter) = &mut self.counter
            && space != StateSpace::Constant
        {
            counter.read_global(allocation, access, SIZE);
        }
        let reads = match allocation.tracking {
            RaceTracking::ReadOnly(MAX_EARLY_READS) => return Ok(()),
            RaceTracking::ReadOnly(reads) => reads,
            RaceTracking::Untouched => {
                self.touched_allocations.push(index);
                0
            }
            RaceTracking::Full => {
                let check = RaceCheck { accessor: *accessor, fences: &self.fences, shared: false };
                let mut cells = self.shadow.of(&mut allocation.buffer.page_table);
                for lane in lanes::each(access.mask) {
                    for cell in cells.at(access.at(lane), SIZE) {
                        check.read(cell, lane, kind)?;
                    }
                }
                return Ok(());
            }
        };
        allocation.tracking = RaceTracking::ReadOnly(reads + 1);
        self.early_reads.push(EarlyRead { access: access.clone(), size: SIZE, accessor: *accessor });
        Ok(())
    }

    #[inline(always)]
    fn read_shared<const SIZE: usize>(
        &mut self,
        index: usize,
        access: &WindowAccess,
        accessor: &Accessor,
    ) -> Result {
        if let Some(counter) = &mut self.counter {
            counter.count_bank_conflicts(access, SIZE);
            counter.traffic.shared_bytes_read += u64::from(access.mask.count_ones()) * SIZE as u64;
        }
        let check = RaceCheck { accessor: *accessor, fences: &self.fences, shared: true };
        let mut cells = self.shadow.of(&mut self.shared[index].page_table);
        for lane in lanes::each(access.mask) {
            for cell in cells.at(access.at(lane), SIZE) {
                check.read(cell, lane, ReadKind::Plain)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn write<const SIZE: usize>(
        &mut self,
        access: &WindowAccess,
        accessor: &Accessor,
        time: u32,
        values: &PerLane<[u8; SIZE]>,
    ) -> Result {
        match access.window {
            Window::Local => {
                for lane in lanes::each(access.mask) {
                    self.local[access.at(lane)..][..SIZE].copy_from_slice(&values[lane]);
                }
                return Ok(());
            }
            Window::Global(index) => {
                self.track_fully(index);
                mark_written(live(&mut self.allocations, index), access, SIZE);
            }
            _ => {
                if let Some(counter) = &mut self.counter {
                    counter.count_bank_conflicts(access, SIZE);
                }
            }
        }
        let (buffer, shared) = writable(&mut self.allocations, &mut self.shared, access.window)?;
        let check = RaceCheck { accessor: *accessor, fences: &self.fences, shared };
        let mut cells = self.shadow.of(&mut buffer.page_table);
        let (items, _) = buffer.bytes.as_chunks_mut::<SIZE>();
        for lane in lanes::each(access.mask) {
            let item = &mut items[access.at(lane) / SIZE];
            let mut stamp = accessor.lane(lane);
            stamp.time = time;
            for cell in cells.at(access.at(lane), SIZE) {
                check.write(cell, lane, stamp, || *item == values[lane])?;
            }
            *item = values[lane];
        }
        Ok(())
    }

    /// Starts an allocation's shadow memory with the reads that were set aside.
    fn track_fully(&mut self, index: usize) {
        let allocation = live(&mut self.allocations, index);
        match std::mem::replace(&mut allocation.tracking, RaceTracking::Full) {
            RaceTracking::Full => {}
            RaceTracking::Untouched => self.touched_allocations.push(index),
            RaceTracking::ReadOnly(_) => {
                let mut cells = self.shadow.of(&mut allocation.buffer.page_table);
                for read in self.early_reads.iter().filter(|read| read.access.window == Window::Global(index))
                {
                    let check = RaceCheck { accessor: read.accessor, fences: &self.fences, shared: false };
                    for lane in lanes::each(read.access.mask) {
                        for cell in cells.at(read.access.at(lane), read.size) {
                            check.note_reader(cell, lane);
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn live(allocations: &mut [Option<Box<GlobalAllocation>>], index: usize) -> &mut GlobalAllocation {
    allocations[index].as_mut().expect("the access was located")
}

/// The buffer in a window that threads can race on, and whether it is shared memory.
#[inline(always)]
fn writable<'a>(
    allocations: &'a mut [Option<Box<GlobalAllocation>>],
    shared: &'a mut [ShadowedBuffer],
    window: Window,
) -> Result<(&'a mut ShadowedBuffer, bool)> {
    match window {
        Window::Global(index) => Ok((&mut live(allocations, index).buffer, false)),
        Window::Shared(index) => Ok((&mut shared[index], true)),
        _ => {
            Err(KernelFault::new("wrong state space: a store to a parameter, or an atomic on private memory"))
        }
    }
}

fn check_written(allocation: &GlobalAllocation, access: &WindowAccess, size: usize) -> Result {
    match (0..32).map(|lane| access.at(lane)).find(|at| !allocation.written.covers(*at, size)) {
        Some(at) => Err(unwritten(at, size)),
        None => Ok(()),
    }
}

fn mark_written(allocation: &mut GlobalAllocation, access: &WindowAccess, size: usize) {
    if allocation.written.is_complete() {
        return;
    }
    for at in lanes::each(access.mask).map(|lane| access.at(lane)) {
        if !allocation.written.covers(at, size) {
            allocation.written.set(at..at + size, true);
        }
    }
}

fn unwritten(at: usize, size: usize) -> Box<KernelFault> {
    KernelFault::new(format!(
        "unwritten: reads {size} bytes at offset {at} of an allocation before they are written"
    ))
}
