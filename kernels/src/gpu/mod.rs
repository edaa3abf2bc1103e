//! Our own kernels for CUDA and Metal, and the code that launches them.
//!
//! The kernels are in `source/`, in C++ that both compilers take. Grids, arguments and memory are worked out
//! here, once for both; `cuda.rs` and `metal.rs` only forward to their drivers.
//!
//! Invariant: a decode step's launches depend on its number of tokens only. Lengths, positions, slots and page
//! tables are read from device memory, so the step can be replayed as a graph.

// With neither back end no GPU can be opened, and what only a driver reads goes unused.
#![cfg_attr(not(any(feature = "cuda", feature = "metal")), allow(dead_code))]

mod args;
mod attention;
mod codebooks;
#[cfg(feature = "cuda")]
mod cuda;
mod delta;
mod driver;
mod experts;
mod gate;
mod gather;
mod indexer;
mod key_pools;
mod kv;
#[cfg(feature = "metal")]
mod metal;
mod open;
mod product;
mod queue;
mod recording;
mod rows;
mod select;
mod states;
mod step;
mod streams;
mod tensor;
mod tuning;

pub use attention::DeviceAttention;
pub use delta::DeviceDelta;
pub use experts::{DeviceExperts, DeviceMlp, DeviceRouter, DeviceRouting};
pub use gate::gated;
pub use indexer::DeviceIndexer;
pub use key_pools::DevicePools;
pub use kv::DeviceRows;
pub use open::{open, open_cuda, open_further};
pub use product::DeviceLinear;
pub use queue::Gpu;
pub use rows::{DeviceNorm, DeviceRope};
pub use select::{DeviceSelection, best_logits};
pub use states::DeviceStates;
pub use step::DeviceStep;
pub use streams::{DeviceShares, mix_streams};
pub use tensor::DeviceTensor;
