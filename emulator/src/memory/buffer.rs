//! An allocation or a shared array, with what the checks know of it.

use super::history::Pages;
use super::written::Written;
use super::zeroed::Zeroed;

pub struct Buffer {
    pub bytes: Zeroed<u8>,
    pub pages: Pages,
}

impl Buffer {
    pub fn new(len: usize) -> Self {
        Self { bytes: Zeroed::new(len), pages: Pages::new(len) }
    }
}

/// Invariant: an unwritten byte is zero, so clearing a large allocation need not touch its memory.
pub struct Allocation {
    pub card: usize,
    pub buffer: Buffer,
    pub written: Written,
    pub watch: Watch,
    /// For each sector, the number of the block that last read it; made when traffic is first counted.
    pub sectors: Option<Zeroed<u32>>,
}

/// How closely the running launch's accesses to an allocation are followed.
#[derive(Clone, Copy, PartialEq)]
pub enum Watch {
    Untouched,
    /// The launch has only read it, this many times. Reads cannot race with each other, so they are set aside
    /// in case a write follows. Weights never get further.
    Reads(usize),
    /// The launch has written it, so every access goes into the history.
    Everything,
}

impl Allocation {
    pub fn new(card: usize, len: usize) -> Self {
        Self {
            card,
            buffer: Buffer::new(len),
            written: Written::nothing_of(len),
            watch: Watch::Untouched,
            sectors: None,
        }
    }
}
