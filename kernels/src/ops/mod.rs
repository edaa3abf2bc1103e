//! The ops. Each takes and gives f32 tensors, and runs the body that its backend names.

mod attention;
mod embedding;
mod experts;
mod indexer;
mod linear;
mod logits;
mod mixture;
mod norm;
mod portable_attention;
mod rope;
mod router;

pub use attention::Attention;
pub use embedding::Embedding;
pub use experts::{Experts, GatedMlp};
pub(crate) use indexer::index_scores;
pub use indexer::{Selection, select_tokens};
pub use linear::Linear;
pub use logits::Logits;
pub use mixture::Mixture;
pub use norm::{LayerNorm, RmsNorm};
pub use rope::{Angles, Rope};
pub use router::Router;

pub use crate::routing::{Gating, RouterConfig};
