//! Models on the Hugging Face hub, kept in its standard cache so that other tools share them.
//!
//! Invariant: a file appears in a snapshot only once it is whole, and weights appear after the small files.
//! So a model whose weights are all there can be used without asking the network.

mod cache;
mod choice;
mod client;
mod inventory;
mod remote;
mod repository;
mod transfer;

use std::path::PathBuf;

pub use inventory::{Downloaded, list, remove};
pub use remote::Remote;
pub use repository::{Repository, spellings};

use super::names::Supported;
use crate::error::Result;
use crate::plan::Machine;
use cache::Folder;

/// The checkpoint's folder or its first GGUF file, if the cache has the whole of it.
pub fn cached(repository: &Repository, machine: &Machine) -> Option<PathBuf> {
    Folder::of(repository).find(repository.quant, machine)
}

/// The same, downloaded if need be.
pub fn fetch(repository: &Repository, machine: &Machine, supported: Supported) -> Result<PathBuf> {
    match cached(repository, machine) {
        Some(path) => Ok(path),
        None => Remote::open(repository, machine, supported)?.download(),
    }
}
