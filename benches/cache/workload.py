"""The sizes and pauses of a coding agent's conversation, as seeded draws.

The medians and the pauses are TraceLab's (https://arxiv.org/html/2606.30560v1), from 4,265 conversations of Claude
Code and Codex. The spread of the sizes, the length of a turn and the size of the head are our own estimates.
"""

import math
import random
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import TypeVar

from checkpoints import text
from launcher import Json

T = TypeVar("T")

TOOL_NAMES = "bash read write edit glob grep list fetch task todo_read todo_write question".split()
SYSTEM_TOKENS = 2500
DESCRIPTION_TOKENS = 250


def lognormal(median: float, sigma: float, count: int) -> list[float]:
    """Evenly spaced quantiles. A day has too few turns for independent draws to show their distribution."""
    return [median * math.exp(sigma * NormalDist().inv_cdf((index + 0.5) / count)) for index in range(count)]


def deal(rng: random.Random, deck: Sequence[T]) -> Iterator[T]:
    while True:
        yield from rng.sample(deck, len(deck))


class Workload:
    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.result_tokens = deal(self.rng, lognormal(870, 0.6, 20))
        # With its call, a reply then has about 200 tokens.
        self.reasoning_tokens = deal(self.rng, lognormal(160, 0.5, 20))
        self.question_tokens = deal(self.rng, lognormal(60, 1.0, 12))
        self.calls_in_turn = deal(self.rng, [2, 4, 6, 8, 10, 14])
        self.titles_in_turn = deal(self.rng, [1, 1, 1, 8])
        # The distribution has 70% under a second, and a mean of 17 s.
        self.tool_seconds = deal(self.rng, lognormal(0.21, 2.96, 100))
        # One in ten passes 21 minutes.
        self.human_seconds = deal(self.rng, lognormal(86, 2.09, 12))

    def text(self, tokens: float) -> str:
        return text(self.rng, round(tokens))

    def tool(self, name: str) -> Json:
        properties = {
            # The pattern is what ends a value, as random weights would not.
            "input": {"type": "string", "description": self.text(24), "pattern": "^[a-z][a-z ]{98}[a-z]$"},
            "limit": {"type": "integer", "description": self.text(24), "minimum": 1, "maximum": 2000},
        }
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": name, "description": self.text(DESCRIPTION_TOKENS), "parameters": schema}
        return {"type": "function", "function": function}
