"""Plays five turns with tools in each mode, as a new user would: no request names a setting but the mode."""

import tempfile
from collections.abc import Iterator

from .conversations import MARKUP, MODES, Exchange, in_lockstep, play
from .protocols import ChatCompletions
from .scenes import SCENES
from .servers import Setup, start_server

LAST_TURN = "Sum that up in one sentence."


def faults(exchange: Exchange) -> Iterator[str]:
    reply = exchange.reply
    if not reply.reasoning.strip():
        yield "it did not think"
    if not reply.content.strip() and not reply.calls:
        yield "it gave no answer"
    if MARKUP.search(reply.content):
        yield f"markup in the answer {reply.content!r}"
    if exchange.needless:
        yield f"{exchange.needless} tokens were computed needlessly"


def judge(client: ChatCompletions, scene: list[str], mode: str) -> Iterator[list[str]]:
    """The faults of each reply, and then those of the whole conversation."""
    turn = 0
    calls = 0
    for exchange in play(client, scene, client.server):
        reply = exchange.reply
        turn += exchange.follows_user
        calls += len(reply.calls)
        label = f"{mode}, turn {turn}"
        cost = f"computed {reply.computed}" + ("" if exchange.needless is None else f" ({exchange.needless} needless)")
        outcome = ", ".join(call.name + call.arguments for call in reply.calls) or repr(reply.content[:60])
        print(f"{label}: {cost}, thought {len(reply.reasoning.split())} words, then {outcome}", flush=True)
        yield [f"{label}: {fault}" for fault in faults(exchange)]
    if not calls:
        yield [f"{mode}: no reply had a call, so no tool loop was checked"]
    if turn < len(scene):
        yield [f"{mode}: the model went on calling in turn {turn}"]


def check(setup: Setup) -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server([setup.binary, "serve", setup.model, *setup.flags, "--cache-dir", folder]) as server,
    ):
        # Another scene for each mode, so that neither finds the other's turns in the cache.
        conversations = [
            judge(ChatCompletions(server, {"clear_thinking": clears}), [*scene, LAST_TURN], mode)
            for (mode, clears), scene in zip(MODES.items(), SCENES, strict=False)
        ]
        yield from in_lockstep(server, conversations)
