//! An allocation or a shared array, with what the checks know of it.

use super::races::ShadowPageTable;
use super::written::WrittenBytes;
use super::zeroed::ZeroedArray;

pub struct ShadowedBuffer {
    pub bytes: ZeroedArray<u8>,
    pub page_table: ShadowPageTable,
}

impl ShadowedBuffer {
    pub fn new(len: usize) -> Self {
        Self { bytes: ZeroedArray::new(len), page_table: ShadowPageTable::new(len) }
    }
}

/// Invariant: an unwritten byte is zero, so clearing a large allocation need not touch its memory.
pub struct GlobalAllocation {
    pub device: usize,
    pub buffer: ShadowedBuffer,
    pub written: WrittenBytes,
    pub tracking: RaceTracking,
    /// For each sector, the number of the block that last read it; made when traffic is first counted.
    pub sectors: Option<ZeroedArray<u32>>,
}

/// How closely the running launch's accesses to an allocation are followed.
#[derive(Clone, Copy, PartialEq)]
pub enum RaceTracking {
    Untouched,
    /// The launch has only read the allocation, this many times. Reads cannot race with each other, so they
    /// are set aside in case a write follows. Weights never get further.
    ReadOnly(usize),
    /// The launch has written the allocation, so every access goes into shadow memory.
    Full,
}

impl GlobalAllocation {
    pub fn new(device: usize, len: usize) -> Self {
        Self {
            device,
            buffer: ShadowedBuffer::new(len),
            written: WrittenBytes::none_of(len),
            tracking: RaceTracking::Untouched,
            sectors: None,
        }
    }
}
