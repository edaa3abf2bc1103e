//! Chooses between the file formats.

use std::path::Path;

use super::arch_info::SupportedArchs;
use super::gguf::file_names;
use super::{Checkpoint, gguf, safetensors};
use crate::error::{Error, Result};

/// Opens a folder, a GGUF file, or the folder that a safetensors file is in.
pub fn open_path(path: &Path, supported: SupportedArchs) -> Result<Checkpoint> {
    if path.is_dir() {
        open_folder(path, supported)
    } else if let Some(folder) = path.parent()
        && path.extension().is_some_and(|extension| extension == "safetensors")
    {
        open_folder(&Path::new(".").join(folder), supported)
    } else {
        gguf::open(path, supported)
    }
}

/// Prefers a folder's safetensors to its GGUF files.
fn open_folder(path: &Path, supported: SupportedArchs) -> Result<Checkpoint> {
    let has_weights = path.join(safetensors::INDEX).exists() || path.join("model.safetensors").exists();
    if has_weights && path.join("config.json").is_file() {
        return safetensors::open(path, supported);
    }
    let entries = path.read_dir().map_err(|error| Error::at(path.display(), error))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut models: Vec<_> = names.filter(|name| file_names::is_first_model_file(name)).collect();
    models.sort();
    if !models.iter().all(|name| file_names::looks_like_side_file(name)) {
        models.retain(|name| !file_names::looks_like_side_file(name));
    }
    match &models[..] {
        [] => safetensors::open(path, supported),
        [only] => gguf::open(&path.join(only), supported),
        _ => Err(Error::at(
            path.display(),
            format!("it holds several GGUF files; name one of {}", models.join(", ")),
        )),
    }
}

impl Checkpoint {
    /// What the files call a tensor that a layer asks for.
    pub(crate) fn tensor_name(&self, layer: Option<usize>, name: &str) -> String {
        if self.is_gguf {
            return gguf::tensor_names::tensor_name(self.arch, layer, name);
        }
        safetensors::tensor_names::tensor_name(&self.tensors, self.config.num_hidden_layers, layer, name)
    }
}
