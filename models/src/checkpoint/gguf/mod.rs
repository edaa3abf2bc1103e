//! GGUF checkpoints, in one file or split.

pub mod config;
pub mod file_names;
pub mod header;
pub mod synthetic;
pub mod tensor_names;
mod tokenizer;
pub mod unsupported;

use std::path::Path;

use ruminate_kernels::Blob;
use serde_json::{Map, Value};

use header::{GgufHeader, HeaderError};

use super::arch_info::SupportedArchs;
use super::tensors::{Tensors, map_file};
use super::{Checkpoint, DraftLayerUse, GenerationConfig};
use crate::config::{Config, MAX_SIZE};
use crate::error::{Error, Result};

/// The prefixes of tensors that ollama keeps in a model's file beside its text model.
const UNUSED_TENSORS: [&str; 3] = ["v.", "mm.", "mtp."];

pub fn open(path: &Path, supported: SupportedArchs) -> Result<Checkpoint> {
    let location = path.display().to_string();
    let mut tensors = Tensors::new(location.clone(), Vec::new());
    let mut metadata = None;
    // Reported after the config's errors, as an unknown architecture explains an unknown tensor.
    let mut tensor_check = Ok(());
    let files = file_names::parts(&location);
    for file in &files {
        let bytes = map_part(file)?;
        let header = read_header(&bytes).map_err(|error| Error::at(file, error))?;
        tensor_check =
            tensor_check.and(unsupported::check_tensors(&header).map_err(|cause| Error::at(file, cause)));
        bytes.release();
        tensors.begin_file(file.clone(), bytes);
        for tensor in header.tensors {
            tensors.add(tensor.name, tensor.format, tensor.dims, tensor.start, tensor.len)?;
        }
        metadata.get_or_insert(header.metadata);
    }
    let metadata = metadata.expect("a model has at least one file");
    let in_file = |cause| Error::at(&location, cause);
    check_part_count(&metadata, files.len()).map_err(in_file)?;
    let (arch, mut config) = config::parse(&metadata, supported).map_err(in_file)?;
    tensor_check?;
    take_sizes_from_tensors(&mut config, &tensors);

    let tokenizer = tokenizer::build(&metadata, config.vocab_size).map_err(in_file)?;
    let token_text = |kind| {
        let bytes = tokenizer.token_bytes().get(special_token(&metadata, kind)? as usize)?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    };
    let mut stop_tokens = listed_stop_tokens(&metadata);
    stop_tokens.extend(arch.end_of_turn.and_then(|text| tokenizer.added_id(text)));
    Ok(Checkpoint {
        chat_template: metadata.get("tokenizer.chat_template").and_then(Value::as_str).map(str::to_owned),
        bos_token: token_text("bos"),
        eos_token: token_text("eos"),
        stop_tokens,
        generation: generation_config(&metadata),
        tokenizer: tokenizer.into(),
        place: location,
        arch,
        config,
        tensors,
        config_with_tower: None,
        is_gguf: true,
        draft_shards: Vec::new(),
        draft_layer: DraftLayerUse::Skipped,
    })
}

fn map_part(file: &str) -> Result<Blob> {
    if !Path::new(file).exists() {
        return Err(Error::at(
            file,
            "this part of the model is missing; download all of its parts into one folder",
        ));
    }
    map_file(Path::new(file))
}

/// A part that was renamed looks like a whole model.
fn check_part_count(metadata: &Map<String, Value>, found: usize) -> Result<(), String> {
    match metadata.get("split.count").and_then(Value::as_u64) {
        Some(count) if count > found as u64 => Err(format!(
            "this is one of {count} parts; keep their names, which end in -00001-of-{count:05}.gguf and so on"
        )),
        _ => Ok(()),
    }
}

/// A header with the text model's tensors, under llama.cpp's names.
pub fn read_header(bytes: &[u8]) -> Result<GgufHeader, HeaderError> {
    let mut header = header::parse(bytes)?;
    header.tensors.retain(|tensor| !UNUSED_TENSORS.iter().any(|prefix| tensor.name.starts_with(prefix)));
    for tensor in header.tensors.iter_mut().filter(|tensor| tensor.name.ends_with(".ssm_dt")) {
        tensor.name.push_str(".bias");
    }
    Ok(header)
}

/// The embedding may have rows of padding, and ollama does not state the width of Qwen3's experts.
fn take_sizes_from_tensors(config: &mut Config, tensors: &Tensors) {
    if let Some(&[rows, _]) = tensors.dims("token_embd.weight") {
        config.vocab_size = config.vocab_size.max(rows.min(MAX_SIZE));
    }
    if config.moe_intermediate_size == 0
        && let Some(&[_, _, width]) = tensors.dims("blk.0.ffn_down_exps.weight")
    {
        config.moe_intermediate_size = width.min(MAX_SIZE);
    }
}

fn special_token(metadata: &Map<String, Value>, kind: &str) -> Option<u32> {
    let id = metadata.get(&format!("tokenizer.ggml.{kind}_token_id"))?.as_u64()?;
    Some(id as u32)
}

fn listed_stop_tokens(metadata: &Map<String, Value>) -> Vec<u32> {
    let named = ["eos", "eot", "eom"].into_iter().filter_map(|kind| special_token(metadata, kind));
    let list = metadata.get("tokenizer.ggml.eos_token_ids").and_then(Value::as_array);
    let listed = list.into_iter().flatten().filter_map(|id| u32::try_from(id.as_u64()?).ok());
    named.chain(listed).collect()
}

fn generation_config(metadata: &Map<String, Value>) -> GenerationConfig {
    let sampling = |key: &str| {
        metadata.get(&format!("general.sampling.{key}")).and_then(Value::as_f64).map(|value| value as f32)
    };
    GenerationConfig {
        do_sample: None,
        temperature: sampling("temp"),
        top_p: sampling("top_p"),
        top_k: sampling("top_k").map(|k| k as i64),
        min_p: sampling("min_p"),
        repetition_penalty: sampling("penalty_repeat"),
    }
}
