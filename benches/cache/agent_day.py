"""Plays an agent's day on tiny random models, and checks what it cost beyond its new tokens.

The conversation grows to 120,000 tokens, with side requests, a tool change, a `kill -9` and two sub-agents. The run
fails unless 95% of the tokens that clients wait for are new, each of the last requests takes under 30 ms outside the
model, and every store keeps to its limit. docs/performance.md gives the method.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from agent import Agent, Exchange
from checkpoints import ATTENTION, CHAT_FORMAT, RECURRENT, Checkpoint
from launcher import Json, Ruminate
from workload import Workload

NEW_SHARE_TARGET = 0.95
OUTSIDE_MS_TARGET = 30
MODELS = {
    "plain": Checkpoint((ATTENTION, ATTENTION), hidden=64, inner=96, heads=1, kv_heads=1, head_width=32),
    # A snapshot is as large as the KV of 2,000 tokens, which is near the proportion in Qwen3.5-27B.
    "hybrid": Checkpoint(
        (ATTENTION, RECURRENT), hidden=64, inner=96, heads=1, kv_heads=1, head_width=32, state_heads=4
    ),
}
MODES = ("interleaved", "preserved")
LAST_REQUESTS = 10
REPEATS = 9
WORST_REQUESTS = 5
# Less than the sub-agents and the side requests take, so that pages are evicted in either mode.
SPARE_TOKENS = 16_384
SNAPSHOTS = 24
DISK_BYTES_PER_TOKEN = 400
PAGE_TOKENS = 64
MB = 1 << 20
# The fixed limits in docs/cache.md.
LEDGER_BYTES = 64 * MB
TOKENISER_BYTES = 32 * MB
DISK_BACKLOG_BYTES = 128 * MB


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def count_new_tokens(server: Ruminate, exchanges: list[Exchange]) -> list[int]:
    """What each request added to all that went before it. No count here depends on the cache or on a reply."""

    def tokenise(messages: list[Json], tools: list[Json]) -> list[int]:
        return server.post("/tokenize", {"messages": messages, "tools": tools, "cache_salt": "count"})["tokens"]

    def shared(first: list[int], second: list[int]) -> int:
        return len(os.path.commonprefix([first, second]))

    question = [{"role": "user", "content": "Hello"}]
    preamble = shared(tokenise(question, []), tokenise([{"role": "system", "content": "Hello"}], []))
    openings: list[list[int]] = []
    tools_before: dict[int, list[Json]] = {}
    counts = []
    for exchange in exchanges:
        messages = exchange.body["messages"]
        tools = exchange.body["tools"]
        known_tools = tools_before.get(id(exchange.conversation))
        tools_before[id(exchange.conversation)] = tools
        if known_tools is None:
            opening = tokenise(messages, tools)
            counts.append(len(opening) - max((shared(opening, other) for other in openings), default=0))
            openings.append(opening)
            continue
        count = len(tokenise(messages[-1:], [])) - preamble
        if added := [tool for tool in tools if tool not in known_tools]:
            count += len(tokenise(question, known_tools + added)) - len(tokenise(question, known_tools))
        counts.append(count)
    return counts


def report_tokens(agent: Agent) -> bool:
    exchanges = agent.exchanges
    new_tokens = count_new_tokens(agent.server, exchanges)
    # A request that waits for fewer tokens than it added makes up for no other.
    needless = [max(0, exchange.waited_tokens() - new) for exchange, new in zip(exchanges, new_tokens, strict=True)]
    waited = sum(exchange.waited_tokens() for exchange in exchanges)
    share = 1 - sum(needless) / waited
    is_met = share >= NEW_SHARE_TARGET
    print(f"  Clients waited for {waited:,} tokens, and {sum(needless):,} of them were not new.")
    print(f"  New tokens: {share:.1%}. The target of {NEW_SHARE_TARGET:.0%} is {verdict(is_met)}.")
    print(f"    request  {'of':9}  {'prompt':>7}  {'waited':>7}  {'new':>5}  {'cache_miss':17}  after")
    for index in sorted(range(len(exchanges)), key=lambda index: -needless[index])[:WORST_REQUESTS]:
        exchange = exchanges[index]
        cause = (exchange.reply.get("cache_miss") or {}).get("cause", "")
        print(
            f"    {index + 1:7}  {exchange.conversation.name:9}  {exchange.prompt_tokens():7,}"
            f"  {exchange.waited_tokens():7,}  {new_tokens[index]:5,}  {cause:17}  {'; '.join(exchange.events)}"
        )
    return is_met


def report_time(agent: Agent) -> bool:
    """The engine's walk of the cache is hidden in a request's prefill time, so repeats with one token measure it."""
    last = [exchange for exchange in agent.exchanges if exchange.conversation is agent.main][-LAST_REQUESTS:]
    repeats = []
    for _ in range(REPEATS):
        agent.server.pause()
        repeats.append(agent.send(agent.main, last[-1].body | {"max_tokens": 1}))
    # A repeat's one step is the model's work. The fastest figure for a step leaves the most to count.
    step_ms = min(exchange.token_ms() for exchange in last)
    walk_ms = max(0, median(repeat.engine_ms() for repeat in repeats) - step_ms)
    outside_ms = [exchange.wall_ms - exchange.engine_ms() + walk_ms for exchange in last]
    is_met = max(outside_ms) < OUTSIDE_MS_TARGET
    print(
        f"  Outside the model, in the last {len(last)} requests: median {median(outside_ms):.1f} ms,"
        f" worst {max(outside_ms):.1f} ms. The target of {OUTSIDE_MS_TARGET} ms is {verdict(is_met)}."
    )
    print(
        f"    That includes {walk_ms:.1f} ms in the engine. A repeat of the last request with one token took"
        f" {median(repeat.wall_ms for repeat in repeats):.1f} ms, of which the model's step was {step_ms:.1f}."
    )
    print(f"    It leaves out waits for a pre-warm's step, of {max(each.queue_ms for each in last):.1f} ms at most.")
    return is_met


def report_memory(agent: Agent, cache_tokens: int, disk_bytes: int, folder: Path, resident_at_start: int) -> bool:
    def peak(*names: str) -> float:
        return max(sum(sample[name] for name in names) for sample in agent.samples)

    agent.server.pause()
    file_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    # In these models a token's KV takes under 320 bytes, and a snapshot under half a megabyte.
    cache_bytes = 320 * cache_tokens + (SNAPSHOTS * MB // 2 if peak("snapshots") else 0)
    resident_limit = resident_at_start + cache_bytes + LEDGER_BYTES + TOKENISER_BYTES + DISK_BACKLOG_BYTES
    rows = [
        ("pages", peak('kv_pages{state="held"}', 'kv_pages{state="cached"}'), cache_tokens / PAGE_TOKENS),
        ("snapshots", peak("snapshots"), SNAPSHOTS),
        ("ledger, MB", peak("ledger_bytes") / MB, LEDGER_BYTES / MB),
        ("tokeniser's cache, MB", peak("tokenized_bytes") / MB, TOKENISER_BYTES / MB),
        ("disk, MB", peak("disk_bytes") / MB, disk_bytes / MB),
        ("its files at the end, MB", file_bytes / MB, disk_bytes / MB),
        ("resident, MB", peak("resident_bytes") / MB, resident_limit / MB),
    ]
    print(f"  {'Store':26}  {'peak':>7}  {'limit':>7}")
    for name, used, limit in rows:
        print(f"    {name:24}  {used:7.1f}  {limit:7.1f}  {verdict(used <= limit)}")
    last = agent.samples[-1]
    entered = sum(count for name, count in last.items() if name.startswith(("prefill_", "generated_", "disk_tokens")))
    has_evicted = entered > cache_tokens
    print(
        f"    Since the restart, {entered:,.0f} tokens entered a cache of {cache_tokens:,},"
        f" {last['disk_tokens_total']:,.0f} of them from disk.{'' if has_evicted else ' NOTHING HAD TO BE EVICTED.'}"
    )
    return has_evicted and all(used <= limit for _, used, limit in rows)


def play(args: argparse.Namespace, model: str, mode: str) -> bool:
    print(f"\n{model}, {mode}", flush=True)
    started = time.perf_counter()
    cache_tokens = args.depth // PAGE_TOKENS * PAGE_TOKENS + SPARE_TOKENS
    disk_bytes = DISK_BYTES_PER_TOKEN * cache_tokens
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "cache")
        flags: list[str | Path | int] = [MODELS[model].write(Path(scratch, model), positions=cache_tokens)]
        # A tiny model gains little from more threads, and they would compete with the client.
        flags += ["--device", "cpu", "--threads", 1, "--chat-template", CHAT_FORMAT]
        flags += ["--cache-tokens", cache_tokens, "--cache-dir", folder, "--cache-disk", f"{disk_bytes}B"]
        if MODELS[model].is_hybrid():
            flags += ["--cache-snapshots", SNAPSHOTS]
        with Ruminate(args.binary, *flags) as server:
            resident_at_start = server.peak_resident_bytes()
            agent = Agent(server, Workload(args.seed), mode == "interleaved", args.real_speed)
            agent.work(args.depth)
            turns = sum(message["role"] == "user" for message in agent.main.messages)
            print(
                f"  {len(agent.exchanges)} requests and {turns} turns reached {agent.main.prompt_tokens:,} tokens"
                f" in {time.perf_counter() - started:.0f} s. At that depth, pauses were {agent.speed_up():.0f} times"
                " shorter than real ones."
            )
            results = [
                report_time(agent),
                report_memory(agent, cache_tokens, disk_bytes, folder, resident_at_start),
                report_tokens(agent),
            ]
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of ruminate")
    parser.add_argument("--model", choices=MODELS, help="play only this model")
    parser.add_argument("--mode", choices=MODES, help="play only this mode")
    parser.add_argument("--depth", type=int, default=120_000, help="the prompt's tokens at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--real-speed",
        type=float,
        default=400,
        help="the tokens a second that the simulated machine prefills, which sets the length of the pauses",
    )
    args = parser.parse_args()
    if args.depth < 20_000 or args.real_speed <= 0:
        parser.error("--depth must be at least 20000, to have room for every event, and --real-speed above 0")
    models = [args.model] if args.model else list(MODELS)
    modes = [args.mode] if args.mode else list(MODES)
    results = [play(args, model, mode) for model in models for mode in modes]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
