#!/usr/bin/env python3
"""Counts how often a model calls a tool rightly, by where the prompt defines that tool.

    ruminate serve HuggingFaceTB/SmolLM3-3B --quantize q4_k &
    scripts/checks/check_appended_tools.py

Each question is asked once for each place, greedily and with thinking off. A reply is right if its first call names
the tool, and its argument has the value that the question gives.
"""

import argparse
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

PLACES = {
    "head": "in the list at the start of the prompt",
    "before": "appended before the question",
    "after": "appended after the question",
    "only": "appended before the question, where the conversation had no tools",
}
PHRASINGS = ["{}.", "Please {}.", "Can you {}?", "I need you to {}, thanks."]
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
GREETING = {"role": "user", "content": "Hello."}
ANSWER = {"role": "assistant", "content": "Hello! How can I help?"}


@dataclass
class Task:
    name: str
    description: str
    key: str
    request: str
    values: list[str]


TASKS = [
    Task("get_weather", "Current weather in a city", "city", "tell me the weather in {}", ["Oslo", "Lima"]),
    Task("track_parcel", "Where a parcel is now", "code", "find out where parcel {} is", ["PK77", "ZX19"]),
    Task("stock_price", "Latest price of a stock", "ticker", "check what {} trades at", ["AAPL", "NVDA"]),
    Task("delete_file", "Delete a file", "path", "get rid of {}", ["old.log", "notes.txt"]),
    Task("run_tests", "Run a module's tests", "module", "see if the {} tests pass", ["parser", "billing"]),
    Task("close_ticket", "Close a support ticket", "id", "mark ticket {} as done", ["T-482", "T-90"]),
]


def tool(name: str, description: str, key: str) -> Json:
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


OTHER_TOOLS = [tool("read_file", "Read a file", "path"), tool("search_web", "Search the web", "query")]


def conversation(place: str, task: Task, text: str) -> Json:
    wanted = tool(task.name, task.description, task.key)
    block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": wanted}}
    addition = {"role": "system", "content": [block]}
    question = {"role": "user", "content": text}
    if place == "head":
        return {"tools": [*OTHER_TOOLS, wanted], "messages": [SYSTEM, GREETING, ANSWER, question]}
    if place == "after":
        return {"tools": OTHER_TOOLS, "messages": [SYSTEM, GREETING, ANSWER, question, addition]}
    tools = OTHER_TOOLS if place == "before" else []
    return {"tools": tools, "messages": [SYSTEM, GREETING, ANSWER, addition, question]}


def is_right(url: str, place: str, task: Task, value: str, phrasing: str) -> bool:
    text = phrasing.format(task.request.format(value))
    text = text[0].upper() + text[1:]
    settings = {"temperature": 0, "enable_thinking": False, "max_tokens": 48, "parallel_tool_calls": False}
    body = json.dumps(conversation(place, task, text) | settings).encode()
    with urllib.request.urlopen(f"{url}/v1/chat/completions", body) as response:
        message = json.load(response)["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    if calls and calls[0]["name"] == task.name and json.loads(calls[0]["arguments"]).get(task.key) == value:
        return True
    print(f"  wrong, {place}: {text!r} -> {calls or message['content']!r}", flush=True)
    return False


def count_right(url: str, place: str) -> str:
    trials = [(task, value, phrasing) for task in TASKS for value in task.values for phrasing in PHRASINGS]
    with ThreadPoolExecutor(16) as pool:
        right = sum(pool.map(lambda trial: is_right(url, place, *trial), trials))
    return f"{right} of {len(trials)} right with the tool {PLACES[place]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--places", nargs="+", choices=PLACES, default=list(PLACES))
    arguments = parser.parse_args()
    for place in arguments.places:
        print(count_right(arguments.url, place), flush=True)


if __name__ == "__main__":
    main()
