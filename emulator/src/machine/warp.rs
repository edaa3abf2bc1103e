//! Runs one warp until each of its lanes has exited or reached a barrier.
//!
//! Invariant: each live lane is in exactly one path, or at the barrier. The path with the lowest site runs
//! first, so lanes that diverged join up again where their paths meet.

use super::Tally;
use super::kernel::{Flow, Instruction};
use super::lanes::{self, ballot};
use super::registers::{Register, Registers};
use crate::fault::{Fault, Result};
use crate::memory::{Copies, Memory};

/// The instructions after which a warp is taken to be in an endless loop.
const MAX_STEPS: u64 = 1 << 27;

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Path {
    pub site: usize,
    pub mask: u32,
}

#[derive(Default)]
pub struct Warp {
    pub index: usize,
    pub registers: Registers,
    pub copies: Copies,
    /// The lanes that have not exited.
    pub live: u32,
    /// The instruction that ran last, or that faulted.
    pub(super) site: usize,
    pub(super) at_barrier: Option<Path>,
    /// The instructions run in this block.
    pub(super) steps: u64,
    /// In order of site.
    paths: Vec<Path>,
}

impl Warp {
    pub(super) fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
    }

    pub(super) fn start(&mut self, live: u32) {
        self.live = live;
        self.at_barrier = None;
        self.steps = 0;
        self.copies.clear();
        self.paths.clear();
        self.send(0, live);
    }

    pub(super) fn leave_barrier(&mut self) {
        if let Some(path) = self.at_barrier.take() {
            self.send(path.site + 1, path.mask);
        }
    }

    pub(super) fn run(&mut self, code: &[Instruction], memory: &mut Memory, tally: &mut Tally) -> Result {
        while let Some(lowest) = self.paths.first() {
            self.site = lowest.site;
            let Some(ready) = self.paths.iter().position(|path| self.is_ready(&code[path.site], path.mask))
            else {
                return Err(Fault::new(
                    "divergent warp: some lanes that this instruction waits for never come",
                ));
            };
            let path = self.paths.remove(ready);
            self.run_path(path, code, memory, tally)?;
        }
        Ok(())
    }

    /// Runs until the path splits, waits, ends, or reaches or passes another path.
    fn run_path(
        &mut self,
        path: Path,
        code: &[Instruction],
        memory: &mut Memory,
        tally: &mut Tally,
    ) -> Result {
        let Path { mut site, mask } = path;
        let alone = self.paths.is_empty();
        let next_path = self.paths.iter().map(|other| other.site).find(|other| *other > site);
        let next_path = next_path.unwrap_or(usize::MAX);
        while site < next_path {
            let instruction = &code[site];
            let active = mask & self.registers.test(instruction.guard);
            self.site = site;
            self.steps += 1;
            site += 1;
            if active == 0 {
                continue;
            }
            if let Flow::Plain(action) = &instruction.flow {
                action(self, memory, active)?;
                continue;
            }
            match &instruction.flow {
                Flow::Collective { members, .. } | Flow::WarpBarrier { members }
                    if !self.has_all(*members, active) =>
                {
                    self.steps -= 1;
                    self.send(self.site, active);
                }
                Flow::Plain(action) | Flow::Collective { action, .. } => {
                    action(self, memory, active)?;
                    continue;
                }
                Flow::WarpBarrier { .. } => {
                    memory.clock.pass_warp_barrier(self.index);
                    tally.barriers.insert(self.site);
                    continue;
                }
                Flow::Branch(_) | Flow::Switch { .. } if self.steps > MAX_STEPS => {
                    return Err(Fault::new(format!("endless loop: a warp ran {MAX_STEPS} instructions")));
                }
                Flow::Branch(target) if alone && active == mask => {
                    site = *target;
                    continue;
                }
                Flow::Branch(target) => self.send(*target, active),
                Flow::Switch { index, targets } => self.switch(*index, targets, active)?,
                Flow::Barrier(_) => self.arrive(active)?,
                Flow::Exit => self.live &= !active,
                Flow::Unsupported => {
                    return Err(Fault::new("unsupported: the emulator lacks this instruction"));
                }
            }
            self.send(site, mask & !active);
            return Ok(());
        }
        self.send(site, mask);
        Ok(())
    }

    fn send(&mut self, site: usize, mask: u32) {
        if mask == 0 {
            return;
        }
        match self.paths.binary_search_by_key(&site, |path| path.site) {
            Ok(index) => self.paths[index].mask |= mask,
            Err(index) => self.paths.insert(index, Path { site, mask }),
        }
    }

    fn switch(&mut self, index: Register, targets: &[usize], mut mask: u32) -> Result {
        let indices = *self.registers.get(index);
        while mask != 0 {
            let index = indices[lanes::first(mask)];
            let Some(target) = targets.get(index as usize) else {
                return Err(Fault::new(format!("out of bounds: branch {index} of {}", targets.len())));
            };
            let alike = mask & ballot!(|lane| indices[lane] == index);
            self.send(*target, alike);
            mask &= !alike;
        }
        Ok(())
    }

    fn arrive(&mut self, mask: u32) -> Result {
        let waiting = self.at_barrier.get_or_insert(Path { site: self.site, mask });
        waiting.mask |= mask;
        if waiting.site == self.site { Ok(()) } else { Err(divergent_barrier(waiting.site)) }
    }

    /// Whether a path can make progress. If a guard splits it, the lanes that skip the instruction can.
    fn is_ready(&self, instruction: &Instruction, mask: u32) -> bool {
        match instruction.flow {
            Flow::Collective { members, .. } | Flow::WarpBarrier { members } => {
                mask & !self.registers.test(instruction.guard) != 0 || self.has_all(members, mask)
            }
            _ => true,
        }
    }

    /// Whether `mask` holds every live lane that one of its lanes waits for.
    fn has_all(&self, members: Register, mask: u32) -> bool {
        let absent = self.live & !mask;
        absent == 0 || lanes::each(mask).all(|lane| self.registers.get(members)[lane] & absent == 0)
    }
}

pub(super) fn divergent_barrier(other_site: usize) -> Box<Fault> {
    Fault::involving(other_site, "divergent barrier: other threads of the block wait")
}
