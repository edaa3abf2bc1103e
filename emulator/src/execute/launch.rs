//! What a launch asks for, and what it did.

use std::collections::BTreeSet;

use super::profile::WarpCounts;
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
    pub matrix_instructions: u64,
    /// The blocks that ran a matrix instruction.
    pub matrix_blocks: u64,
    /// The most global loads of any one warp.
    pub most_loads: u64,
    /// For each of the kernel's source files, the most rounds of loads that any one warp waited for.
    pub load_rounds: Vec<u64>,
    /// The block barriers that were passed, summed over blocks.
    pub barriers_passed: u64,
    /// The `pc`s of the barriers that ran.
    pub barriers: BTreeSet<usize>,
}

impl LaunchStats {
    pub(super) fn add_block<'a>(&mut self, warps: impl Iterator<Item = &'a WarpCounts>) {
        let before = self.matrix_instructions;
        for counts in warps {
            self.matrix_instructions += counts.matrix_products;
            self.most_loads = self.most_loads.max(counts.loads);
            for (most, &rounds) in self.load_rounds.iter_mut().zip(&counts.rounds) {
                *most = rounds.max(*most);
            }
        }
        self.matrix_blocks += u64::from(self.matrix_instructions > before);
    }
}
