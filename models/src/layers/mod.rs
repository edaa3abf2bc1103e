//! The layers that architectures are put together from.

mod block;
mod delta_net;
mod draft_layer;
mod feed_forward;
mod grouped_attention;
mod indexer;
mod kimi_delta;
mod latent_attention;
mod pass;
mod residual;
mod rotary;

pub use block::Block;
pub use delta_net::DeltaNet;
pub use draft_layer::DraftLayer;
pub use feed_forward::FeedForward;
pub use grouped_attention::{GroupedAttention, QkNorm};
pub use indexer::Indexer;
pub use kimi_delta::KimiDelta;
pub use latent_attention::LatentAttention;
pub use pass::Pass;
pub use residual::Residual;
pub use rotary::Rotary;
