//! What a GPU's lock guards: its driver, the launches that have not gone to it, and the memory that came from it.

use std::collections::HashSet;

use candle_core::Result;
use lru::LruCache;

use super::recorder::LaunchRecorder;
use super::replays::{MAX_REPLAYS, Recording, Replay, ReplayKey, ReplayOutput, StepLimits};
use super::slabs::Slabs;
use crate::gpu::driver::{Capabilities, DeviceAddress, Driver, Submission};

/// Idle scratch buffers are given back before the pool grows past this.
const POOL_BYTES: usize = 1 << 30;

pub struct DeviceQueue {
    pub driver: Box<dyn Driver>,
    pub recorder: LaunchRecorder,
    pub slabs: Slabs,
    pub replays: LruCache<ReplayKey, Replay>,
    pub recording: Option<Recording>,
    pub uses_graphs: bool,
    /// See [`Submission::has_cache_copies`].
    pub has_cache_copies: bool,
    /// Every scratch buffer, oldest first, so that like steps get the same addresses.
    pool: Vec<ScratchBuffer>,
}

struct ScratchBuffer {
    address: DeviceAddress,
    capacity: usize,
    is_idle: bool,
}

impl DeviceQueue {
    pub fn new(driver: Box<dyn Driver>, capabilities: &Capabilities) -> Self {
        Self {
            driver,
            recorder: LaunchRecorder::new(capabilities.joins_jobs),
            slabs: Slabs::new(capabilities.page_bytes),
            replays: LruCache::new(MAX_REPLAYS),
            recording: None,
            uses_graphs: false,
            has_cache_copies: false,
            pool: Vec::new(),
        }
    }

    pub fn submit(&mut self) -> Result<()> {
        self.recording = None;
        let lists = self.recorder.take();
        if lists.is_empty() {
            return Ok(());
        }
        let has_cache_copies = std::mem::take(&mut self.has_cache_copies);
        // SAFETY: those who recorded the launches vouched for their ranges, and the invariant keeps them valid.
        unsafe {
            self.driver.run(&Submission { lists, may_become_graph: self.uses_graphs, has_cache_copies })
        }
    }

    /// Frees an allocation of the driver's, which the caller gives up.
    pub fn free(&mut self, address: DeviceAddress) -> Result<()> {
        self.replays.clear();
        let submitted = self.submit();
        // SAFETY: nothing recorded is left to use it, and nobody else has the address.
        let freed = unsafe { self.driver.free(address) };
        submitted.and(freed)
    }

    pub fn take_scratch(&mut self, len: usize) -> Result<DeviceAddress> {
        let capacity = capacity_for(len);
        let is_usable = |scratch: &&mut ScratchBuffer| {
            scratch.is_idle && scratch.capacity == capacity && !self.recorder.last_stage_uses(scratch.address)
        };
        let address = match self.pool.iter_mut().find(is_usable) {
            Some(scratch) => {
                scratch.is_idle = false;
                scratch.address
            }
            None => self.grow_pool(capacity)?,
        };
        if let Some(recording) = &mut self.recording {
            recording.scratch.insert(address);
        }
        Ok(address)
    }

    pub fn give_back_scratch(&mut self, address: DeviceAddress) {
        if let Some(scratch) = self.pool.iter_mut().find(|scratch| scratch.address == address) {
            scratch.is_idle = true;
        }
    }

    fn grow_pool(&mut self, capacity: usize) -> Result<DeviceAddress> {
        if self.pool.iter().map(|scratch| scratch.capacity).sum::<usize>() + capacity > POOL_BYTES {
            self.shrink_pool()?;
        }
        let address = self.driver.allocate(capacity)?;
        self.pool.push(ScratchBuffer { address, capacity, is_idle: false });
        Ok(address)
    }

    pub fn shrink_pool(&mut self) -> Result<()> {
        while let Some(index) = self.pool.iter().position(|scratch| scratch.is_idle) {
            let address = self.pool.remove(index).address;
            self.free(address)?;
        }
        Ok(())
    }

    /// Queues the launches that were recorded under `key`, if they are right for the step and overwrite nothing that
    /// is in use. The caller then owns the outputs' buffers.
    pub fn replay(
        &mut self,
        key: &ReplayKey,
        is_within: impl FnOnce(&StepLimits) -> bool,
    ) -> Option<Vec<ReplayOutput>> {
        let replay = self.replays.get(key).filter(|replay| is_within(&replay.limits))?;
        if self.pool.iter().any(|scratch| !scratch.is_idle && replay.scratch.contains(&scratch.address)) {
            return None;
        }
        for scratch in &mut self.pool {
            scratch.is_idle &= replay.outputs.iter().all(|output| output.address != scratch.address);
        }
        self.recorder.add_list(replay.launches.clone());
        Some(replay.outputs.clone())
    }

    pub fn begin_recording(&mut self) {
        self.recorder.end_list();
        self.recording = Some(Recording { thread: std::thread::current().id(), scratch: HashSet::new() });
    }

    /// Keeps what was recorded, if it is whole and each output has a buffer of its own that the pass wrote.
    pub fn end_recording(&mut self, key: ReplayKey, limits: StepLimits, outputs: Vec<ReplayOutput>) {
        let Some(Recording { scratch, .. }) = self.recording.take() else { return };
        let buffers: HashSet<DeviceAddress> = outputs.iter().map(|output| output.address).collect();
        if let Some(launches) = self.recorder.end_list()
            && buffers.len() == outputs.len()
            && buffers.is_subset(&scratch)
        {
            self.replays.put(key, Replay { launches, scratch, outputs, limits });
        }
    }
}

/// The size class of a scratch buffer: few classes, so that buffers are reused, and finer ones where the waste
/// would matter.
fn capacity_for(len: usize) -> usize {
    const LARGE: usize = 32 << 20;
    if len <= LARGE { len.max(256).next_power_of_two() } else { len.next_multiple_of(LARGE) }
}
