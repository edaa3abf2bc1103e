"""Plays conversations with tools, and judges every reply."""

import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .protocols import Call, ChatCompletions, Client, Messages, Reply, Responses
from .scenes import SCENES, SYSTEM, TOOLS, result
from .servers import Json, Server, Setup

PROTOCOLS: list[type[Client]] = [ChatCompletions, Responses, Messages]
MODES = {"interleaved": True, "preserved": False}
MAX_TOOL_ROUNDS = 3
MARKUP = re.compile(r"</?(think|tool_call|minimax:tool_call|arg_key|arg_value|invoke|function|parameter)\b|<\|\w+\|>")
CALL = re.compile(r"<tool_call>|<invoke ")
SENTINEL = "SENTINEL"


@dataclass
class Exchange:
    reply: Reply
    # Tokens that were computed beyond those of the new messages. The first request has no history to judge by.
    needless: int | None
    follows_user: bool


def request_settings(setup: Setup, clear_thinking: bool) -> Json:
    max_tokens = setup.thinking_budget + setup.answer_tokens
    sampling = {"temperature": 0.6, "top_p": 0.95, "seed": 1, "max_tokens": max_tokens}
    return sampling | {"clear_thinking": clear_thinking, "thinking_budget": setup.thinking_budget}


def count_new_tokens(tokenizer: Server, last: Reply, messages: list[Json]) -> int:
    """The tokens that close a reply, show these messages and open the next reply. No cache can have them."""

    def tokens_after(reply: Reply, following: list[Json]) -> int:
        history = [{"role": "user", "content": "?"}, reply.as_message(), *following]
        body = {"messages": history, "tools": TOOLS, "add_generation_prompt": bool(following)}
        _, tail = tokenizer.post("/tokenize", body)["prompt"].split(SENTINEL)
        return tokenizer.post("/tokenize", {"prompt": tail})["count"] if tail else 0

    answer = Reply(content=SENTINEL)
    if not last.content and not last.calls:
        # The reply ended in its reasoning, so the closing tag is new too.
        return tokenizer.post("/tokenize", {"prompt": "</think>"})["count"] + tokens_after(answer, messages)
    if messages[0]["role"] == "user":
        return tokens_after(answer, messages)
    call = Reply(calls=[Call("call", "get_weather", f'{{"city": "{SENTINEL}"}}')])
    return tokens_after(answer, []) + tokens_after(call, messages) - tokens_after(call, [])


def play(client: Client, scene: list[str], tokenizer: Server) -> Iterator[Exchange]:
    last = None
    for text in scene:
        client.say(text)
        new = [{"role": "user", "content": text}]
        for tool_round in range(MAX_TOOL_ROUNDS):
            reply = client.ask()
            needless = max(0, reply.computed - count_new_tokens(tokenizer, last, new)) if last else None
            last = reply
            yield Exchange(reply, needless, follows_user=tool_round == 0)
            if not reply.calls:
                break
            results = [(call, result(call.name, call.arguments)) for call in reply.calls]
            client.answer(results)
            new = [{"role": "tool", "tool_call_id": call.id, "content": output} for call, output in results]
        else:
            # The model goes in circles, and the user gives up.
            return


def as_sampled(client: Client, messages: list[Json]) -> list[int]:
    """The tokens of the last message, as ruminate replays them for this client."""
    return last_message_tokens(client.server, messages, client.settings.get("cache_salt", ""))


def last_message_tokens(server: Server, messages: list[Json], salt: str) -> list[int]:
    body = {"tools": TOOLS, "clear_thinking": False, "cache_salt": salt}
    prompt = server.post("/tokenize", body | {"messages": messages[:-1]})["tokens"]
    whole = server.post("/tokenize", body | {"messages": messages, "add_generation_prompt": False})["tokens"]
    return whole[len(prompt) :]


def survives_rendering(client: Client, messages: list[Json]) -> bool:
    """Whether the last reply, rendered and tokenised again, gives the tokens that were sampled."""
    # Another salt has no replies to replay.
    return as_sampled(client, messages) == last_message_tokens(client.server, messages, uuid.uuid4().hex)


def faults(exchange: Exchange, sampled_text: str) -> Iterator[str]:
    reply = exchange.reply
    if MARKUP.search(reply.content):
        yield f"markup in the answer {reply.content!r}"
    made = len(CALL.findall(sampled_text.rpartition("</think>")[2]))
    if made != len(reply.calls):
        yield f"{len(reply.calls)} calls came back from {sampled_text!r}"
    if exchange.needless:
        yield f"{exchange.needless} tokens were computed needlessly"


def judge(client: Client, scene: list[str], label: str) -> Iterator[list[str]]:
    """The faults of each reply, and then those of the whole conversation."""
    server = client.server
    turns = iter(scene)
    # The history as chat messages, whatever the protocol, as `/tokenize` takes those.
    messages: list[Json] = [{"role": "system", "content": SYSTEM}]
    replies = []
    changed = 0
    for exchange in play(client, scene, server):
        reply = exchange.reply
        replies.append(reply)
        if exchange.follows_user:
            messages.append({"role": "user", "content": next(turns)})
        messages.append(reply.as_message())
        sampled_text = server.post("/detokenize", {"tokens": as_sampled(client, messages)})["prompt"]
        changed += not survives_rendering(client, messages)
        print(f"{label}: computed {reply.computed}, then wrote {sampled_text!r}", flush=True)
        yield [f"{label}: {fault}" for fault in faults(exchange, sampled_text)]
        for call in reply.calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result(call.name, call.arguments)})
    calls = sum(len(reply.calls) for reply in replies)
    thoughts = sum(bool(reply.reasoning.strip()) for reply in replies)
    print(f"{label}: {len(replies)} replies, {thoughts} with reasoning, {calls} calls, {changed} that need replay")
    counts = {"a call": calls, "reasoning": thoughts}
    yield [f"{label}: no reply had {what}, so that was not checked" for what, count in counts.items() if not count]


def in_lockstep(server: Server, conversations: list[Iterator[list[str]]]) -> Iterator[str]:
    """Plays the conversations at once, as a batch decodes faster. They pause together, to let pre-warming end."""
    with ThreadPoolExecutor(len(conversations)) as pool:
        while True:
            steps = list(pool.map(lambda conversation: next(conversation, None), conversations))
            if all(step is None for step in steps):
                return
            yield from (fault for step in steps for fault in step or [])
            server.wait_until_idle()


def check(setup: Setup) -> Iterator[str]:
    with setup.ruminate() as server:
        conversations = []
        for protocol, scene in zip(PROTOCOLS, SCENES, strict=False):
            for mode, clear_thinking in MODES.items():
                label = f"{protocol.__name__}, {mode}"
                # Each conversation has its own salt, so that none finds tokens that another computed.
                client = protocol(server, request_settings(setup, clear_thinking) | {"cache_salt": label})
                conversations.append(judge(client, scene, label))
        yield from in_lockstep(server, conversations)
