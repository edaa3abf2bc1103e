"""Adds a trained draft (MTP) layer to the demo model, whose own weights stay as they are.

Usage: train_demo_mtp.py CHAT_TEMPLATE DEMO_DIR OUT_DIR [--steps N]

The tensors are named as in GLM-4.7-Flash. Training stops early on purpose: after 400 steps no first
draft is ever rejected, which would leave rollback untested. Run measure_demo_mtp.py afterwards.
"""

import argparse
import copy
import json
import random
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from demo_dialogues import conversation
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import Glm4MoeLiteConfig, Glm4MoeLiteForCausalLM
from transformers.models.glm4_moe_lite.modeling_glm4_moe_lite import (
    Glm4MoeLiteDecoderLayer,
    Glm4MoeLiteRMSNorm,
    Glm4MoeLiteRotaryEmbedding,
)
from transformers.utils.chat_template_utils import render_jinja_template

BATCH, BUCKETS, UNLEARNED = 16, 8, -100
Weights = dict[str, Tensor]


class DraftLayer(Glm4MoeLiteDecoderLayer):
    """An ordinary MoE block between the two input norms and the head's norm."""

    def __init__(self, config: Glm4MoeLiteConfig) -> None:
        super().__init__(copy.deepcopy(config), config.num_hidden_layers - 1)
        width, eps = config.hidden_size, config.rms_norm_eps
        self.enorm, self.hnorm = Glm4MoeLiteRMSNorm(width, eps), Glm4MoeLiteRMSNorm(width, eps)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.shared_head = nn.ModuleDict({"norm": Glm4MoeLiteRMSNorm(width, eps)})
        self.rotary = Glm4MoeLiteRotaryEmbedding(config)

    def block(self, rows: Tensor) -> Tensor:
        count = rows.shape[1]
        mask = torch.full((count, count), -torch.inf).triu(1)[None, None]
        angles = self.rotary(rows, torch.arange(count)[None])
        return super().forward(rows, attention_mask=mask, position_embeddings=angles)

    def forward(self, next_embeddings: Tensor, hidden: Tensor) -> Tensor:
        """Row t holds token t+1's embedding and the normed state of token t; it predicts token t+2."""
        rows = self.eh_proj(torch.cat([self.enorm(next_embeddings), self.hnorm(hidden)], -1))
        return self.shared_head["norm"](self.block(rows))

    def published(self) -> Weights:
        """Views of the parameters under their published names, which keep experts apart."""
        weights = self.state_dict()
        gate_up, down = weights.pop("mlp.experts.gate_up_proj"), weights.pop("mlp.experts.down_proj")
        for expert in range(len(down)):
            parts = zip(("gate", "up", "down"), (*gate_up[expert].chunk(2), down[expert]), strict=False)
            weights |= {f"mlp.experts.{expert}.{part}_proj.weight": tensor for part, tensor in parts}
        return weights


def load_target(folder: Path) -> Glm4MoeLiteForCausalLM:
    model = Glm4MoeLiteForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


def batches(tokenizer: Tokenizer, template: str, rng: random.Random) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields (ids, labels), grouping conversations of similar length to save padding."""
    encode = cache(lambda text: tokenizer.encode(text).ids)
    render = cache(lambda tools: render_jinja_template([[]], tools=json.loads(tools), chat_template=template)[0][0])
    while True:
        dialogues = [conversation(rng, lambda tools: render(json.dumps(tools))) for _ in range(BATCH * BUCKETS)]
        rows = [[(t, t if learned else UNLEARNED) for text, learned in d for t in encode(text)] for d in dialogues]
        rows.sort(key=len)
        for start in rng.sample(range(0, len(rows), BATCH), BUCKETS):
            group = rows[start : start + BATCH]
            padded = torch.tensor([row + [(0, UNLEARNED)] * (len(group[-1]) - len(row)) for row in group])
            yield padded[..., 0], padded[..., 1]


def train(target: Glm4MoeLiteForCausalLM, data: Iterator[tuple[Tensor, Tensor]], steps: int) -> DraftLayer:
    draft = DraftLayer(target.config)
    for name, tensor in draft.state_dict().items():
        # Norms start far from one and from each other, so that a swapped or skipped one shows.
        mean, spread = (1.0, 0.4) if "norm" in name else (0.0, 0.05)
        tensor.normal_(mean, spread)
    optimizers = [
        torch.optim.Muon([p for p in draft.parameters() if p.ndim == 2], lr=0.01, weight_decay=0.02),
        torch.optim.AdamW([p for p in draft.parameters() if p.ndim != 2], lr=3e-3, betas=(0.9, 0.98)),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda s: min((s + 1) / 8, 1, 2 * (1 - s / steps))) for o in optimizers
    ]
    for step, (ids, labels) in zip(range(steps), data, strict=False):
        hidden = target.model(ids, use_cache=False).last_hidden_state
        states = draft(target.model.embed_tokens(ids[:, 1:-1]), hidden[:, :-2])
        learned = labels[:, 2:] != UNLEARNED
        loss = nn.functional.cross_entropy(target.lm_head(states[learned]), labels[:, 2:][learned])
        loss.backward()
        nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=False):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 8 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)
    return draft


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("template", "demo", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=64)
    args = parser.parse_args()
    torch.manual_seed(0)
    target, tokenizer = load_target(args.demo), Tokenizer.from_file(str(args.demo / "tokenizer.json"))
    draft = train(target, batches(tokenizer, args.template.read_text(), random.Random(1)), args.steps)

    weights = load_file(args.demo / "model.safetensors")
    layer = {name: t.clone() if "correction_bias" in name else t.bfloat16() for name, t in draft.published().items()}
    layer["embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    layer["shared_head.head.weight"] = weights["lm_head.weight"].clone()
    weights |= {f"model.layers.{target.config.num_hidden_layers}.{name}": t for name, t in layer.items()}
    args.out.mkdir(parents=True, exist_ok=True)
    save_file(weights, args.out / "model.safetensors", {"format": "pt"})
    config = json.loads((args.demo / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (args.out / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    for file in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(args.demo / file, args.out)


if __name__ == "__main__":
    main()
