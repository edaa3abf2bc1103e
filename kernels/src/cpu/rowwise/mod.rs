//! The ops that treat each token's row alone.

mod gate;
mod norm;
mod rope;
mod router;
mod streams;

pub use norm::NormWeights;
pub use rope::Rotation;
