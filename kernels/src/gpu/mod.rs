//! Our own kernels for CUDA and Metal, and the code that launches them.
//!
//! - `source/` has the kernels, in C++ that every compiler takes.
//! - `ops/` checks shapes and works out each kernel's grid and `args`, once for all devices.
//! - `storage/` has tensors and caches in device memory.
//! - `queue/` owns that memory, and batches launches.
//! - `driver/` forwards to CUDA or Metal, and states the device's capabilities. `open.rs` picks the driver.
//!
//! Invariant: a decode step's launches depend on its number of tokens only. Lengths, positions, slots and page
//! tables are read from device memory, so the step can be replayed as a graph.

// With neither backend no GPU can be opened, and what only a driver reads goes unused.
#![cfg_attr(not(any(feature = "cuda", feature = "metal")), allow(dead_code))]

mod args;
mod driver;
mod open;
mod ops;
mod queue;
mod storage;

pub use open::{open, open_extra};
pub use ops::{
    DeviceAttention, DeviceDelta, DeviceExperts, DeviceHyperConnection, DeviceIndexer, DeviceKeyPools,
    DeviceLinear, DeviceMlp, DeviceNorm, DeviceRope, DeviceRouter, DeviceRouting, DeviceSelection, gated,
    mix_streams, top_logits,
};
pub use queue::Gpu;
pub use storage::{DeviceRows, DeviceStates, DeviceStep, DeviceTensor};
