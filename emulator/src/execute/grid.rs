//! Runs a launch's blocks in order, and each block's warps from one barrier to the next.

use super::divergence::{WarpExecutor, divergent_barrier};
use super::kernel::{BarrierReduction, DecodedKernel, Flow, ReductionOutput};
use super::launch::{GridLaunch, LaunchConfig, LaunchStats};
use super::registers::Register;
use super::warp::Warp;
use crate::fault::KernelFault;
use crate::lanes::ALL;
use crate::memory::{DeviceMemory, LaunchMemory};
use crate::ptx::SPECIAL_REGISTERS;

/// A fault, and the index of the warp that met it.
type WarpFault = (usize, Box<KernelFault>);

pub struct GridExecutor {
    pub memory: DeviceMemory,
    /// A block's warps. They outlive a launch, so that the next need not allocate registers.
    warps: Vec<WarpExecutor>,
}

impl GridExecutor {
    pub fn new(is_counted: bool) -> Self {
        let warps = (0..32).map(|index| WarpExecutor::new(index, is_counted)).collect();
        Self { memory: DeviceMemory::new(is_counted), warps }
    }

    /// The launch's configuration must be within a device's limits.
    pub fn launch(&mut self, kernel: &DecodedKernel, launch: &GridLaunch) -> Result<LaunchStats, String> {
        let config = &launch.config;
        let warps = &mut self.warps[..config.threads().div_ceil(32) as usize];
        for executor in &mut *warps {
            begin_launch(&mut executor.warp, kernel, config);
        }
        self.memory.begin_launch(&LaunchMemory {
            device: launch.device,
            parameters: &launch.parameters,
            dynamic_shared: config.dynamic_shared,
            shared_arrays: &kernel.shared_arrays,
            local_bytes: kernel.local_bytes,
            warps: warps.len(),
        });

        let mut stats =
            LaunchStats { load_rounds: vec![0; kernel.source_files.len()], ..LaunchStats::default() };
        for index in 0..config.grid.iter().map(|size| u64::from(*size)).product() {
            let block_index = coordinates(index, config.grid);
            self.memory.begin_block();
            for executor in &mut *warps {
                begin_block(executor, block_index, config);
                if let Some(profile) = &mut executor.profile {
                    profile.begin_block(kernel.variable_count);
                }
            }
            if let Err((warp, fault)) = run_block(kernel, warps, &mut self.memory, &mut stats) {
                return Err(describe(&fault, kernel, block_index, &warps[warp]));
            }
            stats.add_block(warps.iter().filter_map(|executor| Some(&executor.profile.as_ref()?.counts)));
        }
        stats.traffic = self.memory.end_launch();
        Ok(stats)
    }
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

/// Fills the registers that are the same in every block.
fn begin_launch(warp: &mut Warp, kernel: &DecodedKernel, config: &LaunchConfig) {
    warp.registers.reserve(kernel.register_count, kernel.predicate_count);
    for &(physical, value) in &kernel.constants {
        warp.registers.set(Register::narrow(physical), ALL, [value; 32]);
    }
    let mut specials = [[0; 32]; SPECIAL_REGISTERS.len()];
    for lane in 0..32 {
        let own = 1 << lane;
        let below = own - 1;
        // In the order of `SPECIAL_REGISTERS`.
        let values = [
            [0; 3],
            config.grid,
            coordinates((32 * warp.index + lane) as u64, config.block),
            config.block,
            [lane as u32, warp.index as u32, config.dynamic_shared as u32],
            [own, below, below | own],
            [!(below | own), !below, 0],
        ];
        for (special, value) in specials.iter_mut().zip(values.as_flattened()) {
            special[lane] = *value;
        }
    }
    for (index, values) in specials.into_iter().enumerate() {
        warp.registers.set(Register::special(index), ALL, values);
    }
}

fn begin_block(executor: &mut WarpExecutor, block_index: [u32; 3], config: &LaunchConfig) {
    for (index, coordinate) in block_index.into_iter().enumerate() {
        executor.warp.registers.set(Register::special(index), ALL, [coordinate; 32]);
    }
    let threads = (config.threads() - 32 * executor.warp.index as u32).min(32);
    executor.start(ALL >> (32 - threads));
}

fn run_block(
    kernel: &DecodedKernel,
    warps: &mut [WarpExecutor],
    memory: &mut DeviceMemory,
    stats: &mut LaunchStats,
) -> Result<(), WarpFault> {
    loop {
        let mut barrier = None;
        for executor in &mut *warps {
            executor.run(kernel, memory, stats).map_err(|fault| (executor.warp.index, fault))?;
            if let Some(path) = executor.at_barrier {
                let pc = *barrier.get_or_insert(path.pc);
                if pc != path.pc {
                    executor.pc = path.pc;
                    return Err((executor.warp.index, divergent_barrier(pc)));
                }
            }
        }
        let Some(pc) = barrier else { break };
        if let Flow::Barrier(Some(reduction)) = &kernel.code[pc].flow {
            reduce(reduction, warps);
        } else {
            stats.barriers.insert(pc);
        }
        stats.barriers_passed += 1;
        memory.clock.pass_barrier();
        for executor in &mut *warps {
            executor.leave_barrier();
        }
    }
    for executor in warps {
        // A copy that was never waited for must not be in flight in the next block.
        executor.warp.copies.wait_all(memory, executor.warp.index, ALL);
        stats.warp_instructions += executor.instructions_run;
    }
    Ok(())
}

/// Computes the result of a `bar.red`, once every live lane has reached it.
fn reduce(reduction: &BarrierReduction, warps: &mut [WarpExecutor]) {
    let votes = |executor: &WarpExecutor| {
        (executor.live & executor.warp.registers.test(reduction.input)).count_ones()
    };
    let count: u32 = warps.iter().map(votes).sum();
    let threads: u32 = warps.iter().map(|executor| executor.live.count_ones()).sum();
    let everywhere = |holds: bool| if holds { ALL } else { 0 };
    for WarpExecutor { warp: Warp { registers, .. }, live, .. } in warps {
        match reduction.output {
            ReductionOutput::Count(register) => registers.set(register, *live, [count; 32]),
            ReductionOutput::All(predicate) => {
                registers.set_predicate(predicate, *live, everywhere(count == threads))
            }
            ReductionOutput::Any(predicate) => {
                registers.set_predicate(predicate, *live, everywhere(count > 0))
            }
        }
    }
}

fn describe(fault: &KernelFault, kernel: &DecodedKernel, block: [u32; 3], executor: &WarpExecutor) -> String {
    let message = &fault.message;
    let other = fault.other_pc.map(|pc| format!(" at {}", kernel.source_map.describe(pc)));
    let other = other.unwrap_or_default();
    let here = kernel.source_map.describe(executor.pc);
    format!(
        "{message}{other}; found at {here} in warp {} of block {block:?} of {}",
        executor.warp.index, kernel.name
    )
}
