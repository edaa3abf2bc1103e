//! Runs a kernel: one block at a time, one warp at a time, 32 lanes an instruction.
//!
//! Invariant: a warp runs as far as it can before the next one starts. The race check does not depend on
//! that order, because it asks only whether a barrier or a fence lies between two accesses.

pub mod action;
mod divergence;
mod grid;
mod kernel;
mod launch;
mod profile;
pub mod registers;
mod warp;

pub use grid::GridExecutor;
pub use kernel::{BarrierReduction, DecodedKernel, Flow, Instruction, ReductionOutput};
pub use launch::{GridLaunch, LaunchConfig, LaunchStats};
pub use profile::{Dataflow, MAX_FILES, Role};
pub use warp::Warp;
