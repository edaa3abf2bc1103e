"""Writes tiny random checkpoints of the architectures with recurrent state, as make_checkpoints.py does.

Usage: make_hybrid_checkpoints.py CONFIG_DIR TOKENIZER_DIR OUT_DIR [--seed N] [NAME ...]

Besides sizes and token ids, three things differ from the published configs: attention layers come
more often than every fourth, so that a few layers hold two of them; GLM's swiglu_limit is low enough
to bite; and GLM is in BF16. A toy vision tower and the MTP layer are present, as in real files.
The MTP layer's answers come from check_hybrid.py. to_gguf.py then makes each model.gguf, with --outtype bf16.
"""

import argparse
import json
import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from check_hybrid import build, draft_logprobs
from make_checkpoints import Weights, answers, published_config, random_like, write
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

NAMES = ["GLM-5.3-Flash", "Qwen3.5-27B", "Qwen3.5-35B-A3B"]
LAYERS = "model.language_model.layers."
VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "patch_size": 2,
    "projection_intermediate_size": 8,
    "num_position_embeddings": 4,
    "out_hidden_size": 8,
}
Pick = Callable[[list[Any]], Any]


def replaced(config: dict, changes: dict) -> dict:
    return config | {key: value for key, value in changes.items() if key in config}


def glm_sizes(text: dict, pick: Pick) -> dict:
    layers, attending, heads = 5, [1, 3], 3
    recurrent = [i for i in range(layers) if i not in attending]
    return {
        "hidden_size": 64,
        "intermediate_size": 96,
        "moe_intermediate_size": 32,
        "num_hidden_layers": layers,
        "first_k_dense_replace": 1,
        "layer_types": [text["layer_types"][3 if i in attending else 0] for i in range(layers)],
        "mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1),
        "indexer_types": ["full"] * layers,
        "linear_attn_config": text["linear_attn_config"]
        | {
            "num_heads": heads,
            "head_dim": 32,
            "kda_layers": recurrent,
            "full_attn_layers": attending,
        },
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 64,
        "qk_head_dim": 64,
        "v_head_dim": 32,
        "index_n_heads": 16,
        "index_head_dim": 32,
        "index_topk": pick([24, 32, 40]),
        "n_routed_experts": pick([5, 6]),
        "num_experts_per_tok": pick([2, 3]),
        "swiglu_limit": pick([1.25, 1.5, 1.75]),
    }


def qwen_sizes(text: dict, pick: Pick) -> dict:
    interval, layers = pick([(2, 5), (3, 6)])
    return {
        "hidden_size": 64,
        "intermediate_size": pick([96, 160]),
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
        "num_experts": 5,
        "num_experts_per_tok": pick([2, 3]),
        "num_hidden_layers": layers,
        "full_attention_interval": interval,
        "layer_types": [text["layer_types"][0 if (i + 1) % interval else 3] for i in range(layers)],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": text["rope_parameters"] | {"mrope_section": [2, 1, 1]},
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4 if "num_experts" in text else 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }


def shrink(config: dict, tokenizer: dict, pick: Pick) -> dict:
    text = config["text_config"]
    sizes = (glm_sizes if "hc_mult" in text else qwen_sizes)(text, pick) | {"max_position_embeddings": 4096}
    sizes |= {key: tokenizer[key] for key in ("vocab_size", "eos_token_id", "pad_token_id")}
    config.pop("quantization_config", None)
    return config | {"text_config": replaced(text, sizes), "vision_config": replaced(config["vision_config"], VISION)}


def shapes(config: dict, folder: Path) -> Weights:
    """Tensors of the right shapes under the names that published checkpoints use."""
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    text = config["text_config"]
    width, depth = text["hidden_size"], text["num_hidden_layers"]
    source = f"{LAYERS}{next(i for i, kind in enumerate(text['layer_types']) if kind != 'linear_attention')}."
    if "hc_mult" in text:
        model.save_pretrained(folder)
        tensors, block = load_file(folder / "model.safetensors"), f"{LAYERS}{depth}."
        norms, projection = [block + n for n in ("enorm", "hnorm", "shared_head.norm")], block + "eh_proj"
    else:
        tensors, block = dict(model.state_dict()), "mtp.layers.0."
        norms, projection = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"], "mtp.fc"
    draft = {n.replace(source, block): t for n, t in tensors.items() if n.startswith(source) and ".hc_" not in n}
    if f"{block}mlp.experts.down_proj" in draft:  # Qwen3.5 stacks its experts, but not in this layer
        gate_up, down = (draft.pop(f"{block}mlp.experts.{n}_proj") for n in ("gate_up", "down"))
        for expert in range(len(down)):
            parts = zip(("gate", "up", "down"), (*gate_up[expert].chunk(2), down[expert]), strict=True)
            draft |= {f"{block}mlp.experts.{expert}.{part}_proj.weight": tensor for part, tensor in parts}
    draft |= {f"{norm}.weight": torch.empty(width) for norm in norms}
    return tensors | draft | {f"{projection}.weight": torch.empty(width, 2 * width)}


def random_tensor(name: str, tensor: torch.Tensor, qwen: bool) -> torch.Tensor:
    noise = torch.randn(tensor.shape)
    if name.endswith("dt_bias"):  # every layer gets memories from one token to hundreds long
        spread = torch.linspace(-6, 0, len(tensor))[torch.randperm(len(tensor))] + 0.2 * noise
        return spread.bfloat16() if qwen else spread
    if name.endswith("A_log"):
        return 0.4 * noise
    if re.search(r"hc_\w+_base", name):
        return noise
    if re.search(r"hc_\w+_scale", name):
        return torch.tensor([0.7, 1.2, 2.0]) + 0.2 * noise
    if name.endswith("compress_ape"):
        return noise.bfloat16()
    if name.endswith("linear_attn.norm.weight"):
        return 1 + 0.3 * noise
    if qwen and "norm" in name and "visual" not in name:  # stored less one
        return (0.3 * noise).bfloat16()
    return random_like(name, tensor)


def with_draft(expected: dict | None, config: dict, weights: Weights) -> dict | None:
    """Adds the MTP layer's answers; None if some expert or pool is chosen too narrowly."""
    if expected is None:
        return None
    model = build(config, weights)
    scores = draft_logprobs(model, torch.tensor(expected["prompt"] + expected["greedy"]))
    return expected | {"draft_logprobs": scores} if model.closest_call > 5e-5 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    for name in args.names:
        rng = random.Random(f"{args.seed} {name}")
        torch.manual_seed(rng.getrandbits(32))
        tokenizer = json.loads((args.tokenizer / "config.json").read_text())
        config = shrink(published_config(args.configs, name), tokenizer, rng.choice if args.seed else min)
        expected = None
        while expected is None:
            with tempfile.TemporaryDirectory() as scratch:
                tensors = sorted(shapes(config, Path(scratch)).items())
                weights = {key: random_tensor(key, tensor, name.startswith("Qwen")) for key, tensor in tensors}
                expected = with_draft(answers(config, weights, Path(scratch), rng), config, weights)
        write(args.out / name, config, weights, expected, args.tokenizer)


if __name__ == "__main__":
    main()
