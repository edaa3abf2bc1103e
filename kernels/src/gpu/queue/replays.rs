//! The recorded launches of decode steps, by the shape of the step. A step that finds its own records nothing.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread::ThreadId;

use candle_core::Layout;

use crate::gpu::driver::{DeviceAddress, LaunchList};

/// A recording of GLM-4.7-Flash takes half a megabyte of host memory.
pub const MAX_REPLAYS: NonZeroUsize = NonZeroUsize::new(128).unwrap();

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
