//! The host's side of each kernel: it checks the shapes, sizes the grid and queues the launch.

mod attention;
mod delta;
mod experts;
mod gate;
mod indexer;
mod key_pools;
mod matmul;
mod norm;
mod rope;
mod router;
mod select;
mod streams;

pub use attention::DeviceAttention;
pub use delta::DeviceDelta;
pub use experts::{DeviceExperts, DeviceMlp};
pub use gate::gated;
pub use indexer::DeviceIndexer;
pub use key_pools::DeviceKeyPools;
pub use matmul::DeviceLinear;
pub use norm::DeviceNorm;
pub use rope::DeviceRope;
pub use router::{DeviceRouter, DeviceRouting};
pub use select::{DeviceSelection, top_logits};
pub use streams::{DeviceHyperConnection, mix_streams};
