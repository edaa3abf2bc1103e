"""Random checkpoints of any size, plain (Qwen3) or hybrid (Qwen3.5), and random text for their tokeniser."""

import json
import math
import random
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

TEMPLATES = Path(__file__).resolve().parents[2] / "tests/checkpoints"
TOKENIZER = TEMPLATES / "GLM-4.7-Flash/tokenizer.json"
# The tokeniser has GLM's markers, whatever the architecture.
CHAT_FORMAT = "glm-4.7"
VOCABULARY = 704
ATTENTION = "full_attention"
RECURRENT = "linear_attention"
STATE_WIDTH = 128
# A prime, so that the rows of a matrix differ although the same noise is laid end to end.
NOISE_VALUES = 100_003
# The words that are one token after a space, which this tokeniser writes as Ġ. Text made of them has about as many
# bytes to a token as real text has with a real tokeniser.
WORD_IDS = {
    token[1:]: number
    for token, number in json.loads(TOKENIZER.read_text())["model"]["vocab"].items()
    if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha() and token[1:].islower()
}
WORDS = list(WORD_IDS)
LINE_TOKENS = 12

Shapes = dict[str, list[int]]


def text(rng: random.Random, tokens: int) -> str:
    """Lines of random words, of about that many tokens."""
    lines = (rng.choices(WORDS, k=LINE_TOKENS - 1) for _ in range(max(1, round(tokens / LINE_TOKENS))))
    return "".join(f" {' '.join(line)}\n" for line in lines).strip()


@dataclass(frozen=True)
class Checkpoint:
    layers: tuple[str, ...]
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_width: int
    state_heads: int = 0

    def is_hybrid(self) -> bool:
        return RECURRENT in self.layers

    def write(self, folder: Path, positions: int) -> Path:
        folder.mkdir()
        (folder / "config.json").write_text(self.config(positions))
        shutil.copy(TOKENIZER, folder)
        write_safetensors(folder / "model.safetensors", self.shapes())
        return folder

    def config(self, positions: int) -> str:
        template = "Qwen3.5-27B" if self.is_hybrid() else "Qwen3-0.6B"
        config = json.loads((TEMPLATES / template / "config.json").read_text())
        config["tie_word_embeddings"] = False
        sizes = config.get("text_config", config)
        sizes |= {
            "max_position_embeddings": positions,
            "num_hidden_layers": len(self.layers),
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_width,
        }
        if self.is_hybrid():
            sizes |= {
                "layer_types": self.layers,
                "mtp_num_hidden_layers": 0,
                "linear_num_key_heads": self.state_heads,
                "linear_num_value_heads": self.state_heads,
                "linear_key_head_dim": STATE_WIDTH,
                "linear_value_head_dim": STATE_WIDTH,
            }
        return json.dumps(config)

    def shapes(self) -> Shapes:
        prefix = "model.language_model" if self.is_hybrid() else "model"
        shapes = {
            "lm_head.weight": [VOCABULARY, self.hidden],
            f"{prefix}.embed_tokens.weight": [VOCABULARY, self.hidden],
            f"{prefix}.norm.weight": [self.hidden],
        }
        for number, kind in enumerate(self.layers):
            layer = self.attention_shapes() if kind == ATTENTION else self.recurrent_shapes()
            layer |= {
                "input_layernorm.weight": [self.hidden],
                "post_attention_layernorm.weight": [self.hidden],
                "mlp.gate_proj.weight": [self.inner, self.hidden],
                "mlp.up_proj.weight": [self.inner, self.hidden],
                "mlp.down_proj.weight": [self.hidden, self.inner],
            }
            shapes |= {f"{prefix}.layers.{number}.{name}": shape for name, shape in layer.items()}
        return shapes

    def attention_shapes(self) -> Shapes:
        queries = self.heads * self.head_width
        keys = self.kv_heads * self.head_width
        gates = queries if self.is_hybrid() else 0
        return {
            "self_attn.q_norm.weight": [self.head_width],
            "self_attn.k_norm.weight": [self.head_width],
            "self_attn.q_proj.weight": [queries + gates, self.hidden],
            "self_attn.k_proj.weight": [keys, self.hidden],
            "self_attn.v_proj.weight": [keys, self.hidden],
            "self_attn.o_proj.weight": [self.hidden, queries],
        }

    def recurrent_shapes(self) -> Shapes:
        values = self.state_heads * STATE_WIDTH
        return {
            "linear_attn.A_log": [self.state_heads],
            "linear_attn.dt_bias": [self.state_heads],
            "linear_attn.norm.weight": [STATE_WIDTH],
            "linear_attn.conv1d.weight": [3 * values, 1, 4],
            "linear_attn.in_proj_a.weight": [self.state_heads, self.hidden],
            "linear_attn.in_proj_b.weight": [self.state_heads, self.hidden],
            "linear_attn.in_proj_qkv.weight": [3 * values, self.hidden],
            "linear_attn.in_proj_z.weight": [values, self.hidden],
            "linear_attn.out_proj.weight": [self.hidden, values],
        }


def write_safetensors(path: Path, shapes: Shapes) -> None:
    rng = random.Random(0)
    # A bf16 is the upper half of an f32.
    noise = b"".join(struct.pack("<f", rng.gauss(0, 0.03))[2:] for _ in range(NOISE_VALUES))
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    header = {}
    offset = 0
    for name, size in sizes.items():
        header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [offset, offset + size]}
        offset += size
    encoded = json.dumps(header).encode()
    # The weights start on a cache line.
    encoded += b" " * (-(8 + len(encoded)) % 64)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for size in sizes.values():
            start = 2 * rng.randrange(NOISE_VALUES)
            file.write((noise * (size // len(noise) + 2))[start : start + size])
