//! Attention over paged rows in host memory.
//!
//! Invariant: a token's result depends on its own sequence alone. Keys are taken in tiles and segments
//! that start at fixed positions, a masked key adds exactly nothing, and segments are joined from first to
//! last whichever threads computed them. The tests compare chunkings and thread counts bit for bit.

mod index;
mod job;
mod lookahead;
mod partial;
mod pass;
mod queries;
mod scores;
mod split;
mod tile;

pub use index::index_scores;
pub use job::Attention;
