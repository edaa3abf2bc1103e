//! Runs one warp until each of its lanes has exited or reached a barrier.
//!
//! Invariant: each live lane is in exactly one path, or at the barrier. The path with the lowest `pc` runs
//! first, so lanes that diverged reconverge where their paths meet.

use super::kernel::{DecodedKernel, Flow, Instruction};
use super::launch::LaunchStats;
use super::profile::WarpProfile;
use super::registers::Register;
use super::warp::Warp;
use crate::fault::{KernelFault, Result};
use crate::lanes::{self, ballot};
use crate::memory::DeviceMemory;

/// The number of instructions after which a warp is taken to be in an endless loop.
const MAX_WARP_INSTRUCTIONS: u64 = 1 << 27;

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct ExecutionPath {
    pub pc: usize,
    pub mask: u32,
}

/// A warp, and where each of its lanes is in the code.
#[derive(Default)]
pub struct WarpExecutor {
    pub warp: Warp,
    /// The lanes that have not exited.
    pub live: u32,
    /// The instruction that ran last, or that faulted.
    pub pc: usize,
    pub at_barrier: Option<ExecutionPath>,
    /// The count since this block began.
    pub instructions_run: u64,
    /// Loads are counted only if there is a report.
    pub profile: Option<WarpProfile>,
    /// The paths that are not at the barrier, in order of `pc`.
    paths: Vec<ExecutionPath>,
}

impl WarpExecutor {
    pub fn new(index: usize, is_counted: bool) -> Self {
        let profile = is_counted.then(WarpProfile::default);
        Self { warp: Warp { index, ..Warp::default() }, profile, ..Self::default() }
    }

    pub fn start(&mut self, live: u32) {
        self.live = live;
        self.at_barrier = None;
        self.instructions_run = 0;
        self.warp.copies.clear();
        self.paths.clear();
        self.send(0, live);
    }

    pub fn leave_barrier(&mut self) {
        if let Some(path) = self.at_barrier.take() {
            self.send(path.pc + 1, path.mask);
        }
    }

    pub fn run(
        &mut self,
        kernel: &DecodedKernel,
        memory: &mut DeviceMemory,
        stats: &mut LaunchStats,
    ) -> Result {
        let code = &kernel.code;
        while let Some(lowest) = self.paths.first() {
            self.pc = lowest.pc;
            let Some(ready) = self.paths.iter().position(|path| self.is_ready(&code[path.pc], path.mask))
            else {
                return Err(KernelFault::new(
                    "divergent warp: some lanes that this instruction waits for never come",
                ));
            };
            let path = self.paths.remove(ready);
            self.run_path(path, kernel, memory, stats)?;
        }
        Ok(())
    }

    /// Runs until the path splits, waits, ends, or reaches or passes another path.
    fn run_path(
        &mut self,
        path: ExecutionPath,
        kernel: &DecodedKernel,
        memory: &mut DeviceMemory,
        stats: &mut LaunchStats,
    ) -> Result {
        let ExecutionPath { mut pc, mask } = path;
        let alone = self.paths.is_empty();
        let next_path = self.paths.iter().map(|other| other.pc).find(|other| *other > pc);
        let next_path = next_path.unwrap_or(usize::MAX);
        while pc < next_path {
            let instruction = &kernel.code[pc];
            let active = mask & self.warp.registers.test(instruction.guard);
            self.pc = pc;
            self.instructions_run += 1;
            pc += 1;
            if active == 0 {
                continue;
            }
            if let Some(profile) = &mut self.profile {
                profile.run(&kernel.dataflow[self.pc]);
            }
            if let Flow::Plain(action) = &instruction.flow {
                action(&mut self.warp, memory, active)?;
                continue;
            }
            match &instruction.flow {
                Flow::Collective { member_mask, .. } | Flow::WarpBarrier { member_mask }
                    if !self.has_all(*member_mask, active) =>
                {
                    self.instructions_run -= 1;
                    self.send(self.pc, active);
                }
                Flow::Plain(action) | Flow::Collective { action, .. } => {
                    action(&mut self.warp, memory, active)?;
                    continue;
                }
                Flow::WarpBarrier { .. } => {
                    memory.clock.pass_warp_barrier(self.warp.index);
                    stats.barriers.insert(self.pc);
                    continue;
                }
                Flow::Branch(_) | Flow::Switch { .. } if self.instructions_run > MAX_WARP_INSTRUCTIONS => {
                    return Err(KernelFault::new(format!(
                        "endless loop: a warp ran {MAX_WARP_INSTRUCTIONS} instructions"
                    )));
                }
                Flow::Branch(target) if alone && active == mask => {
                    pc = *target;
                    continue;
                }
                Flow::Branch(target) => self.send(*target, active),
                Flow::Switch { index, targets } => self.switch(*index, targets, active)?,
                Flow::Barrier(_) => self.arrive(active)?,
                Flow::Exit => self.live &= !active,
                Flow::Unsupported => {
                    return Err(KernelFault::new("unsupported: the emulator lacks this instruction"));
                }
            }
            self.send(pc, mask & !active);
            return Ok(());
        }
        self.send(pc, mask);
        Ok(())
    }

    /// Puts the lanes of `mask` on the path at `pc`.
    fn send(&mut self, pc: usize, mask: u32) {
        if mask == 0 {
            return;
        }
        match self.paths.binary_search_by_key(&pc, |path| path.pc) {
            Ok(index) => self.paths[index].mask |= mask,
            Err(index) => self.paths.insert(index, ExecutionPath { pc, mask }),
        }
    }

    fn switch(&mut self, index: Register, targets: &[usize], mut mask: u32) -> Result {
        let indices = *self.warp.registers.get(index);
        while mask != 0 {
            let index = indices[lanes::first(mask)];
            let Some(target) = targets.get(index as usize) else {
                return Err(KernelFault::new(format!("out of bounds: branch {index} of {}", targets.len())));
            };
            let alike = mask & ballot!(|lane| indices[lane] == index);
            self.send(*target, alike);
            mask &= !alike;
        }
        Ok(())
    }

    fn arrive(&mut self, mask: u32) -> Result {
        let waiting = self.at_barrier.get_or_insert(ExecutionPath { pc: self.pc, mask });
        waiting.mask |= mask;
        if waiting.pc == self.pc { Ok(()) } else { Err(divergent_barrier(waiting.pc)) }
    }

    /// Whether a path can make progress. If a guard splits it, the lanes that skip the instruction can.
    fn is_ready(&self, instruction: &Instruction, mask: u32) -> bool {
        match instruction.flow {
            Flow::Collective { member_mask, .. } | Flow::WarpBarrier { member_mask } => {
                mask & !self.warp.registers.test(instruction.guard) != 0 || self.has_all(member_mask, mask)
            }
            _ => true,
        }
    }

    /// Whether `mask` holds every live lane that one of its lanes waits for.
    fn has_all(&self, member_mask: Register, mask: u32) -> bool {
        let absent = self.live & !mask;
        absent == 0 || lanes::each(mask).all(|lane| self.warp.registers.get(member_mask)[lane] & absent == 0)
    }
}

pub fn divergent_barrier(other_pc: usize) -> Box<KernelFault> {
    KernelFault::involving(other_pc, "divergent barrier: other threads of the block wait")
}
