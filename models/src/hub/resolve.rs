//! Finds models by the names that `--model` takes, for the architectures that are here.

use std::path::{Path, PathBuf};

use ruminate_kernels::Backend;

use super::cache::inventory::{self, Downloaded};
use super::cache::layout::Folder;
use super::download;
use super::repository::{Repository, spellings};
use crate::arch::supported;
use crate::checkpoint::{self, Checkpoint, DraftLayerUse, Outline, safetensors};
use crate::error::{Error, Result};
use crate::placement::Machine;
use crate::weights::{LoadOptions, machine};

impl Checkpoint {
    /// Opens `demo`, a folder, a GGUF file, or a model on the hub, which is downloaded if need be and if it can be
    /// loaded with these options.
    ///
    /// If no quantisation is named, it is the best that fits the machine.
    pub fn open_for(model: &str, backend: &Backend, options: LoadOptions) -> Result<Self> {
        let machine = machine(backend)?;
        Self::open_checked(model, &machine, |outline| options.plan(outline, backend, &machine).map(drop))
    }

    /// The same, for the CPU.
    pub fn open(model: &str) -> Result<Self> {
        let host = ruminate_kernels::available_host_memory() as u64;
        Self::open_checked(model, &Machine { cards: Vec::new(), host }, |_| Ok(()))
    }

    fn open_checked(
        model: &str,
        machine: &Machine,
        check: impl FnOnce(&Outline) -> Result<()>,
    ) -> Result<Self> {
        match locate(model, machine)? {
            Located::Here(checkpoint) => Ok(*checkpoint),
            Located::OnHub(repository) => {
                let supported = supported();
                let path = download::model(&repository, machine, &supported, check)?;
                checkpoint::open_path(&path, &supported)
            }
        }
    }
}

impl Outline {
    /// Of the model that [`Checkpoint::open_for`] would open. Nothing is downloaded but headers.
    pub fn read(model: &str, machine: &Machine, draft_layer: DraftLayerUse) -> Result<Self> {
        match locate(model, machine)? {
            Located::Here(mut checkpoint) => {
                checkpoint.use_draft_layer(draft_layer)?;
                Ok(checkpoint.outline())
            }
            Located::OnHub(repository) => {
                let mut outline = download::outline(&repository, machine, &supported())?;
                outline.count_draft_layer(draft_layer != DraftLayerUse::Skipped && outline.has_draft_layer());
                Ok(outline)
            }
        }
    }
}

enum Located {
    Here(Box<Checkpoint>),
    OnHub(Repository),
}

fn locate(model: &str, machine: &Machine) -> Result<Located> {
    let supported = supported();
    let checkpoint = if model.eq_ignore_ascii_case("demo") {
        safetensors::open_demo(&supported)?
    } else if Path::new(model).exists() {
        checkpoint::open_path(Path::new(model), &supported)?
    } else if let Some(repository) = Repository::parse(model) {
        match Folder::of(&repository).find(&repository, machine) {
            Some(path) => checkpoint::open_path(&path, &supported)?,
            None => return Ok(Located::OnHub(repository)),
        }
    } else {
        let kinds = format!("a checkpoint folder, a .gguf file, `demo`, {}", spellings());
        return Err(Error::at(model, format!("no such file or folder; give {kinds}")));
    };
    Ok(Located::Here(Box::new(checkpoint)))
}

/// Downloads what the cache lacks of a model's latest version. Returns its folder, or its first GGUF file.
pub fn pull(model: &str, machine: &Machine) -> Result<PathBuf> {
    // It may be for another machine, or for flags that are not known here.
    download::model(&repository(model)?, machine, &supported(), |_| Ok(()))
}

/// The models in the hub cache.
pub fn downloaded() -> Vec<Downloaded> {
    inventory::list(&supported())
}

/// Takes a model out of the hub cache. Returns what went, with the bytes that this freed.
pub fn remove_downloaded(model: &str) -> Result<Vec<Downloaded>> {
    inventory::remove(&repository(model)?, &supported())
}

fn repository(model: &str) -> Result<Repository> {
    let unknown = || Error::at(model, format!("this is no name of a model on the hub; give {}", spellings()));
    Repository::parse(model).ok_or_else(unknown)
}
