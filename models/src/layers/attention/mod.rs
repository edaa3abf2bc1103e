//! The first half of a block: softmax attention over cached tokens, or linear attention over a recurrent state.

mod delta_net;
mod grouped;
mod indexer;
mod kimi_delta;
mod latent;
mod self_attention;

pub use delta_net::DeltaNet;
pub use grouped::{GroupedAttention, QkNorm};
pub use indexer::Indexer;
pub use kimi_delta::KimiDelta;
pub use latent::LatentAttention;
pub use self_attention::SelfAttention;
