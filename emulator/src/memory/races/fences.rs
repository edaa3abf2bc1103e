//! Orders the accesses of different blocks, through fences and atomics.
//!
//! An access of one block comes before an access of a later block when there is a chain: the access, a fence,
//! an atomic, an atomic of the later block on the same address, and the later access. The two ends of each
//! link within a block must be one thread's, or have a barrier between them.

use std::collections::HashMap;
use std::ops::Range;

use super::clock::{AccessStamp, Accessor, SEVERAL};
use crate::lanes;

/// The accesses of a block that an atomic made visible.
struct Release {
    /// The time at which the block started.
    block: u32,
    /// For each thread, the time before which its accesses are visible.
    before: Vec<u32>,
}

/// An atomic of the running block, on an address at which something was released.
struct Acquire {
    list: usize,
    stamp: AccessStamp,
}

#[derive(Default)]
pub struct Fences {
    threads: usize,
    /// The last fence of each thread of the running block; empty if there was none.
    fences: Vec<Option<Accessor>>,
    acquires: Vec<Acquire>,
    /// For each address, its releases in order of block.
    lists: Vec<Vec<Release>>,
    addresses: HashMap<u64, usize>,
}

impl Fences {
    pub fn new(warps: usize) -> Self {
        Self { threads: 32 * warps, ..Self::default() }
    }

    pub fn begin_block(&mut self) {
        self.fences.clear();
        self.acquires.clear();
    }

    /// The clock must have ticked since the accesses that the fence covers.
    pub fn fence(&mut self, accessor: &Accessor, mask: u32) {
        self.fences.resize(self.threads, None);
        for lane in lanes::each(mask) {
            self.fences[32 * accessor.stamp.warp() as usize + lane] = Some(*accessor);
        }
    }

    pub fn acquire(&mut self, address: u64, accessor: &Accessor, lane: usize) {
        let Some(&list) = self.addresses.get(&address) else { return };
        if !self.acquires.iter().any(|earlier| earlier.list == list && accessor.follows(earlier.stamp, lane))
        {
            self.acquires.push(Acquire { list, stamp: accessor.lane(lane) });
        }
    }

    pub fn release(&mut self, address: u64, accessor: &Accessor, lane: usize) {
        if self.fences.is_empty() {
            return;
        }
        let list = *self.addresses.entry(address).or_insert_with(|| {
            self.lists.push(Vec::new());
            self.lists.len() - 1
        });
        let list = &mut self.lists[list];
        if list.last().is_none_or(|release| release.block != accessor.block) {
            list.push(Release { block: accessor.block, before: vec![0; self.threads] });
        }
        let before = &mut list.last_mut().expect("the block has a release").before;

        // A fence also covers what other threads did before a barrier that its own thread has passed.
        let mut barrier = 0;
        let mut warp_barriers = [0; 32];
        for (thread, fence) in self.fences.iter().enumerate() {
            if let Some(fence) = fence
                && accessor.follows(fence.lane(thread % 32), lane)
            {
                before[thread] = before[thread].max(fence.stamp.time);
                barrier = barrier.max(fence.barrier);
                warp_barriers[thread / 32] = warp_barriers[thread / 32].max(fence.warp_barrier);
            }
        }
        for (thread, time) in before.iter_mut().enumerate() {
            *time = (*time).max(barrier).max(warp_barriers[thread / 32]);
        }
    }

    /// Whether an access of an earlier block comes before the one that `lane` is making.
    pub fn orders(&self, old: AccessStamp, accessor: &Accessor, lane: usize) -> bool {
        let mut acquired = self.acquires.iter().filter(|acquire| accessor.follows(acquire.stamp, lane));
        acquired.any(|acquire| {
            let list = &self.lists[acquire.list];
            let started = &list[..list.partition_point(|release| release.block <= old.time)];
            let Some(release) = started.last() else { return false };
            // A stamp of several threads does not say which, so the fence of any will do.
            release.before[self.threads_of(old)].iter().any(|time| old.time < *time)
        })
    }

    fn threads_of(&self, stamp: AccessStamp) -> Range<usize> {
        let first = 32 * stamp.warp() as usize;
        match (stamp.warp(), stamp.lane()) {
            (SEVERAL, _) => 0..self.threads,
            (_, SEVERAL) => first..first + 32,
            (_, lane) => first + lane as usize..first + lane as usize + 1,
        }
    }
}
