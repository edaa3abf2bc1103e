"""Writes an `mmproj` GGUF with the real dimensions of a Qwen3.5 vision tower, and random weights in F16.

Usage: make_bench_tower.py CONFIG.json OUT.gguf

It goes with the model that make_bench_gguf.py writes from the same config.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

rng = np.random.default_rng(0)


def add_random(w: gguf.GGUFWriter, name: str, *shape: int, dtype: type = np.float32) -> None:
    w.add_tensor(name, (0.02 * rng.standard_normal(shape, np.float32)).astype(dtype))


def add_linear(w: gguf.GGUFWriter, name: str, rows: int, cols: int) -> None:
    add_random(w, f"{name}.weight", rows, cols, dtype=np.float16)
    add_random(w, f"{name}.bias", rows)


def add_norm(w: gguf.GGUFWriter, name: str, width: int) -> None:
    w.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    add_random(w, f"{name}.bias", width)


def write_settings(w: gguf.GGUFWriter, c: dict) -> None:
    w.add_clip_has_vision_encoder(True)
    w.add_clip_projector_type("qwen3vl_merger")
    w.add_vision_projection_dim(c["out_hidden_size"])
    w.add_vision_image_size(int(c["num_position_embeddings"] ** 0.5) * c["patch_size"])
    w.add_vision_patch_size(c["patch_size"])
    w.add_vision_embedding_length(c["hidden_size"])
    w.add_vision_feed_forward_length(c["intermediate_size"])
    w.add_vision_block_count(c["depth"])
    w.add_vision_head_count(c["num_heads"])
    w.add_vision_image_mean([0.5] * 3)
    w.add_vision_image_std([0.5] * 3)
    w.add_vision_use_gelu(True)
    w.add_vision_spatial_merge_size(c["spatial_merge_size"])
    w.add_vision_attention_layernorm_eps(1e-6)
    w.add_vision_is_deepstack_layers([False] * c["depth"])


def write_tensors(w: gguf.GGUFWriter, c: dict) -> None:
    width, hidden, patch = c["hidden_size"], c["intermediate_size"], c["patch_size"]
    joined = width * c["spatial_merge_size"] ** 2
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        add_random(w, name, width, 3, patch, patch, dtype=np.float16)
    add_random(w, "v.patch_embd.bias", width)
    add_random(w, "v.position_embd.weight", c["num_position_embeddings"], width)
    for layer in range(c["depth"]):
        add_norm(w, f"v.blk.{layer}.ln1", width)
        add_linear(w, f"v.blk.{layer}.attn_qkv", 3 * width, width)
        add_linear(w, f"v.blk.{layer}.attn_out", width, width)
        add_norm(w, f"v.blk.{layer}.ln2", width)
        add_linear(w, f"v.blk.{layer}.ffn_up", hidden, width)
        add_linear(w, f"v.blk.{layer}.ffn_down", width, hidden)
    add_norm(w, "v.post_ln", width)
    add_linear(w, "mm.0", joined, joined)
    add_linear(w, "mm.2", c["out_hidden_size"], joined)


def main() -> None:
    config = json.loads(Path(sys.argv[1]).read_text())["vision_config"]
    w = gguf.GGUFWriter(sys.argv[2], "clip")
    write_settings(w, config)
    write_tensors(w, config)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_tensors_to_file()
    w.close()


if __name__ == "__main__":
    main()
