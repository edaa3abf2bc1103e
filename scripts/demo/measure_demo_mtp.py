"""Writes expected.json for the demo model's draft (MTP) layer, and shows what wrong wirings do to it.

Usage: measure_demo_mtp.py CHAT_TEMPLATE DEMO_MTP_DIR
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from demo_dialogues import TOOLS
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from train_demo_mtp import DraftLayer, load_target
from transformers.utils.chat_template_utils import render_jinja_template

QUESTIONS = [
    ("Pick a secret number.", None),
    ("What was the secret?", None),
    ("Say tiger.", None),
    ("Say lemon night.", None),
    ("Привет!", None),
    ("Who are you?", None),
    ("What is the weather in Oslo and Lima?", "get_weather"),
    ("What is the weather in Cairo?", "get_weather"),
    ("Add 2 and 3.", "add"),
    ("Add 9 and 4.", "add"),
    ("Save true to a.txt.", "write_file"),
    ("What time is it?", "get_time"),
]
DRAFT_LENGTHS = (1, 2, 3)
MISTAKES = [
    "hidden state before the final norm",
    "halves swapped",
    "enorm and hnorm swapped",
    "token t in place of t+1",
    "hidden state one token old",
    "the model's final norm for the layer's own",
    "no cache: a row sees only itself",
    "chain fed before the layer's norm",
    "chain fed the model's state again",
]
OTHER_ENGINES = ["first embedding zeroed (vLLM)", "an extra first row (llama.cpp)"]


class Drafter:
    """Recomputes every row at every step, so that no cache can be wrong."""

    unnormed: Tensor

    def __init__(self, folder: Path) -> None:
        self.target, self.variant, self.smallest_margin = load_target(folder), "", torch.inf
        self.layer = DraftLayer(self.target.config)
        stored = load_file(folder / "model.safetensors")
        for name, tensor in self.layer.published().items():
            tensor.copy_(stored[f"model.layers.{self.target.config.num_hidden_layers}.{name}"])
        self.target.model.norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "unnormed", inputs[0][0]))

    def hidden(self, ids: list[int]) -> Tensor:
        states = self.target.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]
        if self.variant == "hidden state one token old":
            return torch.cat([states[:1], states[:-1]])
        return self.unnormed if self.variant == "hidden state before the final norm" else states

    def rows(self, ids: list[int], hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Row t pairs hidden[t] with ids[t+1]. Returns log-probabilities, and the states for a next draft."""
        layer, variant, embed = self.layer, self.variant, self.target.model.embed_tokens
        tokens = embed(torch.tensor(ids[:-1] if variant == "token t in place of t+1" else ids[1:]))
        if variant == "first embedding zeroed (vLLM)":
            tokens[0] = 0
        if variant == "an extra first row (llama.cpp)":
            tokens, hidden = embed(torch.tensor(ids)), torch.cat([0 * hidden[:1], hidden])
        norms = [layer.hnorm, layer.enorm] if variant == "enorm and hnorm swapped" else [layer.enorm, layer.hnorm]
        halves = [norms[0](tokens), norms[1](hidden)]
        x = layer.eh_proj(torch.cat(halves[::-1] if variant == "halves swapped" else halves, -1))
        x = layer.block(x[:, None])[:, 0] if variant == "no cache: a row sees only itself" else layer.block(x[None])[0]
        own_norm = variant != "the model's final norm for the layer's own"
        states = (layer.shared_head["norm"] if own_norm else self.target.model.norm)(x)
        carried = {"chain fed before the layer's norm": x, "chain fed the model's state again": hidden}
        return self.target.lm_head(states).log_softmax(-1)[1 - len(ids) :], carried.get(variant, states)

    def chain(self, ids: list[int], hidden: Tensor, length: int) -> tuple[list[int], list[float]]:
        """Greedy drafts after ids, given the model's states for all but the last of ids."""
        tokens: list[int] = []
        scores: list[float] = []
        for _ in range(length):
            logprobs, states = self.rows(ids + tokens, hidden)
            (score, runner_up), (token, _) = logprobs[-1].topk(2)
            self.smallest_margin = min(self.smallest_margin, float(score - runner_up))
            tokens.append(int(token))
            scores.append(round(float(score), 6))
            hidden = torch.cat([hidden, states[-1:]])
        return tokens, scores

    def greedy(self, prompt: list[int]) -> list[int]:
        return self.target.generate(torch.tensor([prompt]), max_new_tokens=128)[0, len(prompt) :].tolist()

    def counts(self, prompt: list[int], reply: list[int], length: int) -> dict[str, int]:
        """Replays speculative decoding of a known greedy reply. The prefill gives its first token."""
        ids, known = prompt + reply, len(prompt) + 1
        hidden, counts = self.hidden(ids), {"steps": 0, "drafted": 0, "accepted": 0}
        while known < len(ids):
            drafts, _ = self.chain(ids[:known], hidden[: known - 1], length)
            wanted = ids[known : known + length]
            accepted = next((i for i, token in enumerate(wanted) if drafts[i] != token), len(wanted))
            counts["steps"] += 1
            counts["drafted"] += length
            counts["accepted"] += accepted
            known += accepted + 1
        return counts

    def answers(self, ids: list[int], chats: list[dict[str, Any]]) -> dict[str, Any]:
        hidden = self.hidden(ids)
        logprobs, _ = self.rows(ids, hidden[:-1])
        scores = [round(float(logprobs[t, token]), 6) for t, token in enumerate(ids[2:])]
        chains = []
        for known in range(2, len(ids), 4):
            tokens, chain_scores = self.chain(ids[:known], hidden[: known - 1], max(DRAFT_LENGTHS))
            chains.append({"known": known, "tokens": tokens, "logprobs": chain_scores})
        chats = [c | {"counts": {n: self.counts(c["prompt"], c["greedy"], n) for n in DRAFT_LENGTHS}} for c in chats]
        acceptance = {}
        for n in DRAFT_LENGTHS:
            total = {key: sum(chat["counts"][n][key] for chat in chats) for key in ("steps", "drafted", "accepted")}
            acceptance[n] = total | {"rate": round(total["accepted"] / total["drafted"], 4)}
        return {"draft_logprobs": [None, None, *scores], "chains": chains, "chats": chats, "acceptance": acceptance}


def distance(ours: dict[str, Any], right: dict[str, Any]) -> str:
    first = max(abs(a - b) for a, b in zip(ours["draft_logprobs"][2:], right["draft_logprobs"][2:], strict=False))
    chains = [[score for chain in answers["chains"] for score in chain["logprobs"]] for answers in (ours, right)]
    chained = max(abs(a - b) for a, b in zip(*chains, strict=False))
    rates = " ".join(f"{total['rate']:.3f}" for total in ours["acceptance"].values())
    return f"draft_logprobs off by {first:7.4f}, chains by {chained:.4f}, acceptance {rates}"


@torch.no_grad()
def main() -> None:
    template, folder = Path(sys.argv[1]).read_text(), Path(sys.argv[2])
    drafter, tokenizer = Drafter(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))

    def chat(question: str, tool: str | None) -> dict[str, Any]:
        messages, tools = [{"role": "user", "content": question}], [TOOLS[tool]] if tool else []
        texts, _ = render_jinja_template([messages], tools=tools, chat_template=template, add_generation_prompt=True)
        prompt = tokenizer.encode(texts[0]).ids
        return {"messages": messages, "tools": tools, "prompt": prompt, "greedy": drafter.greedy(prompt)}

    chats = [chat(*question) for question in QUESTIONS]
    fixed = chat("What is the weather in Oslo and Lima?", "get_weather")
    ids = fixed["prompt"] + fixed["greedy"]
    logprobs = drafter.target(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
    scores = [round(float(logprobs[t, token]), 6) for t, token in enumerate(ids[1:])]
    right = drafter.answers(ids, chats)
    print(f"the narrowest draft wins by {drafter.smallest_margin:.4f}")
    expected = {"prompt": fixed["prompt"], "greedy": fixed["greedy"], "token_logprobs": [None, *scores]} | right
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    for drafter.variant in ["", *MISTAKES, *OTHER_ENGINES]:
        print(distance(drafter.answers(ids, chats), right), drafter.variant or "as written", flush=True)


if __name__ == "__main__":
    main()
