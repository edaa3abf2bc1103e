"""Scores a real text with ruminate and with an independent runtime."""

import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from statistics import mean, median

from .servers import Server, Setup

# The worst error at `--dtype f32`.
EXACT_TOLERANCE = 5e-3
# The median error between two runtimes that each round their activations to 8 bits.
QUANTISED_TOLERANCE = 0.05


def by_ruminate(server: Server, tokens: list[int]) -> list[float]:
    reply = server.post("/v1/completions", {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0})
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def by_llama_cpp(server: Server, tokens: list[int]) -> list[float]:
    """llama.cpp cannot score a prompt, so each token is forced in turn. Its probability is from before the bias."""
    scores = []
    for position in range(1, len(tokens)):
        forcing = {"logit_bias": [[tokens[position], 1000]], "temperature": 0, "n_predict": 1, "n_probs": 1}
        [choice] = server.post("/completion", {"prompt": tokens[:position], **forcing})["completion_probabilities"]
        assert choice["id"] == tokens[position], choice
        scores.append(choice["logprob"])
    return scores


def by_transformers(model: str, tokens: list[int]) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].tolist()


def tokens_by_transformers(model: str, text: str) -> list[int]:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(model).encode(text, add_special_tokens=False)


def errors(label: str, scores: list[float], reference: list[float]) -> list[float]:
    """Prints how far the scores are from the reference."""
    found = [abs(score - right) for score, right in zip(scores, reference, strict=True)]
    print(
        f"{label}: mean error {mean(found):.3g}, median {median(found):.3g}, worst {max(found):.3g};",
        f"perplexity {math.exp(-mean(scores)):.4f} against {math.exp(-mean(reference)):.4f}",
    )
    return found


def check(setup: Setup) -> Iterator[str]:
    text = setup.text.read_text() if setup.text else topics["execmodel"]
    # One runtime at a time, as each may need most of the memory.
    with setup.ruminate(*([] if setup.is_gguf() else ["--dtype", "f32"])) as server:
        all_tokens = server.post("/tokenize", {"prompt": text})["tokens"]
        tokens = all_tokens[: setup.tokens]
        ours = by_ruminate(server, tokens)
    print(f"scoring {len(tokens)} tokens")
    if not setup.is_gguf():
        if tokens_by_transformers(setup.model, text) != all_tokens:
            yield "transformers tokenises the text otherwise"
        worst = max(errors("ruminate at f32 against transformers", ours, by_transformers(setup.model, tokens)))
        if worst > EXACT_TOLERANCE:
            yield f"a log-probability is {worst:.3g} from transformers', and {EXACT_TOLERANCE} is allowed"
        return

    with setup.llama_cpp() as server:
        if server.post("/tokenize", {"content": text})["tokens"] != all_tokens:
            yield "llama.cpp tokenises the text otherwise"
        theirs = by_llama_cpp(server, tokens)
    typical = median(errors("ruminate against llama.cpp", ours, theirs))
    if typical > QUANTISED_TOLERANCE:
        yield f"the median log-probability is {typical:.3g} from llama.cpp's, and {QUANTISED_TOLERANCE} is allowed"
    if setup.original:
        reference = by_transformers(setup.original, tokens)
        errors("ruminate against transformers", ours, reference)
        errors("llama.cpp against transformers", theirs, reference)
