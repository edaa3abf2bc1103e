//! Finds models by the names that `--model` takes, for the architectures that are here.

use std::path::{Path, PathBuf};

use ruminate_kernels::Backend;

use super::cache::copies;
use super::cache::inventory::{self, StoredModel};
use super::cache::layout::RepoCache;
use super::repository::{Repository, accepted_names};
use super::{download, env};
use crate::arch::supported;
use crate::checkpoint::{self, Checkpoint, DraftLayerUse, ModelSummary, safetensors};
use crate::error::{Error, Result};
use crate::placement::MachineMemory;
use crate::progress::LoadObserver;
use crate::vision::{Vision, VisionOptions};
use crate::weights::{LoadOptions, Quantize, QuantizedCopy, machine_memory};

impl Checkpoint {
    /// Opens `demo`, a folder, a GGUF file, or a model on the hub, which is downloaded if need be and if it can be
    /// loaded with these options.
    ///
    /// If the name gives no quantisation, the best one that fits the machine is taken.
    pub fn open_for(
        model: &str,
        backend: &Backend,
        options: LoadOptions,
        observer: &LoadObserver,
    ) -> Result<Self> {
        // Only the choice of a file, and the check before a download, need the memory of further cards.
        let is_file_named =
            Path::new(model).exists() || Repository::parse(model).is_none_or(|named| named.quant.is_some());
        if is_file_named && let Resolved::Local(checkpoint) = resolve(model, &machine_memory(backend)?)? {
            return Ok(*checkpoint);
        }
        let backend = &backend.with_every_gpu();
        let machine = machine_memory(backend)?;
        Self::open_with_check(model, &machine, observer, |summary| {
            options.place(summary, backend, &machine).map(drop)
        })
    }

    /// Opens a model as [`Self::open_for`] does, but for the CPU, and without checking that it fits.
    pub fn open(model: &str) -> Result<Self> {
        let host = ruminate_kernels::available_host_memory() as u64;
        let machine = MachineMemory { cards: Vec::new(), host };
        Self::open_with_check(model, &machine, &LoadObserver::default(), |_| Ok(()))
    }

    /// Opens a folder or a GGUF file. A program that opens no other kind of model is linked without the downloader.
    pub fn open_local(path: &Path) -> Result<Self> {
        checkpoint::open_path(path, &supported())
    }

    /// Where these weights are kept once they are quantised. A model that is in no file has no such place.
    pub fn quantized_copy(&self, quantize: Quantize) -> Option<QuantizedCopy> {
        QuantizedCopy::open(&env::quantized_copies(), self, quantize)
    }

    fn open_with_check(
        model: &str,
        machine: &MachineMemory,
        observer: &LoadObserver,
        check: impl FnOnce(&ModelSummary) -> Result<()>,
    ) -> Result<Self> {
        match resolve(model, machine)? {
            Resolved::Local(checkpoint) => Ok(*checkpoint),
            Resolved::OnHub(repository) => {
                let supported = supported();
                let path = download::model(&repository, machine, &supported, observer, check)?;
                checkpoint::open_path(&path, &supported)
            }
        }
    }
}

impl ModelSummary {
    /// Summarises the model that [`Checkpoint::open_for`] would open. Nothing is downloaded but headers.
    pub fn read(
        model: &str,
        machine: &MachineMemory,
        draft_layer: DraftLayerUse,
        vision: VisionOptions,
    ) -> Result<Self> {
        match resolve(model, machine)? {
            Resolved::Local(mut checkpoint) => {
                checkpoint.use_draft_layer(draft_layer)?;
                let mut summary = checkpoint.summary();
                summary.tower_bytes =
                    Vision::open(&checkpoint, vision)?.map_or(0, |vision| vision.weight_bytes());
                Ok(summary)
            }
            Resolved::OnHub(repository) => {
                let mut summary = download::summary(&repository, machine, &supported())?;
                summary.set_draft_layer_loaded(
                    draft_layer != DraftLayerUse::Skipped && summary.has_draft_layer(),
                );
                if vision.max_tokens == 0 {
                    summary.tower_bytes = 0;
                }
                Ok(summary)
            }
        }
    }
}

enum Resolved {
    Local(Box<Checkpoint>),
    OnHub(Repository),
}

fn resolve(model: &str, machine: &MachineMemory) -> Result<Resolved> {
    let supported = supported();
    let checkpoint = if model.eq_ignore_ascii_case("demo") {
        safetensors::open_demo(&supported)?
    } else if Path::new(model).exists() {
        checkpoint::open_path(Path::new(model), &supported)?
    } else if let Some(repository) = Repository::parse(model) {
        match RepoCache::of(&repository).find(&repository, machine) {
            Some(path) => checkpoint::open_path(&path, &supported)?,
            None => return Ok(Resolved::OnHub(repository)),
        }
    } else {
        let kinds = format!("a checkpoint folder, a .gguf file, `demo`, {}", accepted_names());
        return Err(Error::at(model, format!("no such file or folder; give {kinds}")));
    };
    Ok(Resolved::Local(Box::new(checkpoint)))
}

/// Downloads what the cache lacks of a model's latest version. Returns its folder, or its first GGUF file.
pub fn pull(model: &str, machine: &MachineMemory, observer: &LoadObserver) -> Result<PathBuf> {
    // The fit is not checked: the model may be for another machine, or for flags that are not known here.
    download::model(&repository(model)?, machine, &supported(), observer, |_| Ok(()))
}

/// The models in the hub cache, and the quantised copies.
pub fn list_stored() -> Vec<StoredModel> {
    let mut all = inventory::list(&supported());
    all.extend(copies::list());
    all.sort_by_key(|model| model.name.to_lowercase());
    all
}

/// Removes a downloaded model with its quantised copies, or only copies. Returns what was removed, with the bytes that
/// this freed.
pub fn remove_stored(model: &str) -> Result<Vec<StoredModel>> {
    if let Some(named) = copies::remove_named(model)? {
        return Ok(named);
    }
    let downloads = repository(model).and_then(|repository| inventory::remove(&repository, &supported()));
    let copies = copies::remove_of_model(model)?;
    match downloads {
        Ok(downloads) => Ok(downloads.into_iter().chain(copies).collect()),
        Err(error) if copies.is_empty() => Err(error),
        Err(_) => Ok(copies),
    }
}

fn repository(model: &str) -> Result<Repository> {
    let unknown =
        || Error::at(model, format!("this is no name of a model on the hub; give {}", accepted_names()));
    Repository::parse(model).ok_or_else(unknown)
}
