//! Our own kernels for CUDA and Metal, and the code that launches them.
//!
//! - `source/` has the kernels, in C++ that every compiler takes.
//! - `ops/` checks shapes and works out each kernel's grid and `args`, once for all devices.
//! - `storage/` has tensors and caches in device memory.
//! - `queue/` owns that memory, and batches launches.
//! - `driver/` forwards to CUDA or Metal, and states the device's capabilities. `open.rs` picks the driver.
//!
//! Invariant: a decode step's launches depend on the lengths of its spans only. Positions, slots and page
//! tables are read from device memory, so the step is recorded once, and then replayed.

// With neither backend no GPU can be opened, and what only a driver reads goes unused.
#![cfg_attr(not(any(feature = "cuda", feature = "metal")), allow(dead_code))]

mod args;
mod driver;
mod open;
mod ops;
mod queue;
mod storage;

pub use driver::{DeviceHealth, FAST_PATHS_VARIABLE, FastPath};
pub use open::{cuda_device_count, open, open_cuda, open_other_cards};
pub use ops::{
    DeviceAttention, DeviceDelta, DeviceExpansion, DeviceExperts, DeviceHyperConnection, DeviceIndexer,
    DeviceKeyPools, DeviceLinear, DeviceMlp, DeviceNorm, DeviceRope, DeviceRouter, DeviceRouting,
    DeviceSelection, MAX_CHOSEN, gated, mix_streams, top_logits,
};
pub use queue::Gpu;
pub use storage::{DevicePass, DeviceRows, DeviceStates, DeviceStep, DeviceTensor};
