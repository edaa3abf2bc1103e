//! The ops that models call. Each takes and gives f32 tensors, and runs the implementation that its backend
//! names.

mod attention;
mod delta;
mod embedding;
mod gate;
mod linear;
mod logits;
mod moe;
mod norm;
mod rope;
mod streams;

pub(crate) use attention::pool_scores;
pub use attention::{Attention, KeyPools, Selection, select_tokens};
pub use delta::GatedDelta;
pub use embedding::Embedding;
pub use gate::Gate;
pub use linear::Linear;
pub use logits::Logits;
pub use moe::{Experts, GatedMlp, Mixture, Router};
pub use norm::Norm;
pub use rope::{Angles, Rope};
pub use streams::{HyperConnection, PendingResidual, Streams};

pub use crate::spec::{
    Activation, Axis, Decay, DeltaInputs, DeltaRule, Gating, HeadOrder, OutputGate, RotaryPair, RouterConfig,
    StreamMixing,
};
