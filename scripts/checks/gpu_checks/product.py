"""Runs the product on the device. These checks are the same on a real GPU and under the emulator."""

import base64
import json
import tempfile
from pathlib import Path

from real_model.servers import Json, Server

from .setup import CHECKPOINTS, Setup, environment, require

TURNS = ["Say tiger.", "Pick a secret number.", "Say apple.", "What was the secret?"]
TOWERS = sorted(CHECKPOINTS.with_name("images").glob("*-vision"), reverse=True)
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
    with setup.on("cpu").serve(*SMALL_CACHE) as server:
        for turn in TURNS:
            reply(server, expected, turn)
    require(messages == expected, f"the chat went\n{messages}\nand on the CPU\n{expected}")
    return f"cached tokens in each turn: {[cached_tokens(usage) for usage in usages]}; the last came from disk"


def against_cpu(setup: Setup, flags: tuple[str, ...], body: Json, tolerance: float) -> str:
    """Compares a greedy completion's log-probabilities with the CPU's."""
    logprobs = []
    for device in (setup.device, "cpu"):
        with setup.on(device).serve(*flags, *SMALL_CACHE) as server:
            answer = server.post("/v1/completions", body | {"temperature": 0, "logprobs": 0, "ignore_eos": True})
        logprobs.append([value for choice in answer["choices"] for value in choice["logprobs"]["token_logprobs"][1:]])
    worst = max(abs(ours - theirs) for ours, theirs in zip(*logprobs, strict=True))
    require(worst < tolerance, f"with {' '.join(flags)}, a log-probability is {worst} from the CPU's")
    return f"{len(logprobs[0])} log-probabilities, within {worst:.1e} of the CPU's"


def host_experts(setup: Setup) -> str:
    """The prompt is long enough to bring the experts to the device, and the reply is decoded with them on the host."""
    flags = ("--model", str(CHECKPOINTS / "GLM-4.5-Air"), "--dtype", "f32", "--cpu-moe")
    return against_cpu(setup, flags, {"prompt": list(range(100, 300)), "max_tokens": 4, "echo": True}, 2e-3)


def replays(setup: Setup) -> str:
    """Decodes past the contexts at which a step's launches change: where the indexer starts, and its scores grow."""
    body = {"prompt": [list(range(100, 108)), list(range(200, 203))], "max_tokens": 40}
    flags = ("--dtype", "f32", "--draft", "off", "--model")
    names = ("GLM-5.2", "GLM-5.3-Flash")
    return "; ".join(against_cpu(setup, (*flags, str(CHECKPOINTS / name)), body, 2e-3) for name in names)


def long_chunk(setup: Setup) -> str:
    """Prefill with expanded latents, in two chunks, so that the second expands the first again."""
    prompt = "[gMASK]<sop>" + "<|user|>Say tiger.<|assistant|><think>I should say tiger.\n</think>You said tiger." * 12
    with environment("RUMINATE_GPU_TILES", "expansion_tokens=64"):
        return against_cpu(setup, ("--prefill-chunk", "128"), {"prompt": prompt, "max_tokens": 2, "echo": True}, 0.15)


def drafts(setup: Setup) -> str:
    """Lookups and the model's own draft layer change no word."""
    texts = []
    lines = []
    for device, draft in [("cpu", "off"), (setup.device, "ngram"), (setup.device, "mtp")]:
        flags = ("--model", str(CHECKPOINTS / "demo-mtp"), "--draft", draft, *SMALL_CACHE)
        messages: list[Json] = []
        with setup.on(device).serve(*flags) as server:
            timings = [reply(server, messages, TURNS[0])["timings"] for _ in range(2)]
        texts.append(messages)
        accepted = sum(timing.get("draft_n_accepted", 0) for timing in timings)
        require(draft == "off" or accepted > 0, f"with --draft {draft}, no draft was accepted: {timings}")
        lines.append(f"{draft}: {accepted} drafted tokens accepted")
    require(texts[1:] == [texts[0]] * 2, f"drafts changed a reply: {texts}")
    return "; ".join(lines)


def images(setup: Setup) -> str:
    """Each vision tower against transformers: in f32, and one at the default precision too."""
    exact = ("--dtype", "f32")
    cases = [(folder, exact, "unresized", 5e-3) for folder in TOWERS]
    cases += [(TOWERS[0], exact, "resized", 0.1), (TOWERS[0], ("--prefill-chunk", "40"), "unresized", 0.1)]
    lines = []
    for folder, flags, case, tolerance in cases:
        with setup.serve("--model", str(folder), *flags, *SMALL_CACHE) as server:
            worst = image_error(server, folder, case)
        lines.append(f"{folder.name}, {case}, {' '.join(flags)}: {worst:.1e}")
        require(worst < tolerance, lines[-1])
    return "; ".join(lines)


def image_error(server: Server, folder: Path, case: str) -> float:
    expected = json.loads((folder / "expected.json").read_text())[case]
    files = [base64.b64encode((folder / name).read_bytes()).decode() for name in expected["images"]]
    body = {"prompt": expected["prompt"], "image_data": [f"data:image/png;base64,{data}" for data in files]}
    body |= {"max_tokens": 2, "temperature": 0, "ignore_eos": True, "echo": True, "logprobs": 0}
    scores = server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
    return max(abs(ours - theirs) for ours, theirs in zip(scores[1:], expected["token_logprobs"][1:], strict=False))


def two_cards(setup: Setup) -> str:
    """Splits models over two emulated devices. GLM-5.2 hands an indexer's choice from one to the next."""
    both = setup.on("cuda:0,cuda:1")
    with environment("EMULATOR_DEVICES", "2"), tempfile.TemporaryDirectory() as folder:
        for name in ("GLM-4.7-Flash", "GLM-4.5-Air", "GLM-5.2"):
            Path(folder, name).symlink_to(CHECKPOINTS / name)
        return both.output("doctor", "--only", "copy", "--checkpoints", folder) + chat(both)
