//! A decoded kernel.
//!
//! Invariant: the last instruction is an unguarded exit, so no lane runs off the end. An instruction's index
//! is its program counter, `pc`.

use super::action::Action;
use super::profile::Dataflow;
use super::registers::{Predicate, Register};
use crate::ptx::SourceMap;

pub struct DecodedKernel {
    pub name: String,
    pub code: Vec<Instruction>,
    /// What each instruction of `code` reads and writes.
    pub dataflow: Vec<Dataflow>,
    /// The files that loads are counted for, in the order of their bits.
    pub source_files: Vec<String>,
    pub variable_count: usize,
    pub source_map: SourceMap,
    /// The number of physical registers.
    pub register_count: usize,
    pub predicate_count: usize,
    /// The physical register and the value of each literal.
    pub constants: Vec<(u32, u32)>,
    /// Where each parameter lies in the block of parameters.
    pub parameters: Vec<std::ops::Range<usize>>,
    /// The size of each static shared array.
    pub shared_arrays: Vec<usize>,
    /// The size of each thread's local memory.
    pub local_bytes: usize,
    /// The limit from `.maxntid`.
    pub max_threads: u32,
    /// The block size from `.reqntid`.
    pub required_block: Option<[u32; 3]>,
}

impl DecodedKernel {
    pub fn static_shared(&self) -> usize {
        self.shared_arrays.iter().sum()
    }
}

pub struct Instruction {
    pub guard: Predicate,
    pub flow: Flow,
}

/// How an instruction affects control flow.
pub enum Flow {
    /// Runs at once, and goes on to the next instruction.
    Plain(Action),
    /// Waits for the lanes that `member_mask` names, unless they have exited.
    Collective {
        member_mask: Register,
        action: Action,
    },
    Branch(usize),
    /// Each lane goes to the target that its `index` picks.
    Switch {
        index: Register,
        targets: Vec<usize>,
    },
    Barrier(Option<BarrierReduction>),
    WarpBarrier {
        member_mask: Register,
    },
    Exit,
    /// An instruction that was not understood, which is a fault when it is reached.
    Unsupported,
}

/// What `bar.red` computes from a predicate of every thread.
pub struct BarrierReduction {
    pub input: Predicate,
    pub output: ReductionOutput,
}

pub enum ReductionOutput {
    Count(Register),
    All(Predicate),
    Any(Predicate),
}
