//! What real files do that the reference checkpoints do not. None of it may change an answer.

use std::fs;

use candle_core::Tensor;
use candle_core::quantized::gguf_file::Value as MetaValue;
use serde_json::json;

use crate::support::files::{CheckpointCopy, FLASH, Gguf, checkpoint, path_str, write_files};
use crate::support::reference::assert_matches;
use crate::support::server::Server;

fn assert_gguf_matches(name: &str, edit: impl FnOnce(&mut Gguf)) {
    let mut gguf = Gguf::of(name);
    edit(&mut gguf);
    assert_matches(&write_files(&[("model.gguf".into(), gguf.bytes())]).1, name);
}

/// Flash's reference has three layers, and then its draft (MTP) layer.
const DRAFT_LAYER: &str = "model.layers.3.";

#[test]
fn the_gating_key_and_other_optional_keys_may_be_there_or_not() {
    assert_gguf_matches(FLASH, |gguf| gguf.set("deepseek2.expert_gating_func", 2));
    for name in [FLASH, "GLM-4.7", "GLM-5.2"] {
        let optional = ["expert_gating_func", "expert_group_count", "expert_group_used_count", "vocab_size"];
        assert_gguf_matches(name, |gguf| {
            gguf.metadata.retain(|key, _| !optional.iter().any(|end| key.ends_with(end)))
        });
    }
}

#[test]
fn the_draft_layer_may_be_absent_partial_or_in_a_file_that_was_not_downloaded() {
    let without = |parts: &'static [&str]| {
        CheckpointCopy::of(&checkpoint(FLASH)).edit_tensors(|tensors| {
            let before = tensors.len();
            tensors.retain(|name, _| {
                !(name.starts_with(DRAFT_LAYER) && parts.iter().any(|part| name.contains(part)))
            });
            assert!(tensors.len() < before);
        })
    };
    assert_matches(without(&[""]).folder(), FLASH);
    assert_matches(without(&["embed_tokens", "shared_head", "experts.1."]).folder(), FLASH);
    let sharded = CheckpointCopy::of(&checkpoint(FLASH)).sharded(|name| match name {
        _ if name.starts_with(DRAFT_LAYER) => "mtp.safetensors",
        _ if name.contains("mlp") => "model-00001-of-00002.safetensors",
        _ => "model-00002-of-00002.safetensors",
    });
    fs::remove_file(sharded.file("mtp.safetensors")).unwrap();
    assert_matches(sharded.folder(), FLASH);
    for (blocks, next) in [(3, 0), (4, 1)] {
        assert_gguf_matches(FLASH, |gguf| {
            gguf.tensors.retain(|name, _| !name.starts_with("blk.3."));
            gguf.set("deepseek2.block_count", blocks);
            gguf.set("deepseek2.nextn_predict_layers", next);
        });
    }
}

#[test]
fn gate_and_up_may_be_fused() {
    assert_gguf_matches(FLASH, |gguf| {
        for layer in 1..3 {
            let parts = ["gate", "up"]
                .map(|part| gguf.tensors.remove(&format!("blk.{layer}.ffn_{part}_exps.weight")).unwrap());
            gguf.tensors
                .insert(format!("blk.{layer}.ffn_gate_up_exps.weight"), Tensor::cat(&parts, 1).unwrap());
        }
    });
}

#[test]
fn latent_attention_may_be_in_the_older_layout() {
    assert_gguf_matches(FLASH, |gguf| {
        for layer in 0..3 {
            let [keys, values] = ["k", "v"]
                .map(|part| gguf.tensors.remove(&format!("blk.{layer}.attn_{part}_b.weight")).unwrap());
            let both =
                Tensor::cat(&[keys.transpose(1, 2).unwrap(), values], 1).unwrap().flatten_to(1).unwrap();
            gguf.tensors.insert(format!("blk.{layer}.attn_kv_b.weight"), both.contiguous().unwrap());
        }
        for part in ["key", "value"] {
            let length = gguf.metadata.remove(&format!("deepseek2.attention.{part}_length_mla")).unwrap();
            gguf.metadata.insert(format!("deepseek2.attention.{part}_length"), length);
        }
        gguf.set("deepseek2.attention.head_count_kv", 3);
    });
}

#[test]
fn a_long_context_implies_which_layers_share_an_indexer() {
    assert_gguf_matches("GLM-5.2", |gguf| {
        gguf.metadata.remove("glm-dsa.attention.indexer.types");
        gguf.set("glm-dsa.context_length", 1 << 20);
    });
}

#[test]
fn a_gguf_may_be_split() {
    let (folder, first) = write_files(&Gguf::of("GLM-4.5-Air").split("air"));
    assert_matches(&first, "GLM-4.5-Air");
    assert_matches(folder.path(), "GLM-4.5-Air");
}

#[test]
fn embedding_rows_past_the_last_token_have_no_text() {
    for file in ["", "model.gguf"] {
        let server = Server::start(&["--model", path_str(&checkpoint(FLASH).join(file))]);
        let reply = server
            .post("/v1/completions", json!({"prompt": [703], "logit_bias": {"703": 100}, "max_tokens": 3}));
        assert_eq!(reply["choices"][0]["text"], "");
        assert_eq!(reply["usage"]["completion_tokens"], 3);
    }
}

#[test]
fn a_gguf_tokenizes_as_its_source_adds_no_bos_and_stops_on_eot_and_eom() {
    let mut gguf = Gguf::of("GLM-4.7");
    gguf.metadata.insert("tokenizer.ggml.add_bos_token".into(), MetaValue::Bool(true));
    gguf.set("tokenizer.ggml.eot_token_id", 5);
    gguf.set("tokenizer.ggml.eom_token_id", 6);
    let (_folder, file) = write_files(&[("model.gguf".into(), gguf.bytes())]);
    let [converted, source] =
        [file, checkpoint("GLM-4.7")].map(|model| Server::start(&["--model", path_str(&model)]));
    let prompt = json!({"prompt": "[gMASK]<sop><|user|>It's 12345 in  Oslo,\r\n\n 北京 <think>café 🌍"});
    assert_eq!(converted.post("/tokenize", &prompt)["tokens"], source.post("/tokenize", &prompt)["tokens"]);
    for token in ["5", "6"] {
        let reply = converted.post("/v1/completions", json!({"prompt": [1], "logit_bias": {token: 100}}));
        assert_eq!(reply["choices"][0]["finish_reason"], "stop");
    }
}

#[test]
fn json_files_may_have_a_byte_order_mark_and_crlf() {
    let copy = CheckpointCopy::of(&checkpoint(FLASH));
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"].map(|name| copy.file(name)) {
        fs::write(&file, format!("\u{feff}{}", fs::read_to_string(&file).unwrap().replace('\n', "\r\n")))
            .unwrap();
    }
    assert_matches(copy.folder(), FLASH);
}
