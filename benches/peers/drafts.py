"""Races running servers that have loaded the same chat model, on work that drafts help with and work that they do not.

Usage: drafts.py BASE_URL URL... [--work edit,think,prose] [--rounds 3] [--max-tokens N]

The first server should have `--draft off`. All get the same token ids, in turn, at temperature 0. A speed is the
server's own figure for decoding, from `timings`. A ratio is to the first server in the same round.
"""

import argparse
import json
import statistics
import urllib.request
from pathlib import Path
from typing import Any

# Ordinary code, which was not written for this race.
FILE = "".join((Path(__file__).parents[2] / "scripts/checks/check_imports.py").read_text().splitlines(True)[:100])
PROBLEM = (
    "A train leaves at 9:10 and travels 84 km at 56 km/h. It waits 25 minutes, and then travels 130 km more "
    "at 78 km/h. A car leaves from the same place at 9:55, by a road of 240 km. How fast must it go to arrive "
    "ten minutes before the train?"
)
# For each kind of work: the question, whether to think, and the most tokens.
WORK = {
    "edit": (f"```python\n{FILE}```\nRename `item_end` to `end_of_item`. Return the whole file.", False, 2000),
    "think": (PROBLEM, True, 384),
    "prose": ("Write an essay on how lighthouses changed trade by sea.", False, 384),
}


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return json.load(urllib.request.urlopen(request, timeout=3600))


def decode_speed(url: str, prompt: list[int], max_tokens: int) -> float:
    reply = post(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0})
    timings = reply["timings"]
    speed: float = 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]
    drafts = f"{timings.get('draft_n_accepted', 0)} of {timings.get('draft_n', 0)} drafts accepted"
    print(f"  {url}: {timings['predicted_n']} tokens at {speed:.2f} a second, {drafts}", flush=True)
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--work", default=",".join(WORK))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-tokens", type=int)
    args = parser.parse_args()
    for name in args.work.split(","):
        question, thinks, max_tokens = WORK[name]
        chat = {"messages": [{"role": "user", "content": question}], "enable_thinking": thinks}
        prompt = post(f"{args.urls[0]}/tokenize", chat)["tokens"]
        print(f"{name}, after {len(prompt)} tokens")
        rounds = []
        for index in range(args.rounds):
            order = args.urls if index % 2 == 0 else args.urls[::-1]
            rounds.append({url: decode_speed(url, prompt, args.max_tokens or max_tokens) for url in order})
        for url in args.urls:
            speed = statistics.median(speeds[url] for speeds in rounds)
            ratio = statistics.median(speeds[url] / speeds[args.urls[0]] for speeds in rounds)
            print(f"{name:6} {url:26} {speed:7.2f} tokens/s  ratio {ratio:.3f}")


if __name__ == "__main__":
    main()
