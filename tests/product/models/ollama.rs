//! GGUF files as ollama's converters write them, in blobs without an extension.

use candle_core::quantized::gguf_file::Value as MetaValue;
use candle_core::{DType, Device, Tensor};
use ruminate_models::Checkpoint;
use serde_json::json;

use crate::support::dialogue::{CHAT, ask};
use crate::support::files::{FLASH, Gguf, HYBRID_DENSE, HYBRID_MOE, path_str, write_files};
use crate::support::reference::assert_serves;
use crate::support::server::Server;

/// ollama keeps its templates elsewhere.
fn assert_blob_matches(mut gguf: Gguf, name: &str) {
    gguf.metadata.remove("tokenizer.chat_template");
    gguf.metadata.insert("tokenizer.ggml.pre".into(), MetaValue::String("default".into()));
    let (_folder, blob) = write_files(&[("sha256-0123abcd".into(), gguf.bytes())]);
    let server = Server::start(&["--model", path_str(&blob), "--dtype", "f32"]);
    assert_serves(&server, name);
    assert_eq!(server.post(CHAT, ask("Hi", json!({"max_tokens": 1})))["usage"]["completion_tokens"], 1);
}

#[test]
fn glm4moelite_has_deepseek2s_tensors_with_its_lengths_swapped() {
    let mut gguf = Gguf::of(FLASH);
    let renamed = |key: String| match key.strip_suffix("_length_mla") {
        Some(front) => format!("{front}_length"),
        None if key.ends_with("key_length") || key.ends_with("value_length") => key + "_mla",
        None => key,
    };
    let metadata = gguf.metadata.drain();
    gguf.metadata =
        metadata.map(|(key, value)| (renamed(key.replace("deepseek2", "glm4moelite")), value)).collect();
    gguf.metadata.insert("general.architecture".into(), MetaValue::String("glm4moelite".into()));
    assert_blob_matches(gguf, FLASH);
}

#[test]
fn every_listed_end_token_stops_a_reply() {
    let mut gguf = Gguf::of(FLASH);
    gguf.metadata.insert(
        "tokenizer.ggml.eos_token_ids".into(),
        MetaValue::Array([70, -1, 71].map(MetaValue::I32).into()),
    );
    let (_folder, blob) = write_files(&[("blob".into(), gguf.bytes())]);
    let stop_tokens = Checkpoint::open(path_str(&blob)).unwrap().stop_tokens;
    assert!(stop_tokens.contains(&70) && stop_tokens.contains(&71), "{stop_tokens:?}");
}

#[test]
fn qwen3_5_has_its_own_name_for_a_bias_and_a_vision_tower_in_the_file() {
    for name in [HYBRID_DENSE, HYBRID_MOE] {
        let mut gguf = Gguf::of(name);
        let tensors = gguf.tensors.drain();
        gguf.tensors =
            tensors.map(|(name, tensor)| (name.replace("ssm_dt.bias", "ssm_dt"), tensor)).collect();
        for name in ["v.blk.0.ffn_up.bias", "v.patch_embd.weight", "mm.0.weight", "mtp.fc.weight"] {
            gguf.tensors.insert(name.into(), Tensor::ones((2, 32), DType::F32, &Device::Cpu).unwrap());
        }
        assert_blob_matches(gguf, name);
    }
}

#[test]
fn qwen3_5s_value_heads_may_be_in_their_first_order() {
    let mut gguf = Gguf::of(HYBRID_DENSE);
    let size = |key: &str| gguf.metadata[&format!("qwen35.ssm.{key}")].to_u32().unwrap();
    let key_heads = size("group_count");
    let heads = size("time_step_rank");
    let values = size("inner_size");
    let per_key = heads / key_heads;
    assert!(key_heads > 1 && per_key > 1);
    // The axis ends with the value heads, which take `len` of it.
    let regroup = |tensor: &Tensor, axis: usize, len: u32| {
        let front = tensor.dim(axis).unwrap() as u32 - len;
        let width = len / heads;
        let tiled = (0..heads).map(|head| head % per_key * key_heads + head / per_key);
        let rows = tiled.flat_map(|head| front + head * width..front + (head + 1) * width);
        tensor.index_select(&Tensor::from_iter((0..front).chain(rows), &Device::Cpu).unwrap(), axis).unwrap()
    };
    for (joined, first, second, len) in [
        ("attn_qkv_gate", "attn_qkv", "attn_gate", values),
        ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads),
    ] {
        let parts: Vec<_> = gguf.tensors.extract_if(|name, _| name.contains(joined)).collect();
        for (name, tensor) in parts {
            let front = tensor.dim(0).unwrap() - len as usize;
            gguf.tensors.insert(name.replace(joined, first), tensor.narrow(0, 0, front).unwrap());
            gguf.tensors.insert(name.replace(joined, second), tensor.narrow(0, front, len as usize).unwrap());
        }
    }
    for (name, tensor) in &mut gguf.tensors {
        *tensor = match name.split('.').nth(2) {
            Some("attn_qkv" | "attn_gate" | "ssm_conv1d") => regroup(tensor, 0, values),
            Some("ssm_a" | "ssm_dt" | "ssm_alpha" | "ssm_beta") => regroup(tensor, 0, heads),
            Some("ssm_out") => regroup(tensor, 1, values),
            _ => continue,
        };
    }
    gguf.metadata.insert("qwen35.ssm.v_head_reordered".into(), MetaValue::Bool(false));
    assert_blob_matches(gguf, HYBRID_DENSE);
}

#[test]
fn qwen3s_experts_need_no_stated_width() {
    let mut gguf = Gguf::of("Qwen3-30B-A3B");
    gguf.metadata.remove("qwen3moe.expert_feed_forward_length").unwrap();
    gguf.metadata.insert("qwen3moe.norm_top_k_prob".into(), MetaValue::Bool(true));
    assert_blob_matches(gguf, "Qwen3-30B-A3B");
}
