//! Finds models by the names that `--model` takes, for the architectures that are here.

use std::path::PathBuf;

use crate::arch::supported;
use crate::checkpoint::hub::{self, Downloaded, Remote, Repository};
use crate::checkpoint::{self, Checkpoint, Outline, Source};
use crate::error::{Error, Result};
use crate::plan::Machine;

impl Checkpoint {
    /// Opens `demo`, a folder, a GGUF file, or a model on the hub, which is downloaded if need be.
    ///
    /// If no quantisation is named, it is the best that fits `machine`.
    pub fn open_for(model: &str, machine: &Machine) -> Result<Self> {
        let supported = supported();
        match Source::of(model)? {
            Source::Demo => checkpoint::open_demo(&supported),
            Source::Path(path) => checkpoint::open_path(path, &supported),
            Source::Hub(repository) => {
                checkpoint::open_path(&hub::fetch(&repository, machine, &supported)?, &supported)
            }
        }
    }

    /// The same, for the CPU.
    pub fn open(model: &str) -> Result<Self> {
        let host = ruminate_kernels::available_host_memory() as u64;
        Self::open_for(model, &Machine { cards: Vec::new(), host })
    }
}

impl Outline {
    /// Of the model that [`Checkpoint::open_for`] would open. Nothing is downloaded but headers.
    pub fn read(model: &str, machine: &Machine) -> Result<Self> {
        let Source::Hub(repository) = Source::of(model)? else {
            return Ok(Checkpoint::open_for(model, machine)?.outline());
        };
        match hub::cached(&repository, machine) {
            Some(path) => Ok(checkpoint::open_path(&path, &supported())?.outline()),
            None => Remote::open(&repository, machine, &supported())?.outline(),
        }
    }
}

/// Downloads what the cache lacks of a model's latest version. Returns its folder, or its first GGUF file.
pub fn pull(model: &str, machine: &Machine) -> Result<PathBuf> {
    Remote::open(&repository(model)?, machine, &supported())?.download()
}

/// The models in the hub cache.
pub fn downloaded() -> Vec<Downloaded> {
    hub::list(&supported())
}

/// Takes a model out of the hub cache. Returns what went, with the bytes that this freed.
pub fn remove_downloaded(model: &str) -> Result<Vec<Downloaded>> {
    hub::remove(&repository(model)?, &supported())
}

fn repository(model: &str) -> Result<Repository<'_>> {
    let unknown =
        || Error::at(model, format!("this is no name of a model on the hub; give {}", hub::spellings()));
    Repository::parse(model).ok_or_else(unknown)
}
