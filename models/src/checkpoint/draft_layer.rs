//! Finds a model's draft layer: among its own tensors, in shards of their own, or in an `mtp-*.gguf` beside it.
//!
//! Files that hold only that layer are no part of the fingerprint, so stored pages serve with it and without it.

use std::path::{Path, PathBuf};

use super::tensors::{layer_of, map_file};
use super::{Checkpoint, DraftLayerUse, gguf, safetensors};
use crate::error::{Error, Result};

impl Checkpoint {
    /// Sets whether `Model::load` loads the draft layer. Fails only if the layer is required, and unusable.
    pub fn use_draft_layer(&mut self, wanted: DraftLayerUse) -> Result<()> {
        self.draft_layer = DraftLayerUse::Skipped;
        if wanted == DraftLayerUse::Skipped {
            return Ok(());
        }
        match (self.find_draft_layer(), wanted) {
            (Ok(true), _) => self.draft_layer = wanted,
            (Ok(false), DraftLayerUse::Required) => {
                let cause = "it has no draft (MTP) layer that ruminate runs; use `--draft auto`, a model that \
                             kept its layer, or put that layer's `mtp-*.gguf` beside the model's GGUF";
                return Err(Error::at(&self.place, cause));
            }
            (Ok(false), _) => {}
            (Err(error), _) => wanted.tolerate(error)?,
        }
        Ok(())
    }

    /// A config may promise a layer that the weights lack, so this goes by the tensors.
    fn find_draft_layer(&mut self) -> Result<bool> {
        let layer = self.config.num_hidden_layers;
        self.tensors.end_fingerprint();
        if !self.is_gguf {
            safetensors::add_draft_shards(&self.draft_shards, layer, &mut self.tensors)?;
            return Ok(self.tensors.contains(&self.tensor_name(Some(layer), "eh_proj.weight")));
        }
        let projection = format!("blk.{layer}.nextn.eh_proj.weight");
        if !self.tensors.contains(&projection)
            && let Some(file) = draft_file_beside(Path::new(&self.place))
        {
            self.add_draft_file(&file)?;
        }
        Ok(self.tensors.contains(&projection))
    }

    fn add_draft_file(&mut self, file: &Path) -> Result<()> {
        let in_file = |cause| Error::at(file.display(), cause);
        let bytes = map_file(file)?;
        let header = gguf::header::parse(&bytes).map_err(|error| in_file(error.to_string()))?;
        bytes.release();
        let (_, draft_config) = gguf::config::parse(&header.metadata, &[self.arch]).map_err(in_file)?;
        let layer = self.config.num_hidden_layers;
        if (draft_config.num_hidden_layers, draft_config.hidden_size) != (layer, self.config.hidden_size) {
            return Err(in_file("it is the draft layer of another model; move it to another folder".into()));
        }
        self.tensors.begin_file(file.display().to_string(), bytes);
        for tensor in header.tensors.into_iter().filter(|tensor| layer_of(&tensor.name, layer) == Some(layer))
        {
            self.tensors.add(tensor.name, tensor.format, tensor.dims, tensor.start, tensor.len)?;
        }
        Ok(())
    }
}

fn draft_file_beside(model: &Path) -> Option<PathBuf> {
    let folder = Path::new(".").join(model.parent()?);
    let entries = folder.read_dir().ok()?;
    let files: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    let file = gguf::file_names::draft_file(&model.file_name()?.to_string_lossy(), &files)?;
    Some(folder.join(file))
}
