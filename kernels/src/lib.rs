//! The coarse ops that ruminate's models are written in, and all of its `unsafe` and device code.
//!
//! Each module uses only those below it:
//!
//! | Module | Holds |
//! |---|---|
//! | [`check`] | The comparison of each op with its portable implementation |
//! | [`ops`] | The ops that models call, each with its portable implementation |
//! | `storage` | Tensors, the KV cache and recurrent state, on whichever device the backend names |
//! | `backend` | The choice of an implementation for each op |
//! | `gpu`, `cpu` | The tuned kernels. A new device is a driver in `gpu/driver` |
//! | `spec` | Plain descriptions of a step and of the ops, which all implementations share |
//! | `weights` | Weight matrices, and the mapped files that they lie in |
//! | `format`, `options`, `host_memory` | Weight formats, the user's settings, and the host's free memory |
//!
//! Invariant: each op has a portable implementation in stock candle ops on the CPU. A tuned one, for the CPU or
//! a GPU, must agree with it; [`check`] compares them, in the tests and on the user's own machine.
//!
//! This crate is internal to ruminate and makes no promise of a stable API, apart from [`DeviceChoice`]
//! and [`KvDtype`].

#![deny(clippy::undocumented_unsafe_blocks)]

mod backend;
pub mod check;
mod cpu;
mod format;
mod gpu;
mod host_memory;
pub mod ops;
mod options;
#[doc(hidden)]
pub mod peak;
mod spec;
mod storage;
mod weights;

pub use backend::{Backend, BackendOptions, Op};
pub use cpu::simd::Isa;
pub use format::Format;
pub use gpu::{DeviceHealth, cuda_device_count};
pub use host_memory::{available_host_memory, wirable_memory, with_memory_returned};
pub use options::{DeviceChoice, KvDtype};
pub use spec::{
    Coordinates, PAGE_TOKENS, RowShape, Span, StateSave, StateShape, StateSlots, Step, TopLogits,
};
pub use storage::{KvRows, OwnerId, RecurrentStates, StepMetadata, Tensor, run_pass};
pub use weights::{Blob, FileChanged, FileWatcher, Matrix};
