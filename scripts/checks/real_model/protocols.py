"""A client for each chat protocol. Each keeps its history in that protocol's own shape, as real clients do."""

import json
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from .scenes import SYSTEM, TOOLS
from .servers import Json, Server


@dataclass
class Call:
    id: str
    name: str
    arguments: str


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    # Tokens of the prompt that were not cached.
    computed: int = 0
    # Only a streamed reply is timed.
    first_token_seconds: float = 0

    def as_message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        for call in self.calls:
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class Client(ABC):
    def __init__(self, server: Server, settings: Json) -> None:
        self.server = server
        self.settings = settings
        self.history: list[Json] = []

    def say(self, text: str) -> None:
        self.history.append({"role": "user", "content": text})

    @abstractmethod
    def answer(self, results: list[tuple[Call, str]]) -> None:
        """Adds the results of the last reply's calls to the history."""

    @abstractmethod
    def ask(self) -> Reply:
        """Sends the history, and adds the reply to it."""


class ChatCompletions(Client):
    def body(self) -> Json:
        return self.settings | {"messages": [{"role": "system", "content": SYSTEM}, *self.history], "tools": TOOLS}

    def answer(self, results: list[tuple[Call, str]]) -> None:
        self.history += [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in results]

    def ask(self) -> Reply:
        reply = Reply()
        started = time.perf_counter()
        body = self.body() | {"stream_options": {"include_usage": True}}
        for chunk in self.server.stream("/v1/chat/completions", body):
            if "error" in chunk:
                raise OSError(chunk["error"])
            if usage := chunk.get("usage"):
                reply.computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
            reply.reasoning += delta.get("reasoning_content") or ""
            reply.content += delta.get("content") or ""
            for part in delta.get("tool_calls", []):
                if part.get("id"):
                    reply.calls.append(Call(part["id"], part["function"]["name"], ""))
                reply.calls[-1].arguments += part["function"].get("arguments", "")
            if not reply.first_token_seconds and (reply.reasoning or reply.content or reply.calls):
                reply.first_token_seconds = time.perf_counter() - started
        self.history.append(reply.as_message())
        return reply


class Responses(Client):
    def answer(self, results: list[tuple[Call, str]]) -> None:
        self.history += [{"type": "function_call_output", "call_id": call.id, "output": text} for call, text in results]

    def ask(self) -> Reply:
        body = self.settings | {"instructions": SYSTEM, "input": self.history, "store": False}
        body["tools"] = [{"type": "function", **tool["function"]} for tool in TOOLS]
        body["max_output_tokens"] = body.pop("max_tokens")
        response = self.server.post("/v1/responses", body)
        usage = response["usage"]
        reply = Reply(computed=usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"])
        for item in response["output"]:
            text = "".join(part["text"] for part in item.get("content", []))
            if item["type"] == "reasoning":
                reply.reasoning += text
            elif item["type"] == "message":
                reply.content += text
            else:
                reply.calls.append(Call(item["call_id"], item["name"], item["arguments"]))
        self.history += response["output"]
        return reply


class Messages(Client):
    def answer(self, results: list[tuple[Call, str]]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in results]
        self.history.append({"role": "user", "content": blocks})

    def ask(self) -> Reply:
        body = self.settings | {"system": SYSTEM, "messages": self.history, "thinking": {"type": "adaptive"}}
        body["tools"] = [
            {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
            for function in (tool["function"] for tool in TOOLS)
        ]
        response = self.server.post("/v1/messages", body)
        reply = Reply(computed=response["usage"]["input_tokens"])
        for block in response["content"]:
            reply.reasoning += block.get("thinking", "")
            reply.content += block.get("text", "")
            if block["type"] == "tool_use":
                reply.calls.append(Call(block["id"], block["name"], json.dumps(block["input"])))
        self.history.append({"role": "assistant", "content": response["content"]})
        return reply
