//! The layers that architectures are put together from.

mod attention;
mod block;
mod context;
mod draft_layer;
mod feed_forward;
mod residual;
mod rotary;

pub use attention::{DeltaNet, GroupedAttention, Indexer, KimiDelta, LatentAttention, QkNorm};
pub use block::Block;
pub use context::ForwardContext;
pub use draft_layer::DraftLayer;
pub use feed_forward::FeedForward;
pub use residual::Residual;
pub use rotary::Rotary;
