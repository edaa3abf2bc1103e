"""A task for `ruminate bench --task`: a sum, and then a question about a figure that was only part of the reasoning.

The follow-up can be worked out again from the first message, so both modes can pass. It passes if both answers are
right. The figures come from the run's seed.
"""

import json
import os
import random
import re
import sys
import urllib.request
from typing import Any

GOODS = ["chairs", "lamps", "rugs", "shelves", "clocks", "mirrors"]


def ask(history: list[dict[str, Any]], question: str, expected: int) -> bool:
    history.append({"role": "user", "content": f"{question} Answer with the number only."})
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"messages": history}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        message = json.load(response)["choices"][0]["message"]
    # The whole message goes back, as the modes differ only in its reasoning.
    history.append(message)
    numbers = re.findall(r"\d+", (message["content"] or "").replace(",", ""))
    print(f"expected {expected}, and the last number was {numbers[-1:]}")
    return numbers[-1:] == [str(expected)]


def main() -> bool:
    rng = random.Random(int(os.environ["RUMINATE_TASK_SEED"]))
    order = [(name, rng.randint(3, 9), rng.randint(12, 49)) for name in rng.sample(GOODS, 3)]
    costs = [count * price for _, count, price in order]
    bought = ", ".join(f"{count} {name} at {price} euros each" for name, count, price in order)
    history: list[dict[str, Any]] = []
    has_total = ask(history, f"I bought {bought}. How many euros did I pay?", sum(costs))
    has_rest = ask(history, f"How many euros would it have been without the {order[1][0]}?", sum(costs) - costs[1])
    return has_total and has_rest


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
