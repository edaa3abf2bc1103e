"""Times a reply beside another client's pre-warm, against the same reply alone.

Each round ends a long turn in interleaved mode, times the reply, waits for the pre-warm to finish, and times the reply
again. The run fails if the median ratio is above 1.15, or if a pre-warm did not outlast the reply beside it.
"""

import argparse
import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from checkpoints import ATTENTION, CHAT_FORMAT, RECURRENT, Checkpoint, text
from launcher import CHAT, PREWARM_TOKENS, Json, Ruminate

TARGET = 1.15
REPLY_TOKENS = 250
# Each has over 200 MB of weights, so that a step is bound by memory as a real model's is.
RANDOM_MODELS = {
    "plain": Checkpoint((ATTENTION,) * 8, hidden=1024, inner=3584, heads=16, kv_heads=4, head_width=64),
    "hybrid": Checkpoint(
        (RECURRENT, RECURRENT, RECURRENT, ATTENTION) * 2,
        hidden=1024,
        inner=3584,
        heads=16,
        kv_heads=4,
        head_width=64,
        state_heads=8,
    ),
}


@dataclass
class Round:
    alone_seconds: float
    beside_seconds: float
    prewarmed_beside: int
    prewarmed_after: int
    was_pending: bool

    def ratio(self) -> float:
        return self.beside_seconds / self.alone_seconds


def end_a_turn(server: Ruminate, rng: random.Random, tokens: int) -> None:
    """The tool's result follows reasoning that the next user message will clear, so all of it is pre-warmed."""
    call = {"id": "call", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    body: Json = {
        "messages": [
            {"role": "user", "content": text(rng, 12)},
            {"role": "assistant", "reasoning_content": text(rng, 12), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call", "content": text(rng, tokens)},
        ],
        "clear_thinking": True,
        # Random weights need help to finish a reply.
        "thinking_budget": 4,
        "guided_choice": ["Done."],
        "seed": rng.getrandbits(32),
    }
    server.post(CHAT, body)


def reply_seconds(server: Ruminate, tokens: int) -> float:
    body = {"prompt": "Go on.", "max_tokens": tokens, "ignore_eos": True, "seed": 0}
    reply, seconds = server.timed("/v1/completions", body)
    assert json.loads(reply)["usage"]["completion_tokens"] == tokens, reply
    return seconds


def play_round(server: Ruminate, rng: random.Random, turn_tokens: int) -> Round:
    end_a_turn(server, rng, turn_tokens)
    before = server.metrics()
    beside_seconds = reply_seconds(server, REPLY_TOKENS)
    at_end = server.metrics()
    server.pause()
    prewarmed_after = int(server.metrics()[PREWARM_TOKENS] - at_end[PREWARM_TOKENS])
    return Round(
        alone_seconds=reply_seconds(server, REPLY_TOKENS),
        beside_seconds=beside_seconds,
        prewarmed_beside=int(at_end[PREWARM_TOKENS] - before[PREWARM_TOKENS]),
        prewarmed_after=prewarmed_after,
        # The gauge also counts a reply that has just ended, so tokens must follow too.
        was_pending=at_end["prewarms_pending"] > 0 and prewarmed_after > 0,
    )


def measure(args: argparse.Namespace, model: str) -> bool:
    print(f"\n{model}\n  round  alone, s  beside, s  ratio  pre-warmed beside  and after  pending at the end")
    rng = random.Random(0)
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        flags: list[str | Path] = [model]
        if model in RANDOM_MODELS:
            path = RANDOM_MODELS[model].write(Path(folder, model), positions=2 * args.turn_tokens)
            flags = [path, "--chat-template", CHAT_FORMAT]
        # Random weights repeat themselves, and drafts would then shorten some replies and not others.
        with Ruminate(args.binary, *flags, "--draft", "off") as server:
            reply_seconds(server, 16)
            for number in range(1, args.rounds + 1):
                played = play_round(server, rng, args.turn_tokens)
                rounds.append(played)
                print(
                    f"  {number:5}  {played.alone_seconds:8.2f}  {played.beside_seconds:9.2f}  {played.ratio():5.2f}"
                    f"  {played.prewarmed_beside:17}  {played.prewarmed_after:9}"
                    f"  {'yes' if played.was_pending else 'NO':>18}",
                    flush=True,
                )
    return summarise(rounds)


def summarise(rounds: list[Round]) -> bool:
    ratios = [played.ratio() for played in rounds]
    print(
        f"  median {median(played.alone_seconds for played in rounds):8.2f}"
        f"  {median(played.beside_seconds for played in rounds):9.2f}  {median(ratios):5.2f}"
        f"  {median(played.prewarmed_beside for played in rounds):17.0f}"
    )
    is_fast = median(ratios) <= TARGET
    verdict = "met" if is_fast else "MISSED"
    print(f"  The ratios run from {min(ratios):.2f} to {max(ratios):.2f}. The target of {TARGET} is {verdict}.")
    is_valid = all(played.was_pending for played in rounds)
    if not is_valid:
        print("  A pre-warm ended before the reply did, so the ratio is too low; raise --turn-tokens.")
    return is_fast and is_valid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of ruminate")
    parser.add_argument(
        "models", nargs="*", default=list(RANDOM_MODELS), help="paths, or `plain` and `hybrid` for random weights"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--turn-tokens", type=int, default=600, help="the length of the turn that is pre-warmed")
    args = parser.parse_args()
    results = [measure(args, model) for model in args.models]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
