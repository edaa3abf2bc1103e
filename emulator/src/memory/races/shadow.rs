//! Shadow memory: the last writer and the readers of the bytes that a launch has touched.
//!
//! Invariant: a page has cells only once it is touched, and each cell is as wide as the narrowest access to
//! that page. So all the bytes of a cell have the same history, and wide accesses are cheap to check.

use super::clock::AccessStamp;
use crate::memory::zeroed::ZeroedArray;

const PAGE: usize = 1024;
/// The widest access is 16 bytes. A page at level `n` has cells of `1 << (LEVELS - n)` bytes.
const LEVELS: u32 = 5;
const LEVEL_BITS: u32 = 7;
/// The number of cells that are kept for the next launch.
const KEPT_CELLS: usize = 4 << 20;

#[derive(Clone, Copy, Default)]
pub struct ShadowCell {
    pub writer: AccessStamp,
    pub reader: AccessStamp,
}

/// Where the cells of one buffer are.
pub struct ShadowPageTable {
    /// For each page, the index of its first cell, with its level in the low bits; zero if it has no cells.
    table: ZeroedArray<u32>,
    touched: Vec<usize>,
}

impl ShadowPageTable {
    pub fn new(bytes: usize) -> Self {
        Self { table: ZeroedArray::new(bytes.div_ceil(PAGE)), touched: Vec::new() }
    }

    pub fn clear(&mut self) {
        for page in self.touched.drain(..) {
            self.table[page] = 0;
        }
    }
}

/// The cells of every buffer.
#[derive(Default)]
pub struct ShadowMemory {
    cells: Vec<ShadowCell>,
}

impl ShadowMemory {
    /// Every [`ShadowPageTable`] must be cleared too.
    pub fn clear(&mut self) {
        self.cells.clear();
        self.cells.shrink_to(KEPT_CELLS);
    }

    pub fn of<'a>(&'a mut self, pages: &'a mut ShadowPageTable) -> BufferShadow<'a> {
        BufferShadow { cells: &mut self.cells, table: &mut pages.table, touched: &mut pages.touched }
    }
}

/// The history of one buffer.
pub struct BufferShadow<'a> {
    cells: &'a mut Vec<ShadowCell>,
    table: &'a mut [u32],
    touched: &'a mut Vec<usize>,
}

impl BufferShadow<'_> {
    /// The cells of an aligned access.
    #[inline(always)]
    pub fn at(&mut self, at: usize, size: usize) -> &mut [ShadowCell] {
        let level = LEVELS - size.trailing_zeros();
        let mut entry = self.table[at / PAGE];
        if entry & LEVEL_BITS < level {
            entry = refine(self.cells, self.table, self.touched, at / PAGE, level);
        }
        let shift = LEVELS - (entry & LEVEL_BITS);
        let first = (entry & !LEVEL_BITS) as usize + ((at % PAGE) >> shift);
        &mut self.cells[first..first + (size >> shift)]
    }
}

/// Gives a page narrower cells, each with the history of the cell that it was part of.
#[cold]
fn refine(
    cells: &mut Vec<ShadowCell>,
    table: &mut [u32],
    touched: &mut Vec<usize>,
    page: usize,
    level: u32,
) -> u32 {
    let first = cells.len();
    let count = PAGE >> (LEVELS - level);
    cells.resize(first + count, ShadowCell::default());
    match table[page] {
        0 => touched.push(page),
        old => {
            let old_first = (old & !LEVEL_BITS) as usize;
            let shift = level - (old & LEVEL_BITS);
            for index in 0..count {
                cells[first + index] = cells[old_first + (index >> shift)];
            }
        }
    }
    table[page] = u32::try_from(first).expect("a launch needs fewer than 2^32 cells") | level;
    table[page]
}
