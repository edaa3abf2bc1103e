//! Runs a kernel: one block at a time, one warp at a time, 32 lanes an instruction.
//!
//! Invariant: a warp runs as far as it can before the next one starts. The race check does not depend on
//! that order, because it asks only whether a barrier or a fence lies between two accesses.

pub mod action;
mod kernel;
pub mod lanes;
pub mod registers;
mod warp;

use std::collections::BTreeSet;

use crate::fault::Fault;
use crate::memory::{Memory, Traffic};
pub use kernel::{Flow, Instruction, Kernel, Outcome, Reduction};
use lanes::ALL;
use registers::{Register, SPECIALS};
pub use warp::Warp;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// In bytes.
    pub dynamic_shared: usize,
}

impl Shape {
    fn threads(&self) -> u32 {
        self.block.iter().product()
    }
}

pub struct Launch {
    pub card: usize,
    pub shape: Shape,
    pub parameters: Vec<u8>,
}

/// What one launch did.
#[derive(Default)]
pub struct Tally {
    pub warp_instructions: u64,
    pub traffic: Traffic,
    /// The sites of the barriers that ran.
    pub barriers: BTreeSet<usize>,
}

/// A fault, and the index of the warp that met it.
type WarpFault = (usize, Box<Fault>);

pub struct Machine {
    pub memory: Memory,
    /// Kept between launches, so that a launch does not allocate registers.
    warps: Vec<Warp>,
}

impl Machine {
    pub fn new(memory: Memory) -> Self {
        Self { memory, warps: (0..32).map(Warp::new).collect() }
    }

    /// The shape must be within a card's limits.
    pub fn launch(&mut self, kernel: &Kernel, launch: &Launch) -> Result<Tally, String> {
        let shape = &launch.shape;
        let warps = &mut self.warps[..shape.threads().div_ceil(32) as usize];
        for warp in &mut *warps {
            prepare(warp, kernel, shape);
        }
        self.memory.begin_launch(kernel, launch, warps.len());

        let mut tally = Tally::default();
        for index in 0..shape.grid.iter().map(|size| u64::from(*size)).product() {
            let place = coordinates(index, shape.grid);
            self.memory.begin_block();
            for warp in &mut *warps {
                start(warp, place, shape);
            }
            if let Err((warp, fault)) = run_block(kernel, warps, &mut self.memory, &mut tally) {
                return Err(describe(&fault, kernel, place, &warps[warp]));
            }
        }
        tally.traffic = self.memory.end_launch();
        Ok(tally)
    }
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

/// Fills the registers that are the same in every block.
fn prepare(warp: &mut Warp, kernel: &Kernel, shape: &Shape) {
    warp.registers.reserve(kernel.slots, kernel.predicates);
    for &(slot, value) in &kernel.constants {
        warp.registers.set(Register::narrow(slot), ALL, [value; 32]);
    }
    let mut specials = [[0; 32]; SPECIALS.len()];
    for lane in 0..32 {
        let own = 1 << lane;
        let below = own - 1;
        // In the order of `SPECIALS`.
        let values = [
            [0; 3],
            shape.grid,
            coordinates((32 * warp.index + lane) as u64, shape.block),
            shape.block,
            [lane as u32, warp.index as u32, shape.dynamic_shared as u32],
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

fn start(warp: &mut Warp, place: [u32; 3], shape: &Shape) {
    for (index, coordinate) in place.into_iter().enumerate() {
        warp.registers.set(Register::special(index), ALL, [coordinate; 32]);
    }
    let threads = (shape.threads() - 32 * warp.index as u32).min(32);
    warp.start(ALL >> (32 - threads));
}

fn run_block(
    kernel: &Kernel,
    warps: &mut [Warp],
    memory: &mut Memory,
    tally: &mut Tally,
) -> Result<(), WarpFault> {
    loop {
        let mut barrier = None;
        for warp in &mut *warps {
            warp.run(&kernel.code, memory, tally).map_err(|fault| (warp.index, fault))?;
            if let Some(path) = warp.at_barrier {
                let site = *barrier.get_or_insert(path.site);
                if site != path.site {
                    warp.site = path.site;
                    return Err((warp.index, warp::divergent_barrier(site)));
                }
            }
        }
        let Some(site) = barrier else { break };
        if let Flow::Barrier(Some(reduction)) = &kernel.code[site].flow {
            reduce(reduction, warps);
        } else {
            tally.barriers.insert(site);
        }
        memory.clock.pass_barrier();
        for warp in &mut *warps {
            warp.leave_barrier();
        }
    }
    for warp in warps {
        // A copy that was never waited for must not be in flight in the next block.
        warp.copies.wait_all(memory, warp.index, ALL);
        tally.warp_instructions += warp.steps;
    }
    Ok(())
}

/// Every live lane is at the barrier.
fn reduce(reduction: &Reduction, warps: &mut [Warp]) {
    let votes = |warp: &Warp| (warp.live & warp.registers.test(reduction.input)).count_ones();
    let count: u32 = warps.iter().map(votes).sum();
    let threads: u32 = warps.iter().map(|warp| warp.live.count_ones()).sum();
    let everywhere = |holds: bool| if holds { ALL } else { 0 };
    for Warp { registers, live, .. } in warps {
        match reduction.output {
            Outcome::Count(register) => registers.set(register, *live, [count; 32]),
            Outcome::All(predicate) => {
                registers.set_predicate(predicate, *live, everywhere(count == threads))
            }
            Outcome::Any(predicate) => registers.set_predicate(predicate, *live, everywhere(count > 0)),
        }
    }
}

fn describe(fault: &Fault, kernel: &Kernel, block: [u32; 3], warp: &Warp) -> String {
    let message = &fault.message;
    let other = fault.other_site.map(|site| format!(" at {}", kernel.sources.describe(site)));
    let other = other.unwrap_or_default();
    let here = kernel.sources.describe(warp.site);
    format!("{message}{other}; found at {here} in warp {} of block {block:?} of {}", warp.index, kernel.name)
}
