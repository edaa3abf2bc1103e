//! Finds a model's files and reads their headers. No weight is read until a layer asks for it.

mod contents;
mod folder;
mod gguf;
pub mod gguf_header;
mod gguf_tokenizer;
mod hub;
mod names;
mod tensors;
mod transfer;

use std::path::Path;

pub(crate) use contents::Role;
pub use contents::{Checkpoint, GenerationConfig};
pub(crate) use gguf::tensor_name as gguf_tensor_name;
pub(crate) use names::Names;
use names::Supported;

use crate::error::{Error, Result};

/// Opens `demo`, a folder, a GGUF file, or `owner/repo[:QUANT]` on the hub.
pub(crate) fn open(model: &str, supported: Supported) -> Result<Checkpoint> {
    let path = Path::new(model);
    if model.eq_ignore_ascii_case("demo") {
        folder::open_demo(supported)
    } else if path.exists() {
        open_path(path, supported)
    } else if let Some(repository) = hub::Repository::parse(model) {
        open_path(&repository.fetch(supported)?, supported)
    } else {
        let cause = "no such file or folder; give a checkpoint folder, a .gguf file, `owner/repo` or `demo`";
        Err(Error::at(model, cause))
    }
}

fn open_path(path: &Path, supported: Supported) -> Result<Checkpoint> {
    if path.is_dir() {
        folder::open(path, supported)
    } else if let Some(folder) = path.parent()
        && path.extension().is_some_and(|extension| extension == "safetensors")
    {
        folder::open(&Path::new(".").join(folder), supported)
    } else {
        gguf::open(path, supported)
    }
}
