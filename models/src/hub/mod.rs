//! Turns a model's name into local files. A path is taken as it is; a repository on the Hugging Face hub is
//! downloaded into the hub's standard cache, which other tools share.
//!
//! Invariant: a file appears in a snapshot only once it is whole, and weights appear after the small files.
//! So a model whose weights are all there can be used without asking the network.

mod cache;
#[cfg_attr(not(feature = "hub"), path = "no_download.rs")]
mod download;
mod env;
mod repository;
mod resolve;
mod selection;

pub use cache::inventory::StoredModel;
pub use resolve::{list_stored, pull, remove_stored};
