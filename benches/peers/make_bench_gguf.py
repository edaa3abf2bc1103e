"""Writes a GGUF with a published model's real dimensions, a Q4_K_M-like mix and random weights.

Usage: make_bench_gguf.py LLAMA_CPP_DIR MODEL_DIR OUT.gguf [LAYERS [UP_TYPE DOWN_TYPE]] [--mtp]

LLAMA_CPP_DIR holds llama.cpp in source/ and its build in build/. MODEL_DIR holds the config.json and
chat_template.jinja of GLM-4.7-Flash or of Qwen3.5-35B-A3B. LAYERS defaults to 8; the real models have 47 and 40.
The two types, such as IQ2_XS and IQ3_XXS, replace those of the routed experts. --mtp adds the draft layer.
The file costs what the real model costs per layer, and says nothing sensible. The vocabulary is Qwen2's, a stand-in
that is padded to the real size, with the model's markers at their real ids.
"""

import argparse
import ctypes
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

POOL = 1 << 16
QWEN2_TOKENS = 151643
rng = np.random.default_rng(0)


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...]
    kind: Q = Q.F32
    scale: float = 0.02
    # Only an F32 tensor has a mean other than zero.
    mean: float = 0.0


def norm(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", (width,), scale=0.0, mean=1.0)


def weight(name: str, shape: tuple[int, ...], kind: Q) -> Tensor:
    return Tensor(f"{name}.weight", shape, kind)


def mlp(suffix: str, stack: tuple[int, ...], hidden: int, width: int, up: Q, down: Q) -> Iterator[Tensor]:
    yield weight(f"ffn_gate{suffix}", (*stack, hidden, width), up)
    yield weight(f"ffn_up{suffix}", (*stack, hidden, width), up)
    yield weight(f"ffn_down{suffix}", (*stack, width, hidden), down)


def down_type(layer: int) -> Q:
    return Q.Q4_K if layer % 2 else Q.Q6_K


def paired(tags: tuple[str, ...], start: int) -> dict[int, str]:
    return dict(enumerate((marker for tag in tags for marker in (f"<{tag}>", f"</{tag}>")), start))


@dataclass
class Family:
    name: str
    architecture: str
    pre_tokenizer: str
    control: dict[int, str]
    markers: dict[int, str]
    roles: dict[str, int]
    settings: Callable[[dict], dict]
    # Gives a layer's tensors from the config, the layer's index, whether it is the draft layer, and the
    # routed experts' types.
    block: Callable[[dict, int, bool, list[Q]], Iterator[Tensor]]


def flash_settings(c: dict) -> dict:
    return {
        "feed_forward_length": c["intermediate_size"],
        "leading_dense_block_count": c["first_k_dense_replace"],
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": c["q_lora_rank"],
        "attention.kv_lora_rank": c["kv_lora_rank"],
        "attention.key_length": c["kv_lora_rank"] + c["qk_rope_head_dim"],
        "attention.value_length": c["kv_lora_rank"],
        "attention.value_length_mla": c["v_head_dim"],
        "attention.key_length_mla": c["qk_nope_head_dim"] + c["qk_rope_head_dim"],
        "rope.dimension_count": c["qk_rope_head_dim"],
        "rope.freq_base": float(c["rope_theta"]),
        "expert_count": c["n_routed_experts"],
        "expert_shared_count": c["n_shared_experts"],
        "expert_gating_func": 2,
        "expert_group_count": c["n_group"],
        "expert_group_used_count": c["topk_group"],
        "expert_weights_scale": float(c["routed_scaling_factor"]),
        "expert_weights_norm": c["norm_topk_prob"],
    }


def flash_block(c: dict, layer: int, _is_draft: bool, expert_types: list[Q]) -> Iterator[Tensor]:
    d, heads, rank = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    nope, rope, value, q_rank = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"], c["q_lora_rank"]
    yield norm("attn_norm", d)
    yield norm("ffn_norm", d)
    yield norm("attn_q_a_norm", q_rank)
    yield norm("attn_kv_a_norm", rank)
    yield weight("attn_q_a", (q_rank, d), Q.Q4_K)
    yield weight("attn_q_b", (heads * (nope + rope), q_rank), Q.Q4_K)
    yield weight("attn_kv_a_mqa", (rank + rope, d), Q.Q8_0)
    yield weight("attn_k_b", (heads, rank, nope), Q.Q8_0)
    yield weight("attn_v_b", (heads, value, rank), Q.Q8_0)
    yield weight("attn_output", (d, heads * value), Q.Q4_K)
    if layer < c["first_k_dense_replace"]:
        yield from mlp("", (), c["intermediate_size"], d, Q.Q4_K, down_type(layer))
        return
    experts, hidden = c["n_routed_experts"], c["moe_intermediate_size"]
    up, down = expert_types or (Q.Q4_K, down_type(layer))
    yield Tensor("exp_probs_b.bias", (experts,), scale=0.001)
    yield weight("ffn_gate_inp", (experts, d), Q.F32)
    yield from mlp("_exps", (experts,), hidden, d, up, down)
    yield from mlp("_shexp", (), hidden, d, Q.Q5_K, Q.Q6_K)


def qwen_settings(c: dict) -> dict:
    rope = c["rope_parameters"]
    return {
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": c["head_dim"],
        "attention.value_length": c["head_dim"],
        "rope.dimension_count": int(c["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": c["num_experts"],
        "expert_shared_feed_forward_length": c["shared_expert_intermediate_size"],
        "full_attention_interval": c["full_attention_interval"],
        "ssm.conv_kernel": c["linear_conv_kernel_dim"],
        "ssm.state_size": c["linear_key_head_dim"],
        "ssm.group_count": c["linear_num_key_heads"],
        "ssm.time_step_rank": c["linear_num_value_heads"],
        "ssm.inner_size": c["linear_num_value_heads"] * c["linear_value_head_dim"],
    }


def qwen_linear_layer(c: dict, layer: int) -> Iterator[Tensor]:
    d, heads = c["hidden_size"], c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
    yield weight("attn_qkv", (channels, d), down_type(layer))
    yield weight("attn_gate", (values, d), Q.Q4_K)
    yield weight("ssm_alpha", (heads, d), Q.Q4_K)
    yield weight("ssm_beta", (heads, d), Q.Q4_K)
    yield Tensor("ssm_conv1d.weight", (channels, c["linear_conv_kernel_dim"]), scale=0.5)
    # Each head remembers for between a few tokens and some hundreds.
    yield Tensor("ssm_a", (heads,), scale=0.1, mean=-1.0)
    yield Tensor("ssm_dt.bias", (heads,), scale=1.5, mean=-3.0)
    yield norm("ssm_norm", c["linear_value_head_dim"])
    yield weight("ssm_out", (d, values), Q.Q4_K)


def qwen_attention_layer(c: dict, layer: int) -> Iterator[Tensor]:
    d, head = c["hidden_size"], c["head_dim"]
    queries, keys = c["num_attention_heads"] * head, c["num_key_value_heads"] * head
    yield weight("attn_q", (2 * queries, d), Q.Q4_K)
    yield weight("attn_k", (keys, d), Q.Q4_K)
    yield weight("attn_v", (keys, d), down_type(layer // c["full_attention_interval"]))
    yield norm("attn_q_norm", head)
    yield norm("attn_k_norm", head)
    yield weight("attn_output", (d, queries), Q.Q4_K)


def qwen_block(c: dict, layer: int, is_draft: bool, expert_types: list[Q]) -> Iterator[Tensor]:
    d, experts = c["hidden_size"], c["num_experts"]
    attends = is_draft or (layer + 1) % c["full_attention_interval"] == 0
    up, down = expert_types or (Q.Q4_K, down_type(layer))
    yield norm("attn_norm", d)
    yield norm("post_attention_norm", d)
    yield from (qwen_attention_layer if attends else qwen_linear_layer)(c, layer)
    yield weight("ffn_gate_inp", (experts, d), Q.F32)
    yield weight("ffn_gate_inp_shexp", (d,), Q.F32)
    yield from mlp("_exps", (experts,), c["moe_intermediate_size"], d, up, down)
    yield from mlp("_shexp", (), c["shared_expert_intermediate_size"], d, Q.Q4_K, down_type(layer))


FAMILIES = {
    "glm4_moe_lite": Family(
        name="GLM-4.7-Flash",
        architecture="deepseek2",
        pre_tokenizer="glm4",
        control={
            154820: "<|endoftext|>",
            154822: "[gMASK]",
            154824: "<sop>",
            154826: "<|system|>",
            154827: "<|user|>",
            154828: "<|assistant|>",
            154829: "<|observation|>",
        },
        markers=paired(("think", "tool_call", "tool_response", "arg_key", "arg_value"), 154841),
        roles={"bos": 154822, "eos": 154820, "eot": 154827, "eom": 154829},
        settings=flash_settings,
        block=flash_block,
    ),
    "qwen3_5_moe": Family(
        name="Qwen3.5-35B-A3B",
        architecture="qwen35moe",
        pre_tokenizer="qwen35",
        control={
            248044: "<|endoftext|>",
            248045: "<|im_start|>",
            248046: "<|im_end|>",
            248053: "<|vision_start|>",
            248054: "<|vision_end|>",
            248056: "<|image_pad|>",
        },
        markers=paired(("tool_call",), 248058) | paired(("tool_response", "think"), 248066),
        roles={"bos": 248044, "eos": 248046},
        settings=qwen_settings,
        block=qwen_block,
    ),
}


def tensor_plan(family: Family, c: dict, layers: int, has_draft: bool, expert_types: list[Q]) -> Iterator[Tensor]:
    d, vocab = c["hidden_size"], c["vocab_size"]
    # Large embeddings keep the experts evenly used.
    yield Tensor("token_embd.weight", (vocab, d), Q.Q4_K, scale=4.0)
    yield norm("output_norm", d)
    yield weight("output", (vocab, d), Q.Q6_K)
    for layer in range(layers + has_draft):
        block = list(family.block(c, layer, layer == layers, expert_types))
        if layer == layers:
            block += [norm(f"nextn.{name}", d) for name in ("enorm", "hnorm", "shared_head_norm")]
            block.append(weight("nextn.eh_proj", (d, 2 * d), Q.Q4_K))
        for tensor in block:
            tensor.name = f"blk.{layer}.{tensor.name}"
            yield tensor


@cache
def block_pool(ggml: ctypes.CDLL, kind: Q, scale: float, needs_importance: bool) -> np.ndarray:
    """Gaussian blocks, quantised by ggml itself; tensors are drawn from them at random."""
    width, size = gguf.GGML_QUANT_SIZES[kind]
    values = rng.normal(0, scale, (POOL, width)).astype(np.float32)
    blocks = np.empty((POOL, size), np.uint8)
    pointers = (a.ctypes.data_as(ctypes.c_void_p) for a in (values, blocks))
    importance = (ctypes.c_float * width)(*[1.0] * width) if needs_importance else None
    ggml.ggml_quantize_chunk(int(kind), *pointers, *map(ctypes.c_int64, (0, POOL, width)), importance)
    return blocks


def block_count(tensor: Tensor) -> int:
    return int(np.prod(tensor.shape)) // gguf.GGML_QUANT_SIZES[tensor.kind][0]


def tensor_data(ggml: ctypes.CDLL, tensor: Tensor, expert_types: list[Q]) -> np.ndarray:
    if tensor.scale == 0:
        return np.full(tensor.shape, tensor.mean, np.float32)
    if tensor.kind == Q.F32:
        return rng.normal(tensor.mean, tensor.scale, tensor.shape).astype(np.float32)
    pool = block_pool(ggml, tensor.kind, tensor.scale, tensor.kind in expert_types)
    return pool[rng.integers(POOL, size=block_count(tensor))]


def write_settings(w: gguf.GGUFWriter, family: Family, c: dict, layers: int, has_draft: bool) -> None:
    common = {
        "block_count": layers + has_draft,
        "nextn_predict_layers": int(has_draft),
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "vocab_size": c["vocab_size"],
        "attention.head_count": c["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "expert_used_count": c["num_experts_per_tok"],
        "expert_feed_forward_length": c["moe_intermediate_size"],
    }
    adders = {int: w.add_uint32, float: w.add_float32, bool: w.add_bool, list: w.add_array}
    w.add_name(f"{family.name} shape, random weights, {layers} layers")
    w.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    for key, value in (common | family.settings(c)).items():
        adders[type(value)](f"{family.architecture}.{key}", value)


def write_vocabulary(w: gguf.GGUFWriter, family: Family, peer: Path, size: int) -> None:
    fields = gguf.GGUFReader(peer / "source/models/ggml-vocab-qwen2.gguf").fields
    tokens = fields["tokenizer.ggml.tokens"].contents()[:QWEN2_TOKENS]
    types = [gguf.TokenType.NORMAL] * len(tokens)
    tokens += [f"[PAD{index}]" for index in range(QWEN2_TOKENS, size)]
    types += [gguf.TokenType.UNUSED] * (size - QWEN2_TOKENS)
    for named, kind in ((family.control, gguf.TokenType.CONTROL), (family.markers, gguf.TokenType.USER_DEFINED)):
        for index, text in named.items():
            tokens[index] = text
            types[index] = kind
    w.add_tokenizer_model("gpt2")
    w.add_tokenizer_pre(family.pre_tokenizer)
    w.add_token_list(tokens)
    w.add_token_types(types)
    w.add_token_merges(fields["tokenizer.ggml.merges"].contents())
    for role, token in family.roles.items():
        w.add_uint32(f"tokenizer.ggml.{role}_token_id", token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("out")
    parser.add_argument("layers", type=int, nargs="?", default=8)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--mtp", action="store_true")
    args = parser.parse_intermixed_args()
    config = json.loads((args.model / "config.json").read_text())
    if config["model_type"] not in FAMILIES:
        parser.error(f"MODEL_DIR holds a {config['model_type']}; give one of {', '.join(FAMILIES)}")
    family = FAMILIES[config["model_type"]]
    text = config.get("text_config", config)
    expert_types = [Q[name] for name in args.types]
    ggml = ctypes.CDLL(str(args.peer / "build/bin/libggml-base.so"))

    w = gguf.GGUFWriter(args.out, family.architecture)
    write_settings(w, family, text, args.layers, args.mtp)
    write_vocabulary(w, family, args.peer, text["vocab_size"])
    w.add_chat_template((args.model / "chat_template.jinja").read_text())
    plan = list(tensor_plan(family, text, args.layers, args.mtp, expert_types))
    for tensor in plan:
        size = block_count(tensor) * gguf.GGML_QUANT_SIZES[tensor.kind][1]
        w.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, tensor.kind)
    w.write_header_to_file()
    w.write_kv_data_to_file()
    w.write_ti_data_to_file()
    for tensor in plan:
        w.write_tensor_data(tensor_data(ggml, tensor, expert_types))
    w.close()


if __name__ == "__main__":
    main()
