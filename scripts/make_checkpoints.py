"""Writes tiny random checkpoints of each architecture, with transformers' answers beside them.

Usage: make_checkpoints.py CONFIG_DIR TOKENIZER_DIR OUT_DIR [--seed N] [--wide] [NAME ...]

CONFIG_DIR holds the publishers' config.json files as NAME.json. NAME-yarn is NAME with YaRN added.

Each config is the published one with only its sizes and token ids changed, so keys are spelt as in
real checkpoints. Every parameter is random, norms and biases too, and the unused next-token (MTP)
layer is present. Seed 0 gives the smallest sizes; another gives other sizes too. --wide makes rows a multiple of
256, as K-quants need.
"""

import argparse
import json
import random
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

NAMES = "GLM-4.7-Flash GLM-4.5-Air GLM-4.7 GLM-4.7-FP8 GLM-5.2 GLM-5-FP8 Qwen3-0.6B Qwen3-30B-A3B MiniMax-M2".split()
NAMES += "GLM-4-9B-0414 SmolLM2 SmolLM3-3B GLM-4.7-Flash-yarn Qwen3-0.6B-yarn".split()
DENSE = {
    "vocab_size": 0,
    "hidden_size": 0,
    "intermediate_size": 0,
    "num_attention_heads": 0,
    "num_key_value_heads": 0,
    "head_dim": 0,
    "max_position_embeddings": 0,
    "pad_token_id": 0,
    "num_hidden_layers": 40,
    "rms_norm_eps": 1e-5,
}
# These two are written from the models' reported settings; their sizes are replaced anyway.
WRITTEN_CONFIGS: dict[str, dict] = {
    "GLM-4-9B-0414": DENSE
    | {
        "architectures": ["Glm4ForCausalLM"],
        "model_type": "glm4",
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    },
    "SmolLM2": DENSE
    | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "rope_theta": 100000.0,
        "tie_word_embeddings": True,
    },
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
PER_CHANNEL_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
        }
    },
}
NEVER_FP8 = re.compile(r"embed_tokens|lm_head|shared_head|eh_proj|\.gate\.|weights_proj")
PROMPT_LENGTH, GREEDY_LENGTH, BLOCK = 150, 16, 128
Weights = dict[str, torch.Tensor]


def published_config(configs: Path, name: str) -> dict:
    if name == "GLM-4.7-FP8":  # no copy of its config was found; the layout is as its users report it
        return published_config(configs, "GLM-4.7") | {"quantization_config": PER_CHANNEL_FP8}
    if name.endswith("-yarn"):
        config = published_config(configs, name.removesuffix("-yarn"))
        latent = {"mscale": 0.7, "mscale_all_dim": 0.7} if "kv_lora_rank" in config else {}
        return config | {"rope_scaling": YARN | latent}
    return WRITTEN_CONFIGS.get(name) or json.loads((configs / f"{name}.json").read_text())


def shrink(config: dict, tokenizer: dict, pick: Callable[[list[int]], int], wide: bool) -> dict:
    """The published config at a small size."""
    latent, fp8 = "kv_lora_rank" in config, "quantization_config" in config
    kv_heads, layers = 2, config.get("first_k_dense_replace", 0) + pick([2, 3])
    layers += config.get("no_rope_layer_interval", 0)  # so that a layer without RoPE lies among the others
    heads, head_dim = (pick([3, 5]) if latent else kv_heads * pick([2, 3])), 32
    sizes = {
        "hidden_size": 160 if fp8 else pick([64, 96]),
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if latent else kv_heads,
        "head_dim": head_dim,
        "rotary_dim": head_dim // 2,
        "q_lora_rank": pick([32, 64]),
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "qk_head_dim": 48,
        "v_head_dim": 64,
        "index_head_dim": 64,
        "index_topk": pick([24, 40]),
        "max_window_layers": layers,
        "num_experts_per_tok": pick([2, 3]),
        "max_position_embeddings": 4096,
        **dict.fromkeys(["n_routed_experts", "num_experts", "num_local_experts"], pick([5, 6])),
    }
    if "num_local_experts" in config:
        sizes["intermediate_size"] = 32
    if wide:
        sizes |= dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank"], 256)
        sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 4 if latent else 8)
    sizes |= {key: tokenizer[key] for key in ("vocab_size", "eos_token_id", "pad_token_id")}
    sizes["bos_token_id"] = tokenizer["pad_token_id"]
    depth = config["num_hidden_layers"]
    per_layer = {k: v[:layers] for k, v in config.items() if isinstance(v, list) and len(v) == depth}
    if fp8:
        config["quantization_config"].pop("modules_to_not_convert", None)
    required = {"eos_token_id": tokenizer["eos_token_id"]}
    return config | per_layer | required | {key: value for key, value in sizes.items() if key in config}


def random_like(name: str, tensor: torch.Tensor) -> torch.Tensor:
    noise = torch.randn(tensor.shape)
    if "correction_bias" in name:
        return 0.2 * noise
    if tensor.ndim == 1:
        return (0.3 * noise + name.endswith("weight")).bfloat16()
    scale = 1 if "embed_tokens" in name else tensor.shape[-1] ** -0.5
    return (noise * scale * (2 if "lm_head" in name else 1)).bfloat16()


def random_weights(config: dict, folder: Path) -> Weights:
    """Random tensors under the names that published checkpoints use."""
    (folder / "config.json").write_text(json.dumps(config))
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = load_file(folder / "model.safetensors")
    if config.get("num_nextn_predict_layers"):
        depth, width = config["num_hidden_layers"], config["hidden_size"]
        last, extra = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
        shapes |= {n.replace(last, extra): t for n, t in shapes.items() if n.startswith(last)}
        shapes |= {f"{extra}{n}.weight": torch.empty(width) for n in ("enorm", "hnorm", "shared_head.norm")}
        shapes[f"{extra}eh_proj.weight"] = torch.empty(width, 2 * width)
    weights = {name: random_like(name, tensor) for name, tensor in sorted(shapes.items())}
    if config.get("tie_word_embeddings"):
        weights["model.embed_tokens.weight"] /= 4
    return weights


def to_fp8(weights: Weights, per_block: bool) -> tuple[Weights, Weights]:
    """Returns the tensors as stored, and the values that they stand for."""
    stored, values = dict(weights), dict(weights)
    for name, weight in weights.items():
        if weight.ndim != 2 or NEVER_FP8.search(name):
            continue
        rows, columns = weight.shape
        step = (BLOCK, BLOCK) if per_block else (1, columns)
        peak = torch.nn.functional.max_pool2d(weight.float().abs()[None], step, ceil_mode=True)[0]
        scale = peak / 448 * (1 + torch.rand(peak.shape))
        spread = scale.repeat_interleave(step[0], 0).repeat_interleave(step[1], 1)[:rows, :columns]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name + ("_scale_inv" if per_block else "_scale")] = scale
        values[name] = stored[name].float() * spread
    return stored, values


@torch.no_grad()
def answers(config: dict, values: Weights, folder: Path, rng: random.Random) -> dict | None:
    """None if a near-tie (of experts, attended tokens or the next token) lets rounding change them."""
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.float() for name, tensor in values.items()}, folder / "model.safetensors")
    loader = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    prompt = [rng.randrange(640) for _ in range(PROMPT_LENGTH)]
    ids = list(prompt)
    for _ in range(GREEDY_LENGTH):
        logprobs = model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
        ids.append(int(logprobs[-1].argmax()))
    scores = [round(float(logprobs[i, token]), 6) for i, token in enumerate(ids[1:])]
    best = logprobs[PROMPT_LENGTH - 1 :].topk(2).values
    for norm in model.modules():
        if hasattr(norm, "variance_epsilon"):
            norm.variance_epsilon = config.get("text_config", config)["rms_norm_eps"]
    for _ in range(4):
        for parameter in model.parameters():
            parameter *= 1 + 2e-6 * torch.randn_like(parameter)
        shaken = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0].log_softmax(-1)
        if (shaken - logprobs).abs().max() > 1e-3 or (best[:, 0] - best[:, 1]).min() < 5e-3:
            return None
    return {"prompt": prompt, "greedy": ids[PROMPT_LENGTH:], "token_logprobs": [None, *scores]}


def write(folder: Path, config: dict, weights: Weights, expected: dict, tokenizer: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / file, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--wide", action="store_true")
    args = parser.parse_intermixed_args()
    for name in args.names:
        rng = random.Random(f"{args.seed} {name}")
        torch.manual_seed(rng.getrandbits(32))
        tokenizer = json.loads((args.tokenizer / "config.json").read_text())
        config = shrink(published_config(args.configs, name), tokenizer, rng.choice if args.seed else min, args.wide)
        plain = {key: value for key, value in config.items() if key != "quantization_config"}
        expected = None
        while expected is None:
            with tempfile.TemporaryDirectory() as scratch:
                stored = values = random_weights(plain, Path(scratch))
                if config != plain:
                    stored, values = to_fp8(values, "weight_block_size" in config["quantization_config"])
                expected = answers(plain, values, Path(scratch), rng)
        write(args.out / name, config, stored, expected, args.tokenizer)


if __name__ == "__main__":
    main()
