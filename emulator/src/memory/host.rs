//! What the host does to global memory: allocating, freeing, filling and copying.

use std::ops::Range;

use super::address::{Window, global_address};
use super::buffer::GlobalAllocation;
use super::state::DeviceMemory;

/// What the host gets for an unwritten byte: NaN, or -1.
const POISON: u8 = 0xff;

impl DeviceMemory {
    pub fn allocate(&mut self, device: usize, len: usize) -> u64 {
        self.allocations.push(Some(Box::new(GlobalAllocation::new(device, len))));
        global_address(self.allocations.len() - 1)
    }

    /// Returns the allocation's device and size.
    pub fn free(&mut self, address: u64) -> Result<(usize, usize), String> {
        let freed = match Window::of(address) {
            (Window::Global(index), 0) => self.allocations.get_mut(index).and_then(Option::take),
            _ => None,
        };
        let freed =
            freed.ok_or_else(|| format!("bad free: {address:#x} is not the start of a live allocation"))?;
        Ok((freed.device, freed.buffer.bytes.len()))
    }

    pub fn upload(&mut self, to: u64, bytes: &[u8]) -> Result<(), String> {
        let (allocation, range) = self.range(to, bytes.len())?;
        allocation.buffer.bytes[range.clone()].copy_from_slice(bytes);
        allocation.written.set(range, true);
        Ok(())
    }

    pub fn read_back(&mut self, from: u64, bytes: &mut [u8]) -> Result<(), String> {
        let (allocation, range) = self.range(from, bytes.len())?;
        bytes.copy_from_slice(&allocation.buffer.bytes[range.clone()]);
        for gap in allocation.written.gaps(range.clone()) {
            bytes[gap.start - range.start..gap.end - range.start].fill(POISON);
        }
        Ok(())
    }

    pub fn fill(&mut self, to: u64, value: u8, len: usize) -> Result<(), String> {
        let (allocation, range) = self.range(to, len)?;
        let zero_already = if value == 0 { allocation.written.gaps(range.clone()) } else { Vec::new() };
        let mut at = range.start;
        for gap in zero_already {
            allocation.buffer.bytes[at..gap.start].fill(value);
            at = gap.end;
        }
        allocation.buffer.bytes[at..range.end].fill(value);
        allocation.written.set(range, true);
        Ok(())
    }

    /// The copy of an unwritten byte is unwritten.
    pub fn copy(&mut self, to: u64, from: u64, len: usize) -> Result<(), String> {
        let (source, from_range) = self.range(from, len)?;
        let bytes = source.buffer.bytes[from_range.clone()].to_vec();
        let gaps = source.written.gaps(from_range.clone());
        if to.abs_diff(from) < len as u64 && to != from {
            return Err(format!("overlap: a copy of {len} bytes from {from:#x} to {to:#x}"));
        }
        self.upload(to, &bytes)?;
        let (target, to_range) = self.range(to, len)?;
        for gap in gaps {
            let start = to_range.start + (gap.start - from_range.start);
            target.written.set(start..start + gap.len(), false);
        }
        Ok(())
    }

    fn range(&mut self, address: u64, len: usize) -> Result<(&mut GlobalAllocation, Range<usize>), String> {
        let (window, at) = Window::of(address);
        let allocation = match window {
            Window::Global(index) => self.allocations.get_mut(index).and_then(Option::as_mut),
            _ => None,
        };
        let Some(allocation) = allocation else {
            return Err(format!(
                "out of bounds: the host names {address:#x}, which is in no live allocation"
            ));
        };
        let size = allocation.buffer.bytes.len();
        if at.saturating_add(len) > size {
            return Err(format!(
                "out of bounds: the host names {len} bytes at offset {at} of an allocation of {size}"
            ));
        }
        Ok((allocation, at..at + len))
    }
}
