//! The ops. Each takes and gives f32 tensors, and runs the body that its backend names.

mod attention;
mod delta;
mod embedding;
mod experts;
mod gate;
mod indexer;
mod key_pools;
mod linear;
mod logits;
mod mixture;
mod norm;
mod portable_attention;
mod portable_delta;
mod rope;
mod router;
mod streams;

pub use attention::Attention;
pub use delta::GatedDelta;
pub use embedding::Embedding;
pub use experts::{Experts, GatedMlp};
pub use gate::SigmoidGate;
pub(crate) use indexer::pool_scores;
pub use indexer::{Selection, select_tokens};
pub use key_pools::KeyPools;
pub use linear::Linear;
pub use logits::Logits;
pub use mixture::Mixture;
pub use norm::{LayerNorm, RmsNorm};
pub use rope::{Angles, Rope};
pub use router::Router;
pub use streams::{HyperConnection, OpenStreams, Streams};

pub use crate::delta_rule::{Decay, DeltaInputs, DeltaRule, HeadOrder, OutputGate};
pub use crate::routing::{Gating, RouterConfig};
pub use crate::stream_mixing::StreamMixing;
