"""Measures what strict tools cost in decode speed, on a running `ruminate serve` with a model that calls tools.

    python3 benches/peers/strict.py http://127.0.0.1:8080 [ROUNDS]

Each round has one greedy call written twice, with the grammar and without, in alternating order.
"""

import json
import sys
import urllib.request
from statistics import median

QUESTION = "Save a poem of four lines about the sea to poem.txt."
PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
    "required": ["path", "content"],
}


def write_call(url: str, strict: bool) -> tuple[float, int]:
    function = {"name": "write_file", "description": "Write a file", "parameters": PARAMETERS, "strict": strict}
    body = {
        "messages": [{"role": "user", "content": QUESTION}],
        "tools": [{"type": "function", "function": function}],
        "enable_thinking": False,
        "temperature": 0,
        "max_tokens": 200,
    }
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    message = reply["choices"][0]["message"]
    if not message.get("tool_calls"):
        sys.exit(f"The model made no call, so there is nothing to measure: {message}")
    timings = reply["timings"]
    return 1000 * timings["predicted_n"] / timings["predicted_ms"], timings["predicted_n"]


def main(url: str, rounds: str = "7") -> None:
    # Compiles the grammar, and caches both prompts.
    for strict in (False, True):
        write_call(url, strict)
    ratios = []
    extra = []
    for number in range(int(rounds)):
        order = (False, True) if number % 2 else (True, False)
        runs = {strict: write_call(url, strict) for strict in order}
        free, free_tokens = runs[False]
        bound, bound_tokens = runs[True]
        ratios.append(bound / free)
        extra.append(1e6 / bound - 1e6 / free)
        print(f"free {free:.2f} tok/s ({free_tokens} tokens), strict {bound:.2f} tok/s ({bound_tokens} tokens)")
    print(f"median: strict has {median(ratios):.3f} of the speed, {median(extra):+.0f} µs a token")


if __name__ == "__main__":
    main(*sys.argv[1:])
