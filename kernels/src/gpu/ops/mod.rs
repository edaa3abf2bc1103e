//! The host's side of each kernel: it checks the shapes, sizes the grid and queues the launch.

mod attention;
mod attention_tile;
mod delta;
mod expansion;
mod experts;
mod gate;
mod indexer;
mod key_pools;
mod linear;
mod matmul;
mod norm;
mod rope;
mod rounding;
mod router;
mod select;
mod streams;
mod weights;

pub use attention::DeviceAttention;
pub use delta::DeviceDelta;
pub use expansion::DeviceExpansion;
pub use experts::{DeviceExperts, DeviceMlp};
pub use gate::gated;
pub use indexer::DeviceIndexer;
pub use key_pools::DeviceKeyPools;
pub use linear::DeviceLinear;
pub use norm::DeviceNorm;
pub use rope::DeviceRope;
pub use router::{DeviceRouter, DeviceRouting, MAX_CHOSEN};
pub use select::{DeviceSelection, top_logits};
pub use streams::{DeviceHyperConnection, mix_streams};
