//! Matrix products and routed experts.
//!
//! Weights are repacked at load (`panels`), and inputs rounded to eight bits (`activations`). `tasks` shares a
//! product among threads, and `tiles` picks the kernel for its weight format. A new format's reader goes in
//! `formats`, `low_bit` or `floats`.

mod activations;
mod dots;
mod expanded;
mod experts;
mod floats;
mod formats;
mod low_bit;
mod panels;
mod quant;
mod tasks;
mod tiles;
mod unpack;

pub use panels::{PREFETCH, Packing, Panels};
