//! What a launch asks for, and what it did.

use std::collections::BTreeSet;

use crate::memory::Traffic;

#[derive(Clone, Copy, Debug)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// The bytes of dynamic shared memory for each block.
    pub dynamic_shared: usize,
}

impl LaunchConfig {
    pub(super) fn threads(&self) -> u32 {
        self.block.iter().product()
    }
}

pub struct GridLaunch {
    pub device: usize,
    pub config: LaunchConfig,
    pub parameters: Vec<u8>,
}

#[derive(Default)]
pub struct LaunchStats {
    pub warp_instructions: u64,
    pub traffic: Traffic,
    /// The `pc`s of the barriers that ran.
    pub barriers: BTreeSet<usize>,
}
