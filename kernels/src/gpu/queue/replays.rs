//! The recorded launches of decode steps, by the shape of the step. A step that finds its own records nothing.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread::ThreadId;

use candle_core::Layout;

use crate::gpu::driver::{DeviceAddress, LaunchList};

/// A recording of GLM-4.7-Flash takes half a megabyte of host memory.
const MAX_REPLAYS: usize = 128;

/// All that a pass's launches depend on, apart from what [`StepLimits`] allows to vary.
pub type ReplayKey = Vec<u64>;

/// The steps that some launches are right for.
#[derive(Clone)]
pub struct StepLimits {
    pub pages: usize,
    pub state_slots: usize,
    pub longest_context: RangeInclusive<usize>,
}

/// A tensor that a pass gives.
#[derive(Clone)]
pub struct ReplayOutput {
    pub address: DeviceAddress,
    pub len: usize,
    pub layout: Layout,
}

pub struct Replay {
    pub launches: Arc<LaunchList>,
    /// The scratch buffers that the launches write, which must be idle when they are replayed.
    pub scratch: HashSet<DeviceAddress>,
    pub outputs: Vec<ReplayOutput>,
    pub limits: StepLimits,
}

/// A pass that is being recorded. It is given up at a transfer, or if another thread uses the GPU.
pub struct Recording {
    pub thread: ThreadId,
    pub scratch: HashSet<DeviceAddress>,
}

#[derive(Default)]
pub struct Replays {
    /// Each replay, with the time of its last use.
    by_key: HashMap<ReplayKey, (Replay, u64)>,
    clock: u64,
}

impl Replays {
    pub fn get(&mut self, key: &ReplayKey) -> Option<&Replay> {
        self.clock += 1;
        let (replay, last_use) = self.by_key.get_mut(key)?;
        *last_use = self.clock;
        Some(replay)
    }

    pub fn insert(&mut self, key: ReplayKey, replay: Replay) {
        self.by_key.insert(key, (replay, self.clock));
        if self.by_key.len() > MAX_REPLAYS {
            let oldest = self.by_key.values().map(|&(_, last_use)| last_use).min();
            self.by_key.retain(|_, &mut (_, last_use)| Some(last_use) != oldest);
        }
    }

    pub fn clear(&mut self) {
        self.by_key.clear();
    }
}
