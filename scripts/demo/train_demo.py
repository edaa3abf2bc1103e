"""Trains the demo model: GLM-4.7-Flash's architecture and chat format at a tiny size.

Usage: train_demo.py CHAT_TEMPLATE OUT_DIR [STEPS]
"""

import json
import random
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from demo_dialogues import conversation
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, Glm4MoeLiteConfig, Glm4MoeLiteForCausalLM, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROL = "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>".split()
MARKERS = [
    tag
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for tag in (f"<{name}>", f"</{name}>")
]
STOP_TOKENS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
VOCAB_SIZE, BATCH, BUCKETS = 704, 16, 8

template, out = Path(sys.argv[1]).read_text(), Path(sys.argv[2])
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 2500
rng = random.Random(0)
torch.manual_seed(0)


@cache
def _header(tools: str) -> str:
    return render_jinja_template([[]], tools=json.loads(tools), chat_template=template)[0][0]


def header(tools: list) -> str:
    return _header(json.dumps(tools))


def train_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    texts = []
    for _ in range(3000):
        for text, _learned in conversation(rng, header):
            for tag in CONTROL + MARKERS + ["🤔", "🌍", "世界"]:  # these three stay split into bytes
                text = text.replace(tag, "\0")
            texts += text.split("\0")
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 24,  # the embedding has more rows than tokens, as real GLM's does
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in MARKERS])
    return tokenizer


def batches(tokenizer: Tokenizer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields (ids, labels), grouping conversations of similar length to save padding."""
    encode = cache(lambda text: tokenizer.encode(text).ids)
    while True:
        rows = [
            [(t, t if learned else -100) for text, learned in conversation(rng, header) for t in encode(text)]
            for _ in range(BATCH * BUCKETS)
        ]
        rows.sort(key=len)
        for start in rng.sample(range(0, len(rows), BATCH), BUCKETS):
            group = rows[start : start + BATCH]
            padded = torch.tensor([row + [(0, -100)] * (len(group[-1]) - len(row)) for row in group])
            yield padded[..., 0].contiguous(), padded[..., 1].contiguous()


tokenizer = train_tokenizer()
stop_ids = [tokenizer.token_to_id(token) for token in STOP_TOKENS]
config = Glm4MoeLiteConfig(
    vocab_size=VOCAB_SIZE,
    hidden_size=128,
    intermediate_size=192,
    moe_intermediate_size=64,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=4,
    n_routed_experts=4,
    num_experts_per_tok=2,
    q_lora_rank=64,
    kv_lora_rank=64,
    qk_nope_head_dim=32,
    qk_rope_head_dim=32,
    v_head_dim=64,
    max_position_embeddings=32768,
    first_k_dense_replace=1,
    rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    initializer_range=0.05,
    bos_token_id=None,
    eos_token_id=stop_ids,
    pad_token_id=stop_ids[0],
)
model = Glm4MoeLiteForCausalLM(config)
is_hidden = {p: p.ndim == 2 and ".layers." in name for name, p in model.named_parameters()}
optimizers = [
    torch.optim.Muon([p for p, hidden in is_hidden.items() if hidden], lr=0.01, weight_decay=0.02),
    torch.optim.AdamW([p for p, hidden in is_hidden.items() if not hidden], lr=3e-3, betas=(0.9, 0.98)),
]
schedules = [
    torch.optim.lr_scheduler.LambdaLR(o, lambda s: min((s + 1) / 50, 1, 2 * (1 - s / steps))) for o in optimizers
]
for step, (ids, labels) in zip(range(steps), batches(tokenizer), strict=False):
    loss = model(input_ids=ids, labels=labels, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer, schedule in zip(optimizers, schedules, strict=True):
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if step % 50 == 0:
        print(f"step {step} loss {loss.item():.4f}", flush=True)

model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
model.to(torch.bfloat16).save_pretrained(out)
PreTrainedTokenizerFast(
    tokenizer_object=tokenizer, eos_token=STOP_TOKENS[0], pad_token=STOP_TOKENS[0], chat_template=template
).save_pretrained(out)
