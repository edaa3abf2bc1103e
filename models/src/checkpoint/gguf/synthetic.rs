//! Writes a GGUF with GLM-4.7-Flash's real sizes and random weights, so that a machine can be timed offline. llama.cpp
//! opens it too.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use candle_core::quantized::GgmlDType::{self, F32, Q4K, Q5K, Q6K, Q8_0};
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{QTensor, ggml_file};
use candle_core::{Device, Tensor};

use crate::error::{Error, Result};

const VOCABULARY: usize = 154_880;
/// Quantising is slow, so a tensor repeats this many blocks. The count is prime, so that rows differ.
const POOL_BLOCKS: usize = 4099;

const SIZES: [(&str, u32); 18] = [
    ("context_length", 202_752),
    ("embedding_length", 2048),
    ("feed_forward_length", 10_240),
    ("leading_dense_block_count", 1),
    ("attention.head_count", 20),
    ("attention.head_count_kv", 1),
    ("attention.q_lora_rank", 768),
    ("attention.kv_lora_rank", 512),
    ("attention.key_length", 576),
    ("attention.value_length", 512),
    ("attention.key_length_mla", 256),
    ("attention.value_length_mla", 256),
    ("rope.dimension_count", 64),
    ("expert_count", 64),
    ("expert_used_count", 4),
    ("expert_shared_count", 1),
    ("expert_feed_forward_length", 1536),
    ("expert_gating_func", 2),
];

/// Each tensor's name, shape and type.
type TensorSpecs = &'static [(&'static str, &'static [usize], GgmlDType)];
const OUTSIDE_BLOCKS: TensorSpecs = &[
    ("token_embd.weight", &[VOCABULARY, 2048], Q4K),
    ("output_norm.weight", &[2048], F32),
    ("output.weight", &[VOCABULARY, 2048], Q6K),
];
const ATTENTION: TensorSpecs = &[
    ("attn_norm.weight", &[2048], F32),
    ("attn_q_a.weight", &[768, 2048], Q4K),
    ("attn_q_a_norm.weight", &[768], F32),
    ("attn_q_b.weight", &[5120, 768], Q4K),
    ("attn_kv_a_mqa.weight", &[576, 2048], Q8_0),
    ("attn_kv_a_norm.weight", &[512], F32),
    ("attn_k_b.weight", &[20, 512, 192], Q8_0),
    ("attn_v_b.weight", &[20, 256, 512], Q8_0),
    ("attn_output.weight", &[2048, 5120], Q4K),
    ("ffn_norm.weight", &[2048], F32),
];
const DENSE: TensorSpecs = &[
    ("ffn_gate.weight", &[10_240, 2048], Q4K),
    ("ffn_up.weight", &[10_240, 2048], Q4K),
    ("ffn_down.weight", &[2048, 10_240], Q6K),
];
const MIXTURE: TensorSpecs = &[
    ("ffn_gate_inp.weight", &[64, 2048], F32),
    ("exp_probs_b.bias", &[64], F32),
    ("ffn_gate_exps.weight", &[64, 1536, 2048], Q4K),
    ("ffn_up_exps.weight", &[64, 1536, 2048], Q4K),
    ("ffn_down_exps.weight", &[64, 2048, 1536], Q4K),
    ("ffn_gate_shexp.weight", &[1536, 2048], Q5K),
    ("ffn_up_shexp.weight", &[1536, 2048], Q5K),
    ("ffn_down_shexp.weight", &[2048, 1536], Q6K),
];

fn random_tensor(name: &str, dims: &[usize], dtype: GgmlDType) -> candle_core::Result<QTensor> {
    // Large embeddings keep the experts evenly used.
    let (mean, std_dev) = match name {
        "token_embd.weight" => (0f32, 4.0),
        "exp_probs_b.bias" => (0.0, 1e-3),
        _ if dims.len() == 1 => (1.0, 1e-3),
        _ => (0.0, 0.02),
    };
    let pool = QTensor::quantize(
        &Tensor::randn(mean, std_dev, POOL_BLOCKS * dtype.block_size(), &Device::Cpu)?,
        dtype,
    )?;
    let blocks = dims.iter().product::<usize>() / dtype.block_size();
    let bytes = pool.data()?.repeat(blocks.div_ceil(POOL_BLOCKS));
    ggml_file::qtensor_from_ggml(dtype, &bytes[..blocks * dtype.type_size()], dims.to_vec(), &Device::Cpu)
}

/// Writes `layers` layers, of the real model's 47. The tokens have no text, so only token ids can be sent.
pub fn write_synthetic_gguf(path: &Path, layers: u32) -> Result<()> {
    let make = |specs: TensorSpecs| {
        specs
            .iter()
            .map(|&(name, dims, dtype)| Ok((name, random_tensor(name, dims, dtype)?)))
            .collect::<Result<Vec<_>>>()
    };
    let outside_blocks = make(OUTSIDE_BLOCKS)?;
    let attention = make(ATTENTION)?;
    let dense = make(DENSE)?;
    let mixture = make(MIXTURE)?;
    let mut tensors: Vec<(String, &QTensor)> =
        outside_blocks.iter().map(|(name, tensor)| (name.to_string(), tensor)).collect();
    for layer in 0..layers {
        let in_block = attention.iter().chain(if layer == 0 { &dense } else { &mixture });
        tensors.extend(in_block.map(|(name, tensor)| (format!("blk.{layer}.{name}"), tensor)));
    }

    let metadata = metadata(layers);
    let metadata: Vec<_> = metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), *tensor)).collect();
    let mut file = BufWriter::new(File::create(path).map_err(|error| Error::at(path.display(), error))?);
    gguf_file::write(&mut file, &metadata, &tensors).map_err(|error| Error::at(path.display(), error))?;
    file.into_inner().map(drop).map_err(|error| Error::at(path.display(), error))
}

fn metadata(layers: u32) -> Vec<(String, Value)> {
    let others = [
        ("block_count", Value::U32(layers)),
        ("rope.freq_base", Value::F32(1e6)),
        ("attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
        ("expert_weights_scale", Value::F32(1.8)),
        ("expert_weights_norm", Value::Bool(true)),
    ];
    let settings = SIZES.map(|(key, size)| (key, Value::U32(size))).into_iter().chain(others);
    let mut metadata: Vec<_> = settings.map(|(key, value)| (format!("deepseek2.{key}"), value)).collect();
    let texts = [
        ("general.architecture", "deepseek2"),
        ("tokenizer.ggml.model", "gpt2"),
        ("tokenizer.ggml.pre", "glm4"),
    ];
    metadata.extend(texts.map(|(key, text)| (key.to_owned(), Value::String(text.into()))));
    // llama.cpp opens no vocabulary of this kind that lacks a merge, or a token for a newline.
    let words = ["a", "b", "ab", "Ċ"].map(str::to_owned);
    let numbered = (words.len()..VOCABULARY).map(|id| format!("[{id}]"));
    let tokens = words.into_iter().chain(numbered).map(Value::String).collect();
    metadata.push(("tokenizer.ggml.tokens".into(), Value::Array(tokens)));
    metadata.push(("tokenizer.ggml.merges".into(), Value::Array(vec![Value::String("a b".into())])));
    metadata
}
