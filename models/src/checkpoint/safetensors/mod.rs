//! Checkpoints as transformers saves them: `config.json`, `tokenizer.json` and safetensors.

mod config;
mod shards;
pub mod tensor_names;

use std::path::{Path, PathBuf};

use ruminate_kernels::Blob;
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::Value;

use config::{default_template, listed_stop_tokens};
pub use config::{parse_config, parse_json, without_bom};
use shards::is_needed;
pub use shards::{INDEX, SMALL_FILES, tensor_format, tower_files, weight_files};
use tensor_names::is_vision;

use super::arch_info::SupportedArchs;
use super::tensors::{Tensors, map_file};
use super::tokenizer::Tokenizer;
use super::{Checkpoint, DraftLayerUse, GenerationConfig};
use crate::error::{Error, Result};

enum CheckpointDir<'a> {
    Disk(&'a Path),
    Demo,
}

pub fn open(path: &Path, supported: SupportedArchs) -> Result<Checkpoint> {
    CheckpointDir::Disk(path).open(supported)
}

pub fn open_demo(supported: SupportedArchs) -> Result<Checkpoint> {
    CheckpointDir::Demo.open(supported)
}

/// Adds those of the draft layer's shards that were downloaded.
pub fn add_draft_shards(shards: &[PathBuf], layers: usize, tensors: &mut Tensors) -> Result<()> {
    for shard in shards.iter().filter(|shard| shard.exists()) {
        if let (Some(folder), Some(file)) = (shard.parent(), shard.file_name()) {
            CheckpointDir::Disk(folder).add_tensors(&file.to_string_lossy(), layers, tensors)?;
        }
    }
    Ok(())
}

/// The JSON of a file beside the weights, which is null if the file is absent.
pub fn read_json(folder: &Path, file: &str) -> Result<Value> {
    CheckpointDir::Disk(folder).json(file)
}

/// The tensors of a checkpoint's vision tower, under the names that `rename` gives them.
pub fn tower_tensors(checkpoint: &Checkpoint, rename: fn(&str) -> String) -> Result<Tensors> {
    let folder = CheckpointDir::Disk(Path::new(&checkpoint.place));
    let mut tensors = Tensors::new(checkpoint.place.clone(), Vec::new());
    for file in tower_files(&folder.json(INDEX)?) {
        let path = folder.path_of(file);
        let mapped = checkpoint.files().find(|bytes| bytes.path() == Some(Path::new(&path)));
        let bytes = mapped.cloned().map_or_else(|| folder.require(file), Ok)?;
        folder.add_named(file, bytes, usize::MAX, &mut tensors, |name| {
            is_vision(&name).then(|| rename(&name))
        })?;
    }
    Ok(tensors)
}

impl CheckpointDir<'_> {
    fn path_of(&self, file: &str) -> String {
        match self {
            Self::Disk(path) => path.join(file).display().to_string(),
            Self::Demo => format!("demo/{file}"),
        }
    }

    fn read(&self, file: &str) -> Result<Option<Blob>> {
        macro_rules! built_in {
            ($($name:literal),*) => {
                match file {
                    $($name => Some(include_bytes!(concat!("../../../demo/", $name))[..].into()),)*
                    _ => None,
                }
            };
        }
        match self {
            Self::Disk(path) => path.join(file).exists().then(|| map_file(&path.join(file))).transpose(),
            Self::Demo => Ok(built_in!(
                "config.json",
                "generation_config.json",
                "model.safetensors",
                "tokenizer.json",
                "tokenizer_config.json"
            )),
        }
    }

    fn require(&self, file: &str) -> Result<Blob> {
        self.read(file)?.ok_or_else(|| {
            Error::at(self.path_of(file), "the file is missing; download the whole checkpoint")
        })
    }

    /// A file's JSON, which is null if the file is absent.
    fn json(&self, file: &str) -> Result<Value> {
        self.read(file)?.map_or(Ok(Value::Null), |bytes| parse_json(&bytes)).map_err(self.in_file(file))
    }

    fn in_file(&self, file: &str) -> impl Fn(String) -> Error {
        let path = self.path_of(file);
        move |cause| Error::at(&path, cause)
    }

    fn open(&self, supported: SupportedArchs) -> Result<Checkpoint> {
        let config_bytes = self.require("config.json")?;
        let json = parse_json(&config_bytes).map_err(self.in_file("config.json"))?;
        let (arch, config) = parse_config(&json, supported).map_err(self.in_file("config.json"))?;

        let mut tensors = Tensors::new(self.path_of(""), config_bytes.to_vec());
        let draft_shards = self.add_shards(config.num_hidden_layers, &mut tensors)?;

        let tokenizer = parse_json(&self.require("tokenizer.json")?)
            .and_then(|json| Tokenizer::from_json(json, config.vocab_size));
        let tokenizer = tokenizer.map_err(self.in_file("tokenizer.json"))?;
        let tokenizer_config = self.json("tokenizer_config.json")?;
        let generation = self.json("generation_config.json")?;
        let token = |key: &str| {
            let token = &tokenizer_config[key];
            token.as_str().or(token["content"].as_str()).map(str::to_owned)
        };
        let mut stop_tokens = listed_stop_tokens(&json);
        stop_tokens.extend(listed_stop_tokens(&json["text_config"]));
        stop_tokens.extend(listed_stop_tokens(&generation));
        stop_tokens.extend(token("eos_token").and_then(|text| tokenizer.added_id(&text)));
        stop_tokens.extend(arch.end_of_turn.and_then(|text| tokenizer.added_id(text)));
        let chat_template = match self.read("chat_template.jinja")? {
            Some(bytes) => Some(String::from_utf8_lossy(without_bom(&bytes)).into_owned()),
            None => default_template(&tokenizer_config["chat_template"])
                .or(default_template(&self.json("chat_template.json")?["chat_template"])),
        };
        let defaults =
            Option::<GenerationConfig>::deserialize(&generation).map_err(|error| error.to_string());
        Ok(Checkpoint {
            stop_tokens,
            tokenizer: tokenizer.into(),
            chat_template,
            bos_token: token("bos_token"),
            eos_token: token("eos_token"),
            generation: defaults.map_err(self.in_file("generation_config.json"))?.unwrap_or_default(),
            place: self.path_of(""),
            arch,
            config,
            tensors,
            config_with_tower: json["vision_config"].is_object().then_some(json),
            is_gguf: false,
            draft_shards,
            draft_layer: DraftLayerUse::Skipped,
        })
    }

    /// Adds the model's own shards, and returns the paths of those that hold only the draft layer.
    fn add_shards(&self, layers: usize, tensors: &mut Tensors) -> Result<Vec<PathBuf>> {
        let index = self.json(INDEX)?;
        let mut draft_shards = Vec::new();
        for file in weight_files(&index) {
            if is_needed(&index, file, layers) {
                self.add_tensors(file, layers, tensors)?;
            } else {
                draft_shards.push(self.path_of(file).into());
            }
        }
        Ok(draft_shards)
    }

    fn add_tensors(&self, file: &str, layers: usize, tensors: &mut Tensors) -> Result<()> {
        self.add_named(file, self.require(file)?, layers, tensors, |name| (!is_vision(&name)).then_some(name))
    }

    /// Adds those of a file's tensors that `name_of` gives a name.
    fn add_named(
        &self,
        file: &str,
        bytes: Blob,
        layers: usize,
        tensors: &mut Tensors,
        name_of: impl Fn(String) -> Option<String>,
    ) -> Result<()> {
        let damaged = |error| format!("the file is damaged or cut short ({error}); download it again");
        let (header_len, header) =
            SafeTensors::read_metadata(&bytes).map_err(damaged).map_err(self.in_file(file))?;
        tensors.begin_file(self.path_of(file), bytes);
        for (name, info) in header.tensors() {
            let Some(name) = name_of(name) else { continue };
            let dtype = info.dtype.to_string();
            let format = tensor_format(&name, &dtype, layers).map_err(self.in_file(file))?.ok_or(dtype);
            let (start, end) = info.data_offsets;
            tensors.add(name, format, info.shape.clone(), 8 + header_len + start, end - start)?;
        }
        Ok(())
    }
}
