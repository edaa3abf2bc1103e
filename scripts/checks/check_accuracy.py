"""Measures what the fast paths cost in accuracy.

Usage: check_accuracy.py types BINARY LLAMA_QUANTIZE WIDE_CHECKPOINT
       check_accuracy.py real BINARY MODEL TEXT_FILE
       check_accuracy.py deep BINARY MODEL TEXT_FILE [FLAG...]

`types` quantises the folder's model.gguf (from fixtures/make_checkpoints.py --wide) to each GGUF type, and
compares ruminate with the same weights expanded to f32 by llama.cpp. `real` compares a real model with transformers.
`deep` compares `--kv-dtype q8` with the default cache on 8,192 tokens, and asks for a fact that was planted early.
"""

import json
import math
import statistics
import struct
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf

TYPES = "Q2_K Q3_K_M Q4_0 Q4_1 Q4_K_M Q5_0 Q5_1 Q5_K_M Q6_K Q8_0 IQ4_NL IQ4_XS MXFP4_MOE F16".split()
# llama.cpp's mixes of these names hold other types, so these are forced on every matrix that can take them.
LOW_BIT_TYPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0".split()
EXACT = ("--dtype", "f32")
SETTINGS = {"default": (), "--kv-dtype q8": ("--kv-dtype", "q8"), "--dtype f32": EXACT}
DEPTH = 8192
PLANTED = "582917"

Post = Callable[[str, dict[str, Any]], Any]


@contextmanager
def serve(binary: str, model: object, flags: tuple[str, ...]) -> Iterator[Post]:
    command = [binary, "serve", "--port", "0", "--model", str(model), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr or [] if "listening on" in line)
            yield lambda path, body: json.load(urllib.request.urlopen(url + path, json.dumps(body).encode()))
        finally:
            server.kill()


def logprobs(post: Post, tokens: list[int]) -> list[float]:
    reply = post("/v1/completions", {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0})
    return list(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def score(binary: str, model: object, flags: tuple[str, ...], tokens: list[int]) -> list[float]:
    with serve(binary, model, flags) as post:
        return logprobs(post, tokens)


def compare(ours: list[float], reference: list[float]) -> str:
    errors = [abs(a - b) for a, b in zip(ours, reference, strict=True)]
    return f"median {statistics.median(errors):.1e}, worst {max(errors):.1e}"


def write_even_importance(model: Path, out: Path) -> None:
    """The low-bit types cannot be made without an importance matrix. This one rates all columns alike."""
    matrices = [tensor for tensor in gguf.GGUFReader(model).tensors if len(tensor.shape) > 1]
    with out.open("wb") as file:
        file.write(struct.pack("<i", len(matrices)))
        for tensor in matrices:
            name = tensor.name.encode()
            count = int(tensor.n_elements // tensor.shape[1])
            file.write(struct.pack(f"<i{len(name)}sii{count}f", len(name), name, 1, count, *[1.0] * count))


def types(binary: str, quantize: str, folder: str) -> None:
    expected = json.loads(Path(folder, "expected.json").read_text())
    tokens = expected["prompt"] + expected["greedy"]
    with tempfile.TemporaryDirectory() as scratch:
        rounded, expanded = Path(scratch, "rounded.gguf"), Path(scratch, "expanded.gguf")
        source, importance = Path(folder, "model.gguf"), Path(scratch, "importance.dat")
        write_even_importance(source, importance)
        for kind in TYPES + LOW_BIT_TYPES:
            rounding = [source, rounded, kind]
            if kind in LOW_BIT_TYPES:
                rounding = ["--imatrix", importance, "--tensor-type", f"blk={kind}", source, rounded, "Q4_K_M"]
            for arguments in [rounding, ["--allow-requantize", rounded, expanded, "F32"]]:
                subprocess.run([quantize, *map(str, arguments)], check=True, capture_output=True)
            if kind in LOW_BIT_TYPES:
                assert kind in {tensor.tensor_type.name for tensor in gguf.GGUFReader(rounded).tensors}
            reference = score(binary, expanded, EXACT, tokens)
            results = (
                f"{name}: {compare(score(binary, rounded, f, tokens), reference)}" for name, f in SETTINGS.items()
            )
            print(f"{kind:10}", " | ".join(results))


def real(binary: str, model: str, text_file: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    # AutoTokenizer would rebuild the pre-tokeniser, without the rule for digits in SmolLM2's tokenizer.json.
    tokenizer, text = PreTrainedTokenizerFast.from_pretrained(model), Path(text_file).read_text()
    tokens, messages = tokenizer.encode(text, add_special_tokens=False), [{"role": "user", "content": text}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with serve(binary, model, ()) as post:
        our_chat = post("/tokenize", {"messages": messages})["tokens"]
    print("same chat tokens:", our_chat == chat)
    tokens = tokens[:3000]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    reference = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()
    print(f"transformers: perplexity {math.exp(-statistics.mean(reference)):.4f} on {len(tokens)} tokens")
    for name, flags in (SETTINGS | {"--quantize q8_0": ("--quantize", "q8_0")}).items():
        ours = score(binary, model, flags, tokens)
        print(f"{name}: perplexity {math.exp(-statistics.mean(ours)):.4f}, {compare(ours, reference)}")


def deep(binary: str, model: str, text_file: str, *flags: str) -> None:
    text = Path(text_file).read_text()
    text = f"{text[:1000]}\n\nThe code of the safe in the attic is {PLANTED}.\n\n{text[1000:]}"
    scores = []
    for name in ("default", "--kv-dtype q8"):
        with serve(binary, model, flags + SETTINGS[name]) as post:
            tokens = post("/tokenize", {"prompt": text})["tokens"][:DEPTH]
            if len(tokens) < DEPTH:
                sys.exit(f"{text_file} has {len(tokens)} tokens; give a text of {DEPTH} or more")
            scores.append(logprobs(post, tokens))
            question = post("/tokenize", {"prompt": "\n\nAs was said above, the code of the safe in the attic is"})
            request = {"prompt": tokens + question["tokens"], "max_tokens": 8, "temperature": 0}
            answer = post("/v1/completions", request)["choices"][0]["text"]
        perplexity = math.exp(-statistics.mean(scores[-1]))
        print(f"{name}: perplexity {perplexity:.4f}, {'recalled' if PLANTED in answer else 'lost'}: {answer!r}")
    print("difference:", compare(*scores))


if __name__ == "__main__":
    modes: dict[str, Callable[..., None]] = {"types": types, "real": real, "deep": deep}
    modes[sys.argv[1]](*sys.argv[2:])
