//! Counts what a kernel's speed on a GPU depends on: the global bytes that it reads, and bank conflicts.

use super::address::WindowAccess;
use super::buffer::GlobalAllocation;
use super::zeroed::ZeroedArray;
use crate::lanes::{self, ALL};

/// The unit in which a GPU reads global memory.
const SECTOR: usize = 32;
const BANKS: usize = 32;

#[derive(Default)]
pub struct Traffic {
    pub bytes_read: u64,
    /// The sum over blocks of the distinct sectors that each read.
    pub block_bytes_read: u64,
    pub distinct_bytes_read: u64,
    pub shared_bytes_read: u64,
    /// The extra passes that shared accesses needed.
    pub bank_conflicts: u64,
}

/// The counter numbers blocks across launches, so that nothing has to be cleared between them.
#[derive(Default)]
pub struct TrafficCounter {
    pub traffic: Traffic,
    block: u32,
    first_block_of_launch: u32,
}

impl TrafficCounter {
    pub fn begin_launch(&mut self) {
        self.first_block_of_launch = self.block + 1;
    }

    pub fn begin_block(&mut self) {
        self.block += 1;
    }

    pub fn read_global(&mut self, allocation: &mut GlobalAllocation, access: &WindowAccess, size: usize) {
        let count = allocation.buffer.bytes.len().div_ceil(SECTOR);
        let sectors = &mut allocation.sectors.get_or_insert_with(|| ZeroedArray::new(count))[..];
        let mut new_to_block = 0;
        let mut new_to_launch = 0;
        for lane in 0..32 {
            let last_reader = std::mem::replace(&mut sectors[access.at(lane) / SECTOR], self.block);
            new_to_block += usize::from(last_reader != self.block);
            new_to_launch += usize::from(last_reader < self.first_block_of_launch);
        }
        self.traffic.bytes_read += u64::from(access.mask.count_ones()) * size as u64;
        self.traffic.block_bytes_read += (new_to_block * SECTOR) as u64;
        self.traffic.distinct_bytes_read += (new_to_launch * SECTOR) as u64;
    }

    /// Counts the extra passes of an access to shared memory. A pass serves 128 bytes' worth of lanes, and
    /// one word from each bank.
    pub fn count_bank_conflicts(&mut self, access: &WindowAccess, size: usize) {
        // Aligned accesses of one size share all of their banks or none, so a unit stands for its words.
        let shift = size.max(4).trailing_zeros();
        let width = (4 * BANKS) >> shift;
        for first in (0..32).step_by(width) {
            let mut units = [0; 32];
            let mut count = 0;
            let mut depths = [0; BANKS];
            for lane in lanes::each(access.mask & (ALL >> (32 - width) << first)) {
                let unit = access.offsets[lane] >> shift;
                let depth = &mut depths[unit as usize & (width - 1)];
                if *depth == 0 || !units[..count].contains(&unit) {
                    units[count] = unit;
                    count += 1;
                    *depth += 1;
                }
            }
            let passes: u8 = depths.into_iter().fold(1, u8::max);
            self.traffic.bank_conflicts += u64::from(passes - 1);
        }
    }
}
