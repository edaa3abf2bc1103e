//! A file that cannot be used gives one line that names it and the cause.

use std::fs;
use std::path::Path;

use candle_core::quantized::gguf_file::Value as MetaValue;
use serde_json::json;

use crate::support::files::{
    CheckpointCopy, FLASH, Gguf, HYBRID_DENSE, HYBRID_GLM, HYBRID_MOE, checkpoint, path_str, write_files,
};
use crate::support::server::{assert_contains, failure, ruminate};

#[track_caller]
fn assert_refused(model: &Path, words: &[&str]) {
    assert_contains(&failure(&mut ruminate(&["chat", "--model", path_str(model)])), words);
}

#[track_caller]
fn assert_gguf_refused(bytes: Vec<u8>, words: &[&str]) {
    assert_refused(&write_files(&[("bad.gguf".into(), bytes)]).1, &[&["bad.gguf"], words].concat());
}

fn flash_gguf() -> Vec<u8> {
    fs::read(checkpoint(FLASH).join("model.gguf")).unwrap()
}

#[test]
fn truncated_downloads_and_lfs_pointers() {
    for file in ["model.safetensors", "model.gguf"] {
        let copy = CheckpointCopy::of(&checkpoint(FLASH));
        let model = copy.file(file);
        let whole = fs::read(&model).unwrap();
        for len in [6, 1000, whole.len() / 2] {
            fs::write(&model, &whole[..len]).unwrap();
            assert_refused(&model, &[file, "download"]);
        }
        fs::write(&model, "").unwrap();
        assert_refused(&model, &[file]);
        fs::write(&model, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n").unwrap();
        assert_refused(&model, &[file, "Git LFS"]);
    }
}

#[test]
fn missing_parts() {
    let sharded = CheckpointCopy::of(&checkpoint(FLASH))
        .sharded(|name| if name.contains("mlp") { "a.safetensors" } else { "b.safetensors" });
    fs::remove_file(sharded.file("b.safetensors")).unwrap();
    assert_refused(sharded.folder(), &["b.safetensors", "missing"]);
    assert_refused(
        &write_files(&Gguf::of(FLASH).split("flash")[..2]).1,
        &["flash-00003-of-00003.gguf", "missing"],
    );
    let lacking = CheckpointCopy::of(&checkpoint(FLASH))
        .edit_tensors(|tensors| _ = tensors.remove("model.norm.weight"));
    assert_refused(lacking.folder(), &["model.norm.weight"]);
    assert_refused(Path::new("/no/such/model"), &["/no/such/model", "no such file"]);
}

#[test]
fn settings_that_are_wrong_absurd_or_not_supported() {
    for (key, value, word) in [
        ("model_type", json!("qwen4"), "qwen4"),
        ("hidden_size", json!(128), "model.safetensors"),
        ("vocab_size", json!(1u64 << 40), "vocab_size"),
        ("num_hidden_layers", json!(1u64 << 40), "num_hidden_layers"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("num_experts_per_tok", json!(50), "num_experts_per_tok"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("layer_types", json!(["linear_attention"]), "linear_attention"),
        ("hc_mult", json!(4), "hc_mult"),
        ("n_group", json!(4), "n_group"),
        ("rope_scaling", json!({"rope_type": "longrope"}), "longrope"),
        ("quantization_config", json!({"quant_method": "awq"}), "awq"),
    ] {
        let copy =
            CheckpointCopy::of(&checkpoint(FLASH)).edit_json("config.json", |config| config[key] = value);
        assert_refused(copy.folder(), &[word]);
    }
}

#[test]
fn settings_of_hybrids_that_are_wrong_absurd_or_not_supported() {
    let unbounded = json!({"num_heads": 3, "head_dim": 32, "short_conv_kernel_size": 4});
    for (name, key, value, word) in [
        (HYBRID_DENSE, "layer_types", json!(["linear_attention"]), "all 5"),
        (HYBRID_DENSE, "layer_types", json!(vec!["linear_attention"; 5]), "no layer attends"),
        (HYBRID_DENSE, "layer_types", json!(vec!["sliding_attention"; 5]), "sliding_attention"),
        (HYBRID_DENSE, "linear_num_value_heads", json!(5), "5 value heads"),
        (HYBRID_DENSE, "linear_key_head_dim", json!(1u64 << 40), "linear_key_head_dim"),
        (HYBRID_DENSE, "linear_conv_kernel_dim", json!(0), "linear_conv_kernel_dim"),
        (HYBRID_DENSE, "attn_output_gate", json!(false), "attn_output_gate"),
        (HYBRID_DENSE, "output_gate_type", json!("sigmoid"), "output_gate_type"),
        (HYBRID_MOE, "norm_topk_prob", json!(false), "norm_topk_prob"),
        (HYBRID_GLM, "linear_attn_config", unbounded, "gate_lower_bound"),
        (HYBRID_GLM, "qk_rope_head_dim", json!(16), "qk_rope_head_dim"),
        (HYBRID_GLM, "hc_mult", json!(8), "hc_mult"),
        (HYBRID_GLM, "hc_mult", json!(null), "hc_mult"),
        (HYBRID_GLM, "hc_sinkhorn_iters", json!(0), "Sinkhorn"),
        (HYBRID_GLM, "swiglu_limit", json!(-1), "swiglu_limit"),
        (HYBRID_GLM, "index_topk", json!(2), "index_topk"),
        (HYBRID_GLM, "index_kpool_always_select_tail", json!(false), "select_tail"),
    ] {
        let copy = CheckpointCopy::of(&checkpoint(name))
            .edit_json("config.json", |config| config["text_config"][key] = value);
        assert_refused(copy.folder(), &[word]);
    }
    let awq = CheckpointCopy::of(&checkpoint(HYBRID_DENSE))
        .edit_json("config.json", |config| config["quantization_config"] = json!({"quant_method": "awq"}));
    assert_refused(awq.folder(), &["awq"]);

    let mut gguf = Gguf::of(HYBRID_GLM);
    gguf.metadata
        .insert("glm5-next.swiglu_clamp_shexp".into(), MetaValue::Array(vec![MetaValue::F32(7.0); 6]));
    assert_gguf_refused(gguf.bytes(), &["swiglu_clamp_shexp", "one limit"]);
}

#[test]
fn an_unknown_gguf_architecture_or_tensor_type() {
    let mut gguf = Gguf::of(FLASH);
    gguf.metadata.insert("general.architecture".into(), MetaValue::String("foo9".into()));
    assert_gguf_refused(gguf.bytes(), &["foo9", "glm4moe", "deepseek2"]);

    let mut bytes = flash_gguf();
    let name = b"token_embd.weight";
    let after_name = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len();
    // The type follows the count of dimensions, and two of them. 40 is NVFP4.
    bytes[after_name + 4 + 2 * 8] = 40;
    assert_gguf_refused(bytes, &["NVFP4", "token_embd.weight"]);
}

#[test]
fn headers_that_claim_absurd_sizes() {
    // The count of tensors, the count of keys, and the first key's length.
    for offset in [8, 16, 24] {
        let mut bytes = flash_gguf();
        bytes[offset..offset + 8].copy_from_slice(&(1u64 << 60).to_le_bytes());
        assert_gguf_refused(bytes, &[]);
    }
    let copy = CheckpointCopy::of(&checkpoint(FLASH));
    fs::write(copy.file("model.safetensors"), [&(1u64 << 60).to_le_bytes()[..], b"{}"].concat()).unwrap();
    assert_refused(copy.folder(), &["model.safetensors", "damaged"]);
}

#[test]
fn flags_that_cannot_be_met_name_the_fix() {
    for (flags, words) in [
        (&["--ctx", "99999"][..], &["32768", "--ctx"][..]),
        (&["--cache-tokens", "999999999999"], &["GB", "--cache-tokens"]),
        (&["--chat-template", "nope"], &["nope", "glm-4.7"]),
        (&["--device", "cuda:63"], &["--device"]),
    ] {
        assert_contains(&failure(ruminate(&["chat"]).args(flags)), words);
    }
}

#[test]
fn metadata_that_changes_what_the_weights_mean() {
    let with = |key: &str, value| {
        let mut gguf = Gguf::of("Qwen3-0.6B");
        gguf.metadata.insert(key.into(), value);
        gguf.bytes()
    };
    for (key, value) in [
        ("prism.hadamard.version", MetaValue::U32(1)),
        ("qwen3.weights.rotation", MetaValue::String("quarot".into())),
        ("qwen3.tensor_data_layout", MetaValue::String("interleaved".into())),
        ("qwen3.logit_scale", MetaValue::F32(0.5)),
        ("qwen3.attention.scale", MetaValue::F32(1.0)),
        ("qwen3.attention.causal", MetaValue::Bool(false)),
        ("qwen3.rope.scaling.factor", MetaValue::F32(4.0)),
    ] {
        assert_gguf_refused(with(key, value), &[key]);
    }
    assert_gguf_refused(with("general.type", MetaValue::String("adapter".into())), &["LoRA"]);
    for (key, value) in [
        ("prism.hadamard.enabled", MetaValue::Bool(false)),
        ("general.transformers_version", MetaValue::String("5".into())),
        ("qwen3.logit_scale", MetaValue::F32(1.0)),
    ] {
        let (_folder, file) = write_files(&[("good.gguf".into(), with(key, value))]);
        assert!(ruminate_models::Checkpoint::open(path_str(&file)).is_ok(), "{key}");
    }
    let rotated = CheckpointCopy::of(&checkpoint(FLASH)).edit_json("config.json", |config| {
        config["quantization_config"] =
            json!({"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}});
    });
    assert_refused(rotated.folder(), &["transform_config"]);
}
