//! The ops. Each takes and gives f32 tensors, and runs the body that its backend names.

mod attention;
mod embedding;
mod experts;
mod indexer;
mod linear;
mod mixture;
mod norm;
mod rope;
mod router;

pub use attention::Attention;
pub use embedding::Embedding;
pub use experts::{Experts, GatedMlp};
pub(crate) use indexer::index_scores;
pub use indexer::select_tokens;
pub use linear::Linear;
pub use mixture::Mixture;
pub use norm::RmsNorm;
pub use rope::{Angles, Rope};
pub use router::{Router, Routing};

pub use crate::routing::{Gating, RouterConfig};
pub use crate::selection::Selection;
