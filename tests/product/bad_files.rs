//! A file that cannot be used gives one line that names it and the cause.

use std::fs;
use std::path::Path;

use candle_core::quantized::gguf_file::Value as Meta;
use serde_json::json;

use crate::files::{Copy, FLASH, Gguf, checkpoint, text, write};
use crate::server::{assert_names, failure, ruminate};

#[track_caller]
fn assert_refused(model: &Path, words: &[&str]) {
    assert_names(&failure(&mut ruminate(&["chat", "--model", text(model)])), words);
}

#[track_caller]
fn assert_gguf_refused(bytes: Vec<u8>, words: &[&str]) {
    assert_refused(&write(&[("bad.gguf".into(), bytes)]).1, &[&["bad.gguf"], words].concat());
}

fn flash_gguf() -> Vec<u8> {
    fs::read(checkpoint(FLASH).join("model.gguf")).unwrap()
}

#[test]
fn truncated_downloads_and_lfs_pointers() {
    for file in ["model.safetensors", "model.gguf"] {
        let copy = Copy::of(&checkpoint(FLASH));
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
    let sharded = Copy::of(&checkpoint(FLASH))
        .sharded(|name| if name.contains("mlp") { "a.safetensors" } else { "b.safetensors" });
    fs::remove_file(sharded.file("b.safetensors")).unwrap();
    assert_refused(sharded.folder(), &["b.safetensors", "missing"]);
    assert_refused(&write(&Gguf::of(FLASH).split("flash")[..2]).1, &["flash-00003-of-00003.gguf", "missing"]);
    let lacking =
        Copy::of(&checkpoint(FLASH)).edit_tensors(|tensors| _ = tensors.remove("model.norm.weight"));
    assert_refused(lacking.folder(), &["model.norm.weight"]);
    assert_refused(Path::new("/no/such/model"), &["/no/such/model", "no such file"]);
}

#[test]
fn settings_that_are_wrong_absurd_or_not_supported() {
    for (key, value, word) in [
        ("model_type", json!("glm5_next"), "glm5_next"),
        ("hidden_size", json!(128), "model.safetensors"),
        ("vocab_size", json!(1u64 << 40), "vocab_size"),
        ("num_hidden_layers", json!(1u64 << 40), "num_hidden_layers"),
        ("num_attention_heads", json!(0), "num_attention_heads"),
        ("num_experts_per_tok", json!(50), "num_experts_per_tok"),
        ("hidden_act", json!("gelu"), "gelu"),
        ("n_group", json!(4), "n_group"),
        ("rope_scaling", json!({"rope_type": "longrope"}), "longrope"),
        ("quantization_config", json!({"quant_method": "awq"}), "awq"),
    ] {
        let copy = Copy::of(&checkpoint(FLASH)).edit_json("config.json", |config| config[key] = value);
        assert_refused(copy.folder(), &[word]);
    }
}

#[test]
fn an_unknown_gguf_architecture_or_tensor_type() {
    let mut gguf = Gguf::of(FLASH);
    gguf.metadata.insert("general.architecture".into(), Meta::String("foo9".into()));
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
    let copy = Copy::of(&checkpoint(FLASH));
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
        assert_names(&failure(ruminate(&["chat"]).args(flags)), words);
    }
}
