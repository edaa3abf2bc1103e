"""Runs the product on the device. These checks are the same on a real GPU and under the emulator."""

import tempfile
from dataclasses import replace
from pathlib import Path

from real_model.servers import Json, Server

from .setup import CHECKPOINTS, Check, Setup, environment, require

TURNS = ["Say tiger.", "Pick a secret number.", "Say apple.", "What was the secret?"]
SMALL_CACHE = ("--cache-tokens", "2048")


def ops_and_references(setup: Setup) -> str:
    return setup.output("doctor", "--checkpoints", str(CHECKPOINTS))


def other_precisions(setup: Setup) -> str:
    exact = setup.output("doctor", "--dtype", "f32", "--only", "q6_k")
    return exact + setup.output("doctor", "--kv-dtype", "q8", "--only", "attention")


def reply(server: Server, messages: list[Json], turn: str) -> Json:
    """Adds the turn and its answer to `messages`."""
    messages.append({"role": "user", "content": turn})
    body = {"messages": messages, "temperature": 0, "max_tokens": 40, "clear_thinking": False}
    answer = server.post("/v1/chat/completions", body)
    messages.append(answer["choices"][0]["message"])
    server.wait_until_idle()
    return answer


def cached_tokens(usage: Json) -> int:
    return usage["prompt_tokens_details"]["cached_tokens"]


def chat(setup: Setup) -> str:
    """A cache hit, and a restart that restores from disk. The answers must be the CPU's."""
    messages: list[Json] = []
    with tempfile.TemporaryDirectory() as folder:
        with setup.serve("--cache-dir", folder, *SMALL_CACHE) as server:
            usages = [reply(server, messages, turn)["usage"] for turn in TURNS[:-1]]
        with setup.serve("--cache-dir", folder, *SMALL_CACHE) as server:
            usages.append(reply(server, messages, TURNS[-1])["usage"])
    for earlier, later in zip(usages, usages[1:], strict=False):
        is_cached = cached_tokens(later) >= earlier["total_tokens"] - 1
        require(is_cached, f"a turn was computed again: {earlier}, then {later}")

    expected: list[Json] = []
    with replace(setup, device="cpu").serve(*SMALL_CACHE) as server:
        for turn in TURNS:
            reply(server, expected, turn)
    require(messages == expected, f"the chat went\n{messages}\nand on the CPU\n{expected}")
    return f"cached tokens in each turn: {[cached_tokens(usage) for usage in usages]}; the last came from disk"


def host_experts(setup: Setup) -> str:
    """The prompt is long enough to bring the experts to the device, and the reply is decoded with them on the host."""
    body = {"prompt": list(range(100, 300)), "max_tokens": 4, "temperature": 0, "logprobs": 0, "echo": True}
    flags = ("--model", str(CHECKPOINTS / "GLM-4.5-Air"), "--dtype", "f32", "--cpu-moe", *SMALL_CACHE)
    logprobs = []
    for device in (setup.device, "cpu"):
        with replace(setup, device=device).serve(*flags) as server:
            logprobs.append(server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:])
    worst = max(abs(ours - theirs) for ours, theirs in zip(*logprobs, strict=True))
    require(worst < 2e-3, f"with --cpu-moe, a log-probability is {worst} from the CPU's")
    return f"{len(logprobs[0])} log-probabilities, within {worst:.1e} of the CPU's"


def drafts(setup: Setup) -> str:
    """Lookups and the model's own draft layer change no word."""
    texts = []
    lines = []
    for device, draft in [("cpu", "off"), (setup.device, "ngram"), (setup.device, "mtp")]:
        flags = ("--model", str(CHECKPOINTS / "demo-mtp"), "--draft", draft, *SMALL_CACHE)
        messages: list[Json] = []
        with replace(setup, device=device).serve(*flags) as server:
            timings = [reply(server, messages, TURNS[0])["timings"] for _ in range(2)]
        texts.append(messages)
        accepted = sum(timing.get("draft_n_accepted", 0) for timing in timings)
        require(draft == "off" or accepted > 0, f"with --draft {draft}, no draft was accepted: {timings}")
        lines.append(f"{draft}: {accepted} drafted tokens accepted")
    require(texts[1:] == [texts[0]] * 2, f"drafts changed a reply: {texts}")
    return "; ".join(lines)


def two_cards(setup: Setup) -> str:
    """Splits models over two emulated devices. GLM-5.2 hands an indexer's choice from one to the next."""
    both = replace(setup, device="cuda:0,cuda:1")
    with environment("EMULATOR_DEVICES", "2"), tempfile.TemporaryDirectory() as folder:
        for name in ("GLM-4.7-Flash", "GLM-4.5-Air", "GLM-5.2"):
            Path(folder, name).symlink_to(CHECKPOINTS / name)
        return both.output("doctor", "--only", "copy", "--checkpoints", folder) + chat(both)


CHECKS: list[Check] = [ops_and_references, other_precisions, chat, host_experts, drafts]
