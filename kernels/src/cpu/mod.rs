//! The tuned CPU kernels. Each is written once against [`simd::Simd`] and compiled for every
//! instruction set.
//!
//! Invariant: a token's result does not depend on the other tokens of a step, nor on the thread count.

#![allow(clippy::needless_range_loop, reason = "fixed-count index loops are what unrolls into registers")]

mod arena;
mod attention;
mod context;
mod delta;
mod kv_rows;
mod matmul;
mod pool;
mod rowwise;
pub mod simd;
mod topology;
mod vectors;
mod view;

pub use attention::{AttentionProblem, index_scores, pooled_keys};
pub use context::Cpu;
pub use delta::Delta;
pub use kv_rows::HostRows;
pub use matmul::{PREFETCH, Packing, Panels};
pub use rowwise::{NormWeights, Rotation};
pub use view::{View, on_host, with_view, with_views};
