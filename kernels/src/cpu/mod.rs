//! The tuned CPU kernels. Each is written once against [`simd::Simd`] and compiled for every
//! instruction set.
//!
//! Invariant: a token's result does not depend on the other tokens of a step, nor on the thread count.

#![allow(clippy::needless_range_loop, reason = "fixed-count index loops are what unrolls into registers")]

mod activations;
mod arena;
mod attention;
mod blocks;
mod context;
mod delta;
mod dots;
mod expanded;
mod experts;
mod floats;
mod gates;
mod key_pools;
mod low_bit;
mod matmul;
mod panels;
mod pool;
mod quant;
mod rows;
pub mod simd;
mod streams;
mod tiles;
mod tokenwise;
mod topology;
mod unpack;
mod vectors;
mod view;

pub use attention::{Attention, index_scores};
pub use context::Cpu;
pub use delta::Delta;
pub use key_pools::pooled_keys;
pub use panels::{PREFETCH, Packing, Panels};
pub use rows::HostRows;
pub use tokenwise::Rotation;
pub use view::{View, on_host, with_view, with_views};
