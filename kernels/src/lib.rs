//! The coarse ops that ruminate's models are written in, and all of its `unsafe` and device code.
//!
//! Invariant: each op has a portable body of stock candle ops on the CPU. A tuned body, for the CPU or a
//! GPU, must agree with it; [`check`] compares them, in the tests and on the user's own machine.
//!
//! This crate is internal to ruminate and makes no promise of a stable API, apart from [`DeviceChoice`]
//! and [`KvDtype`].

#![deny(clippy::undocumented_unsafe_blocks)]

mod backend;
mod blob;
pub mod check;
mod cpu;
mod delta_rule;
mod format;
mod gpu;
mod kv;
mod mapped;
mod matrix;
pub mod ops;
mod options;
#[doc(hidden)]
pub mod peak;
mod prepared;
mod reduced;
mod routing;
mod selection;
mod state;
mod state_shape;
mod step;
mod stream_mixing;
mod tensor;
mod watch;

pub use backend::{Backend, BackendOptions, Op, available_host_memory};
pub use blob::Blob;
pub use cpu::simd::Isa;
pub use format::Format;
pub use kv::KvRows;
pub use matrix::Matrix;
pub use options::{DeviceChoice, KvDtype};
pub use prepared::PreparedStep;
pub use reduced::Reduced;
pub use state::States;
pub use state_shape::StateShape;
pub use step::{PAGE_TOKENS, RowShape, Span, StateSave, StateSlots, Step};
pub use tensor::Tensor;
pub use watch::{Changed, Watch};
