//! Prefetches cached rows a few lines at a time, in the order in which they will be read, so that memory and
//! arithmetic work at once.

use std::ops::Range;

use super::problem::{QueryBlock, TILE};
use crate::cpu::kv_rows::HostRows;
use crate::cpu::simd::{CACHE_LINE, Simd};

/// How many bytes the prefetcher is ahead when a tile begins, beyond that tile's keys.
const LEAD: usize = 8192;

pub struct Prefetcher<'a> {
    run: &'a [u8],
    later: std::vec::IntoIter<&'a [u8]>,
    /// The bytes of one tile in all stores.
    tile_bytes: usize,
    /// The bytes left to prefetch in this phase of the tile.
    bytes: usize,
    bytes_per_step: usize,
}

impl<'a> Prefetcher<'a> {
    /// Prefetches each tile of `keys`, from each of `stores` in turn.
    #[inline(always)]
    pub fn new<S: Simd>(s: S, stores: &[&'a HostRows], block: &QueryBlock, keys: Range<usize>) -> Self {
        let mut runs = Vec::new();
        for start in keys.clone().step_by(TILE) {
            let tile = start..keys.end.min(start + TILE);
            let neighbours = if block.selected.is_some() { 1 } else { tile.len() };
            for store in stores {
                let run = |key| store.rows(block.slot(key), neighbours, block.kv_head);
                runs.extend(tile.clone().step_by(neighbours).map(run));
            }
        }
        let bytes_of = |store: &&HostRows| store.rows(0, TILE, 0).len();
        let bytes = bytes_of(&stores[0]) + LEAD;
        let tile_bytes = stores.iter().map(bytes_of).sum();
        let mut prefetcher =
            Self { run: &[], later: runs.into_iter(), tile_bytes, bytes, bytes_per_step: bytes };
        prefetcher.step(s);
        prefetcher
    }

    /// The next `steps` steps are to prefetch this many sixteenths of a tile.
    #[inline(always)]
    pub fn pace(&mut self, sixteenths: usize, steps: usize) {
        self.bytes += self.tile_bytes * sixteenths / 16;
        self.bytes_per_step = self.bytes.div_ceil(steps.max(1)).next_multiple_of(CACHE_LINE);
    }

    #[inline(always)]
    pub fn step<S: Simd>(&mut self, s: S) {
        if self.bytes == 0 {
            return;
        }
        let mut bytes = self.bytes_per_step.min(self.bytes);
        self.bytes -= bytes;
        while bytes > self.run.len() {
            s.prefetch_all(self.run.as_ptr(), self.run.len());
            bytes -= self.run.len();
            self.run = &[];
            let Some(run) = self.later.next() else { return };
            self.run = run;
        }
        s.prefetch_all(self.run.as_ptr(), bytes);
        self.run = &self.run[bytes..];
    }
}
