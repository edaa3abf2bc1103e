//! The allocations, and what belongs to the running launch. `host` and `access` add the ways to touch them.

use super::address::WindowAccess;
use super::buffer::{GlobalAllocation, RaceTracking, ShadowedBuffer};
use super::races::{Accessor, Fences, ShadowMemory, SyncClock};
use super::traffic::{Traffic, TrafficCounter};

/// The memory that a launch starts with, beside the allocations.
pub struct LaunchMemory<'a> {
    pub device: usize,
    pub parameters: &'a [u8],
    /// The bytes of dynamic shared memory for each block.
    pub dynamic_shared: usize,
    /// The size of each static shared array.
    pub shared_arrays: &'a [usize],
    /// The size of each thread's local memory.
    pub local_bytes: usize,
    /// The number of warps in a block.
    pub warps: usize,
}

/// A read of an allocation that the running launch had not written.
pub(super) struct EarlyRead {
    pub(super) access: WindowAccess,
    pub(super) size: usize,
    pub(super) accessor: Accessor,
}

#[derive(Default)]
pub struct DeviceMemory {
    /// Every allocation that was made. A freed one is `None`.
    pub(super) allocations: Vec<Option<Box<GlobalAllocation>>>,
    /// Traffic is counted only if there is a report.
    pub(super) counter: Option<TrafficCounter>,

    // The rest belongs to the running launch.
    pub clock: SyncClock,
    pub parameters: Vec<u8>,
    pub(super) device: usize,
    pub(super) shared: Vec<ShadowedBuffer>,
    /// The local memory of each thread in turn.
    pub(super) local: Vec<u8>,
    pub(super) local_bytes: usize,
    pub(super) shadow: ShadowMemory,
    pub(super) fences: Fences,
    pub(super) early_reads: Vec<EarlyRead>,
    pub(super) touched_allocations: Vec<usize>,
}

impl DeviceMemory {
    pub fn new(count_traffic: bool) -> Self {
        Self { counter: count_traffic.then(TrafficCounter::default), ..Self::default() }
    }

    pub fn begin_launch(&mut self, launch: &LaunchMemory) {
        self.clock = SyncClock::default();
        launch.parameters.clone_into(&mut self.parameters);
        self.device = launch.device;
        self.shared.clear();
        self.shared.push(ShadowedBuffer::new(launch.dynamic_shared));
        self.shared.extend(launch.shared_arrays.iter().map(|len| ShadowedBuffer::new(*len)));
        self.local_bytes = launch.local_bytes;
        self.local.resize(32 * launch.warps * launch.local_bytes, 0);
        self.fences = Fences::new(launch.warps);
        if let Some(counter) = &mut self.counter {
            counter.begin_launch();
        }
    }

    pub fn begin_block(&mut self) {
        self.clock.begin_block();
        self.fences.begin_block();
        if let Some(counter) = &mut self.counter {
            counter.begin_block();
        }
    }

    pub fn end_launch(&mut self) -> Traffic {
        for index in self.touched_allocations.drain(..) {
            let allocation = self.allocations[index].as_mut().expect("nothing is freed during a launch");
            allocation.buffer.page_table.clear();
            allocation.tracking = RaceTracking::Untouched;
        }
        self.shadow.clear();
        self.early_reads.clear();
        self.counter.as_mut().map(|counter| std::mem::take(&mut counter.traffic)).unwrap_or_default()
    }

    /// A fence that other blocks can see.
    pub fn fence(&mut self, warp: usize, mask: u32) {
        self.clock.tick();
        self.fences.fence(&self.clock.accessor(warp, 0), mask);
    }
}
