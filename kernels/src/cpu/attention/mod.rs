//! Attention over paged rows in host memory.
//!
//! Invariant: a token's result depends on its own sequence alone. Keys are taken in tiles and segments
//! that start at fixed positions, a masked key adds exactly nothing, and segments are joined from first to
//! last whichever threads computed them. The tests compare chunkings and thread counts bit for bit.
//!
//! `tasks` shares the work out. For each `tile` of rows, `flash` has `scores` multiply the keys and `mixer` the values,
//! both in the `word`s of the cache's type.

mod flash;
mod indexer;
mod key_pools;
mod mixer;
mod partial;
mod prefetch;
mod problem;
mod queries;
mod scores;
mod tasks;
mod tile;
mod word;

pub use indexer::index_scores;
pub use key_pools::pooled_keys;
pub use problem::AttentionProblem;
