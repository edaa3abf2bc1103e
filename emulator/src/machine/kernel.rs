//! A decoded kernel.
//!
//! Invariant: the last instruction is an unguarded exit, so no lane runs off the end. An instruction's index
//! is called its site.

use super::action::Action;
use super::registers::{Predicate, Register};
use crate::ptx::Sources;

pub struct Kernel {
    pub name: String,
    pub code: Vec<Instruction>,
    pub sources: Sources,
    pub slots: usize,
    pub predicates: usize,
    /// The slot and value of each literal.
    pub constants: Vec<(u32, u32)>,
    /// Where each parameter lies in the block of parameters.
    pub parameters: Vec<std::ops::Range<usize>>,
    /// The size of each static shared array.
    pub shared_arrays: Vec<usize>,
    /// The size of each thread's local memory.
    pub local_bytes: usize,
    pub max_threads: u32,
    pub required_block: Option<[u32; 3]>,
}

impl Kernel {
    pub fn static_shared(&self) -> usize {
        self.shared_arrays.iter().sum()
    }
}

pub struct Instruction {
    pub guard: Predicate,
    pub flow: Flow,
}

pub enum Flow {
    Plain(Action),
    /// Waits for the lanes that `members` names, unless they have exited.
    Collective {
        members: Register,
        action: Action,
    },
    Branch(usize),
    /// Each lane goes to the target that its `index` picks.
    Switch {
        index: Register,
        targets: Vec<usize>,
    },
    Barrier(Option<Reduction>),
    WarpBarrier {
        members: Register,
    },
    Exit,
    /// An instruction that was not understood, which is a fault when it is reached.
    Unsupported,
}

/// What a barrier computes from a predicate of every thread.
pub struct Reduction {
    pub input: Predicate,
    pub output: Outcome,
}

pub enum Outcome {
    Count(Register),
    All(Predicate),
    Any(Predicate),
}
