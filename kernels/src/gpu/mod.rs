//! Wrappers around candle's CUDA and Metal kernels.
//!
//! Invariant: whatever a kernel needs of its arguments is established in the wrappers' common code,
//! which also runs on the CPU, where the tests check it. `cuda.rs` and `metal.rs` only launch.

#[cfg(feature = "cuda")]
mod cuda;
mod linear;
#[cfg(feature = "metal")]
mod metal;
mod stack;
mod weights;

pub use linear::DeviceLinear;
pub use stack::DeviceStack;
