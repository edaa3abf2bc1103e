"""Records what the publishers' chat templates make of random conversations, for the tests to compare with.

Usage: record_templates.py TEMPLATE_DIR OUT.jsonl [CASES_PER_FORMAT]

TEMPLATE_DIR holds each publisher's template as NAME.jinja, for the names below.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]
FORMATS = {
    "glm-4.5": "GLM-4.5", "glm-4.7": "GLM-4.7-Flash", "glm-5": "GLM-5", "glm-5.1": "GLM-5.1",
    "glm-5.2": "GLM-5.2", "glm-5.3": "GLM-5.3", "qwen3": "Qwen3", "minimax-m2": "MiniMax-M2",
    "smollm3": "SmolLM3-3B", "glm-5.3-flash": "GLM-5.3-Flash",
    "qwen3.5": "Qwen3.5", "qwen3.5-small": "Qwen3.5", "qwen3.6": "Qwen3.6", "qwen3.8": "Qwen3.8",
}  # fmt: skip
PIECES = ["a", "Hi", " ", "\n", "\n\n", "\t", "é世🌍", '"', "\\", "<b>&'", "{{ x }}", "/nothink", "\x1f", "\ufdd0"]
NUMBERS = [0, -7, 2.5, 1.0, 1e-05, 1e22, 0.0001, 10**15]


def text(rng: random.Random) -> str:
    return "".join(rng.choices(PIECES, k=rng.randrange(5)))


def value(rng: random.Random, depth: int = 0) -> Any:
    if depth < 2 and rng.random() < 0.3:
        items = [value(rng, depth + 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, dict(zip("zé", items, strict=False))])
    return rng.choice([text(rng), text(rng), rng.choice(NUMBERS), True, None])


def tool(rng: random.Random, name: str) -> Json:
    parameters = {"type": "object", "properties": {"z": {"default": value(rng)}}}
    extra = rng.choice([{}, {}, {"strict": True}, {"defer_loading": rng.random() < 0.5}])
    return {"type": "function", "function": {"name": name, "description": text(rng), **extra, "parameters": parameters}}


def reply(rng: random.Random, calls: int) -> list[Json]:
    """An assistant message, and the results of its calls in any order."""
    message: Json = {"role": "assistant", "content": text(rng)}
    if rng.random() < 0.7:
        message["reasoning_content"] = text(rng)
    ids = [f"c{index}" for index in range(calls)]
    for call_id in ids:
        arguments = {key: value(rng) for key in rng.sample("zya", rng.randrange(3))}
        call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
    answered = rng.sample(ids, calls) if rng.random() < 0.8 else rng.choices([*ids, "other"], k=calls)
    return [message, *({"role": "tool", "tool_call_id": i, "content": text(rng)} for i in answered)]


def request(rng: random.Random, name: str) -> Json:
    messages: list[Json] = [{"role": "system", "content": text(rng)}] * (rng.random() < 0.4)
    for _ in range(rng.randrange(1, 4)):
        messages.append({"role": "user", "content": text(rng)})
        # MiniMax's template drops these, and ours keeps them.
        if name != "minimax-m2" and rng.random() < 0.15:
            messages.append({"role": "system", "content": text(rng)})
        for _ in range(rng.randrange(3)):
            messages += reply(rng, rng.randrange(4))
    options: dict[str, list[Any]] = {"enable_thinking": [True, False], "reasoning_effort": ["low", "high", "max"]}
    # GLM-5.2's template takes the level that it lacks for its highest, and ours takes the nearest.
    if name == "glm-5.2":
        options["reasoning_effort"].remove("low")
    # The others cannot preserve reasoning.
    options["clear_thinking"] = [True] if name in ("glm-4.5", "qwen3", "minimax-m2") else [True, False]
    return {
        "messages": messages,
        "tools": [tool(rng, tool_name) for tool_name in ["look", "say"][: rng.choice([0, 0, 1, 2])]],
        "add_generation_prompt": rng.random() < 0.85,
        "chat_template_kwargs": {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.6},
    }


def as_smollm3_can_express(rng: random.Random, body: Json) -> Json:
    """Its template drops reasoning, calls and later system messages, and reads switches in the first."""
    first, *rest = body["messages"]
    if first["role"] == "system":
        switches = rng.sample(["/think", "/no_think", "/system_override"], rng.randrange(3))
        first["content"] += "".join(switch + text(rng) for switch in switches)
        # After an override it drops the tools, and ours keeps them.
        if "/system_override" in switches:
            body["tools"] = []
    kept = [{"role": message["role"], "content": message["content"]} for message in rest if message["role"] != "system"]
    return body | {"messages": [first, *kept]}


def as_qwen3_5_can_express(rng: random.Random, body: Json, name: str) -> Json:
    """These templates refuse later system messages, and have their own words for the mode and the effort."""
    first, *rest = body["messages"]
    variables = body["chat_template_kwargs"]
    if name.startswith("qwen3.5"):
        variables.pop("clear_thinking", None)
    elif "clear_thinking" in variables:
        variables["preserve_thinking"] = not variables.pop("clear_thinking")
    # Ours takes an effort for a wish to think, where thinking is off by default.
    if variables.pop("reasoning_effort", None) and name != "qwen3.5-small":
        variables["reasoning_effort"] = rng.choice(["low", "medium", "xhigh"])
    return body | {"messages": [first, *(message for message in rest if message["role"] != "system")]}


def main() -> None:
    templates = Path(sys.argv[1])
    cases = int(sys.argv[3]) if len(sys.argv) > 3 else 30
    with open(sys.argv[2], "w") as out:
        for name, publisher in FORMATS.items():
            rng = random.Random(name)
            source = (templates / f"{publisher}.jinja").read_text()
            for _ in range(cases):
                body = request(rng, name)
                if name == "smollm3":
                    body = as_smollm3_can_express(rng, body)
                if name.startswith("qwen3."):
                    body = as_qwen3_5_can_express(rng, body, name)
                # The small models' template is the large ones' with the other default.
                defaults: Json = {"enable_thinking": False} if name == "qwen3.5-small" else {}
                rendered, _ = render_jinja_template(
                    [body["messages"]],
                    tools=body["tools"] or None,
                    chat_template=source,
                    add_generation_prompt=body["add_generation_prompt"],
                    **defaults | body["chat_template_kwargs"],
                )
                prompt = rendered[0].replace(time.strftime("%d %B %Y"), "TODAY")
                print(json.dumps({"format": name, "request": body, "prompt": prompt}), file=out)


if __name__ == "__main__":
    main()
