//! The same weights, joined or stacked as other tools save them.

use candle_core::{DType, Device, Tensor};

use crate::support::files::{CheckpointCopy, FLASH, Gguf, checkpoint, path_str, read_json, write_files};
use crate::support::reference::assert_matches;
use crate::support::server::{assert_contains, failure, ruminate};

#[test]
fn queries_keys_and_values_may_be_one_tensor() {
    // This model has biases, which are joined too.
    let mut gguf = Gguf::of("GLM-4.5-Air");
    let queries: Vec<String> =
        gguf.tensors.keys().filter(|name| name.contains(".attn_q.")).cloned().collect();
    assert!(queries.iter().any(|name| name.ends_with("bias")));
    for name in queries {
        let parts = ["attn_q", "attn_k", "attn_v"]
            .map(|part| gguf.tensors.remove(&name.replace("attn_q", part)).unwrap());
        gguf.tensors.insert(name.replace("attn_q", "attn_qkv"), Tensor::cat(&parts, 0).unwrap());
    }
    let (_folder, file) = write_files(&[("m.gguf".into(), gguf.bytes())]);
    assert_matches(&file, "GLM-4.5-Air");
}

#[test]
fn safetensors_may_stack_their_experts_and_write_whole_numbers_with_a_point() {
    let count = read_json(&checkpoint(FLASH).join("config.json"))["n_routed_experts"].as_u64().unwrap();
    let copy = CheckpointCopy::of(&checkpoint(FLASH)).edit_tensors(|tensors| {
        let firsts = tensors.keys().filter_map(|name| name.strip_suffix(".0.up_proj.weight"));
        let mixtures: Vec<String> = firsts.map(str::to_owned).collect();
        assert!(!mixtures.is_empty());
        for mixture in mixtures {
            let [gate, up, down] = ["gate", "up", "down"].map(|part| {
                let take =
                    |expert| tensors.remove(&format!("{mixture}.{expert}.{part}_proj.weight")).unwrap();
                Tensor::stack(&(0..count).map(take).collect::<Vec<_>>(), 0).unwrap()
            });
            tensors.insert(format!("{mixture}.gate_up_proj"), Tensor::cat(&[gate, up], 1).unwrap());
            tensors.insert(format!("{mixture}.down_proj"), down);
        }
    });
    let copy = copy.edit_json("config.json", |config| {
        config["n_group"] = 1.0.into();
        config["n_routed_experts"] = (count as f64).into();
    });
    assert_matches(copy.folder(), FLASH);
}

#[test]
fn a_scale_or_a_bias_that_would_not_be_applied_is_refused() {
    for name in ["blk.0.ffn_down.scale", "blk.0.ffn_up.bias", "output.bias"] {
        let mut gguf = Gguf::of("Qwen3-0.6B");
        gguf.tensors.insert(name.into(), Tensor::ones(1, DType::F32, &Device::Cpu).unwrap());
        let (_folder, file) = write_files(&[("m.gguf".into(), gguf.bytes())]);
        assert_contains(&failure(&mut ruminate(&["chat", path_str(&file)])), &[name, "does not apply"]);
    }
}
