//! The engine's side of the cache: it moves KV pages and recurrent state between sequences, the device and the disk.
//! `crate::cache` has the indexes that say what is where.

mod eviction;
mod manager;
pub mod offload;
pub mod recurrent;

pub use manager::CacheManager;
