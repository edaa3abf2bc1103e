"""Plays the same scenes on ruminate and on llama.cpp in turn, and reports what a user waits for."""

from collections.abc import Iterator
from statistics import median

from .conversations import MODES, Exchange, play, request_settings, survives_rendering
from .protocols import ChatCompletions
from .scenes import SCENES
from .servers import Setup


class ClearingClient(ChatCompletions):
    """Clears finished turns' reasoning itself, for a server whose template has no flag for that."""

    def say(self, text: str) -> None:
        if self.settings["clear_thinking"]:
            for message in self.history:
                message.pop("reasoning_content", None)
        super().say(text)


def report(label: str, exchanges: list[Exchange]) -> None:
    later = [exchange for exchange in exchanges if exchange.needless is not None]
    needless = sum(exchange.needless or 0 for exchange in later)
    computed = sum(exchange.reply.computed for exchange in later)
    calls = sum(len(exchange.reply.calls) for exchange in exchanges)
    print(f"{label}: {len(later)} requests on a history, {calls} calls; {needless} of {computed} tokens were needless")
    for follows_user, after in [(True, "a user's message"), (False, "a tool's result")]:
        seconds = [exchange.reply.first_token_seconds for exchange in later if exchange.follows_user == follows_user]
        if seconds:
            print(
                f"  first token after {after}: median {median(seconds):.2f} s, worst {max(seconds):.2f} s", flush=True
            )


def run(setup: Setup) -> Iterator[str]:
    if not setup.is_gguf():
        yield "the race needs a GGUF file, which both servers can load"
        return
    with setup.ruminate() as ours, setup.llama_cpp("--reasoning-budget", str(setup.thinking_budget)) as peer:
        for mode, clear_thinking in MODES.items():
            our_exchanges = []
            peer_exchanges: list[Exchange] = []
            pauses = []
            changed = 0
            for scene in SCENES:
                client = ChatCompletions(ours, request_settings(setup, clear_thinking) | {"cache_salt": mode})
                for exchange in play(client, scene, ours):
                    our_exchanges.append(exchange)
                    pauses.append(ours.wait_until_idle())
                    changed += not survives_rendering(client, client.body()["messages"])
                peer_exchanges += play(ClearingClient(peer, request_settings(setup, clear_thinking)), scene, ours)
            report(f"ruminate, {mode}", our_exchanges)
            print(f"  the longest pre-warm took {max(pauses):.2f} s")
            print(f"  {changed} of {len(our_exchanges)} replies do not survive being rendered and tokenised again")
            report(f"llama.cpp, {mode}", peer_exchanges)
