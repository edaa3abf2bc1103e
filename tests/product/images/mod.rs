//! Images: each tower against transformers, the ways in, real pictures, and the cache.

mod caching;
mod pictures;
mod towers;
mod ways_in;
