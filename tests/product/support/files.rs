//! Makes variants of the reference checkpoints.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use candle_core::quantized::gguf_file::{self, Content};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use serde_json::Value;
use tempfile::TempDir;

pub const FLASH: &str = "GLM-4.7-Flash";
pub const HYBRID_DENSE: &str = "Qwen3.5-27B";
pub const HYBRID_MOE: &str = "Qwen3.5-35B-A3B";
pub const HYBRID_GLM: &str = "GLM-5.3-Flash";

pub fn checkpoint(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoints").join(name)
}

pub fn demo_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("models/demo")
}

pub fn path_str(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A copy of a checkpoint's folder, to change at will. Links in it become files.
pub struct CheckpointCopy(TempDir);

impl CheckpointCopy {
    pub fn of(source: &Path) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in source.read_dir().unwrap().flatten() {
            fs::write(copy.0.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
        }
        copy
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn edit_json(self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut json = read_json(&self.file(name));
        edit(&mut json);
        fs::write(self.file(name), json.to_string()).unwrap();
        self
    }

    pub fn edit_tensors(self, edit: impl FnOnce(&mut HashMap<String, Tensor>)) -> Self {
        let mut tensors =
            candle_core::safetensors::load(self.file("model.safetensors"), &Device::Cpu).unwrap();
        edit(&mut tensors);
        candle_core::safetensors::save(&tensors, self.file("model.safetensors")).unwrap();
        self
    }

    /// Moves each tensor to the file that `shard` names, and writes the index.
    pub fn sharded(self, shard: impl Fn(&str) -> &'static str) -> Self {
        let tensors = candle_core::safetensors::load(self.file("model.safetensors"), &Device::Cpu).unwrap();
        let map: Value = tensors.keys().map(|name| (name.as_str(), shard(name))).collect();
        let mut files: HashMap<&str, HashMap<String, Tensor>> = HashMap::new();
        for (name, tensor) in tensors {
            files.entry(shard(&name)).or_default().insert(name, tensor);
        }
        for (file, tensors) in &files {
            candle_core::safetensors::save(tensors, self.file(file)).unwrap();
        }
        let index = serde_json::json!({"weight_map": map});
        fs::write(self.file("model.safetensors.index.json"), index.to_string()).unwrap();
        fs::remove_file(self.file("model.safetensors")).unwrap();
        self
    }
}

/// A GGUF file that is read and written by candle, and so not by the code under test.
#[derive(Clone, Default)]
pub struct Gguf {
    pub metadata: HashMap<String, gguf_file::Value>,
    pub tensors: HashMap<String, Tensor>,
}

impl Gguf {
    pub fn of(name: &str) -> Self {
        let mut file = File::open(checkpoint(name).join("model.gguf")).unwrap();
        let content = Content::read(&mut file).unwrap();
        let mut read =
            |name| content.tensor(&mut file, name, &Device::Cpu).unwrap().dequantize(&Device::Cpu).unwrap();
        Self {
            tensors: content.tensor_infos.keys().map(|name| (name.clone(), read(name))).collect(),
            metadata: content.metadata.clone(),
        }
    }

    pub fn set(&mut self, key: &str, value: u32) {
        self.metadata.insert(key.into(), gguf_file::Value::U32(value));
    }

    pub fn bytes(&self) -> Vec<u8> {
        let tensors: Vec<_> = self
            .tensors
            .iter()
            .map(|(name, tensor)| (name.as_str(), QTensor::quantize(tensor, GgmlDType::F32).unwrap()))
            .collect();
        let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
        let metadata: Vec<_> = self.metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
        let mut bytes = std::io::Cursor::new(Vec::new());
        gguf_file::write(&mut bytes, &metadata, &tensors).unwrap();
        bytes.into_inner()
    }

    /// Splits the model as llama.cpp does, with the metadata in a first part that has no tensors.
    pub fn split(mut self, stem: &str) -> Vec<(String, Vec<u8>)> {
        let mut parts = [
            Self { metadata: std::mem::take(&mut self.metadata), ..Self::default() },
            Self::default(),
            Self::default(),
        ];
        for (index, (name, tensor)) in self.tensors.into_iter().enumerate() {
            parts[1 + index % 2].tensors.insert(name, tensor);
        }
        let finish = |(number, part): (u32, &mut Self)| {
            part.set("split.no", number);
            part.set("split.count", 3);
            (format!("{stem}-{:05}-of-00003.gguf", number + 1), part.bytes())
        };
        (0..).zip(&mut parts).map(finish).collect()
    }
}

/// Writes files to a new folder. Returns it, and the first file's path.
pub fn write_files(files: &[(String, Vec<u8>)]) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let first = folder.path().join(&files[0].0);
    (folder, first)
}

/// The demo's GGUF without its draft layer, and that layer as llama.cpp's converter writes it alone.
pub fn gguf_and_draft_layer() -> [(String, Vec<u8>); 2] {
    let mut model = Gguf::of("demo-mtp");
    let mut layer = model.clone();
    layer.tensors.retain(|name, _| name.starts_with("blk.3.") || !name.starts_with("blk."));
    model.tensors.retain(|name, _| !name.starts_with("blk.3."));
    model.set("deepseek2.block_count", 3);
    model.set("deepseek2.nextn_predict_layers", 0);
    [("demo-Q8_0.gguf".into(), model.bytes()), ("mtp-demo-Q8_0.gguf".into(), layer.bytes())]
}
