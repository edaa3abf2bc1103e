"""Each real client plays the secret-number dialogue and a tool loop, returning replies as its users would."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from collections import namedtuple
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest
import zai
from anthropic.types import beta

WEATHER = {
    "name": "get_weather",
    "description": "Weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
Reply = namedtuple("Reply", "reasoning text calls cached total")


class Client:
    def __init__(self, url, streams, clear, tools):
        self.url = url
        self.streams = streams
        self.clear = clear
        self.tools = tools
        self.history = []

    def say(self, text):
        self.history.append({"role": "user", "content": text})
        return self.send()


class Chat(Client):
    def send(self):
        completions = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none").chat.completions
        request = {"model": "demo", "messages": self.history, "extra_body": {"clear_thinking": self.clear}}
        if self.tools:
            request["tools"] = [{"type": "function", "function": tool} for tool in self.tools]
        if self.streams:
            with completions.stream(**request, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = completions.create(**request)
        self.history.append(reply.choices[0].message)
        return self.reply(reply.choices[0].message.model_dump(), reply.usage)

    def reply(self, message, usage):
        calls = [(call["id"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"] or []]
        cached = usage.prompt_tokens_details.cached_tokens
        return Reply(message["reasoning_content"], message["content"], calls, cached, usage.total_tokens)

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": call, "content": text} for call, text in results]
        return self.send()


class Zai(Chat):
    def send(self):
        reply = zai.ZaiClient(base_url=f"{self.url}/v1", api_key="none").chat.completions.create(
            model="demo",
            messages=self.history,
            tools=[{"type": "function", "function": tool} for tool in self.tools],
            thinking={"type": "enabled", "clear_thinking": self.clear},
            temperature=0,
            stream=self.streams,
        )
        if self.streams:
            message = {"role": "assistant", "reasoning_content": "", "content": "", "tool_calls": []}
            for chunk in reply:
                delta = chunk.choices[0].delta
                usage = chunk.usage
                message["reasoning_content"] += delta.reasoning_content or ""
                message["content"] += delta.content or ""
                for call in delta.tool_calls or []:
                    if call.id:
                        function = {"name": call.function.name, "arguments": ""}
                        message["tool_calls"].append({"id": call.id, "type": "function", "function": function})
                    message["tool_calls"][call.index]["function"]["arguments"] += call.function.arguments
        else:
            message = reply.choices[0].message.model_dump()
            usage = reply.usage
        self.history.append(message)
        return self.reply(message, usage)


class Responses(Client):
    def send(self):
        responses = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", _strict_response_validation=True).responses
        tools = [{"type": "function", **tool} for tool in self.tools]
        request = {"model": "demo", "input": self.history, "tools": tools, "extra_body": {"clear_thinking": self.clear}}
        if self.streams:
            with responses.stream(**request) as stream:
                reply = stream.get_final_response()
        else:
            reply = responses.create(**request)
        self.history += reply.output
        calls = [(item.call_id, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"]
        cached = reply.usage.input_tokens_details.cached_tokens
        return Reply(reply.output[0].content[0].text, reply.output_text, calls, cached, reply.usage.total_tokens)

    def answer(self, results):
        self.history += [{"type": "function_call_output", "call_id": call, "output": text} for call, text in results]
        return self.send()


class Anthropic(Client):
    def send(self):
        messages = anthropic.Anthropic(base_url=self.url, api_key="none", _strict_response_validation=True).messages
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in self.tools
        ]
        request = {
            "model": "demo",
            "messages": self.history,
            "tools": tools,
            "extra_body": {"clear_thinking": self.clear},
        }
        request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        counted = messages.count_tokens(**request).input_tokens
        if self.streams:
            with messages.stream(**request, max_tokens=2048) as stream:
                reply = stream.get_final_message()
        else:
            reply = messages.create(**request, max_tokens=2048)
        self.history.append({"role": "assistant", "content": reply.content})
        calls = [(block.id, block.input) for block in reply.content if block.type == "tool_use"]
        text = "".join(block.text for block in reply.content if block.type == "text")
        cached = reply.usage.cache_read_input_tokens
        assert (reply.stop_reason, counted) == ("tool_use" if calls else "end_turn", cached + reply.usage.input_tokens)
        return Reply(reply.content[0].thinking, text, calls, cached, counted + reply.usage.output_tokens)

    def answer(self, results):
        return self.say([{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in results])


def prewarmed(url):
    """Waits for the engine to rest, and returns how many tokens it has pre-warmed."""
    while True:
        metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
        if "\nruminate_requests_running 0\n" in metrics and "\nruminate_prewarms_pending 0\n" in metrics:
            return int(re.search(r'kind="prewarm"} (\d+)', metrics)[1])
        time.sleep(0.005)


@pytest.mark.parametrize("clear", [False, True])
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", [Chat, Responses, Anthropic, Zai])
class TestDialogues:
    def test_the_secret_is_recalled_only_if_thinking_is_preserved(self, url, kind, streams, clear):
        client = kind(url, streams, clear, tools=[])
        picked = client.say("Pick a secret number.")
        (secret,) = re.findall(r"\d \d \d \d", picked.reasoning)
        ahead = prewarmed(url)
        recalled = client.say("What was the secret?")
        assert recalled.text == ("I do not remember." if clear else f"It was {secret}.")
        assert recalled.cached > ahead > 0 if clear else recalled.cached == picked.total - 1

    def test_a_tool_loop_goes_on_from_the_cache(self, url, kind, streams, clear):
        client = kind(url, streams, clear, tools=[WEATHER])
        asked = client.say("What is the weather in Oslo and Lima?")
        (first, oslo), (second, lima) = asked.calls
        assert (oslo, lima, first != second) == ({"city": "Oslo"}, {"city": "Lima"}, True)
        answered = client.answer([(first, "snowy"), (second, "sunny")])
        assert (answered.text, answered.cached) == ("It is snowy in Oslo and sunny in Lima.", asked.total - 1)


@pytest.mark.parametrize("kind", [Chat, Responses, Anthropic, Zai])
def test_a_stream_that_begins_before_its_model_is_loaded(start, tmp_path, kind):
    url = start("--idle-unload", "0.05", "--keep-alive", "0.001", "--cache-dir", tmp_path).url
    client = kind(url, streams=True, clear=False, tools=[])
    picked = client.say("Pick a secret number.")
    deadline = time.monotonic() + 60
    while json.load(urllib.request.urlopen(f"{url}/status"))["is_loaded"]:
        assert time.monotonic() < deadline
    recalled = client.say("What was the secret?")
    assert recalled.text == picked.reasoning.strip().replace("The secret is", "It was")
    assert recalled.cached == picked.total - 1


def typed(kind, value):
    """The value, once it has met one of the SDK's types for a request."""
    assert pydantic.TypeAdapter(kind).validate_python(value, extra="forbid")
    return value


def test_anthropics_changes_keep_the_cache(url):
    client = Anthropic(url, streams=False, clear=True, tools=[WEATHER])
    asked = client.say("What is the weather in Oslo?")
    result = {"type": "tool_result", "tool_use_id": asked.calls[0][0], "content": "snowy"}
    clock = {"type": "tool_definition", "definition": {"name": "get_time", "input_schema": {"type": "object"}}}
    weather = {"type": "tool_reference", "name": "get_weather"}
    blocks = [
        typed(beta.BetaRequestToolAdditionBlockParam, {"type": "tool_addition", "tool": clock}),
        typed(beta.BetaRequestToolRemovalBlockParam, {"type": "tool_removal", "tool": weather}),
    ]
    change = {"role": "system", "content": blocks, "clear_at": "next_user_message", "output_config": {"effort": "low"}}
    reply = anthropic.Anthropic(base_url=url, api_key="none", _strict_response_validation=True).beta.messages.create(
        model="demo",
        messages=[*client.history, {"role": "user", "content": [result]}, typed(beta.BetaSystemMessageParam, change)],
        tools=[{"name": "get_weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}],
        tool_choice={"type": "tool", "name": "get_time"},
        max_tokens=200,
        extra_body={"thinking_budget": 8},
    )
    assert (reply.content[-1].name, reply.usage.cache_read_input_tokens) == ("get_time", asked.total - 1)
    assert "warnings" not in reply.model_extra


def test_openais_changes_keep_the_cache(url):
    client = Responses(url, streams=False, clear=True, tools=[WEATHER])
    asked = client.say("What is the weather in Oslo?")
    clock = {"type": "function", "name": "get_time", "parameters": {"type": "object"}, "strict": False}
    tools = {"remove": [{"type": "function", "name": "get_weather"}]}
    items = [
        {"type": "function_call_output", "call_id": asked.calls[0][0], "output": "snowy"},
        {"type": "additional_tools", "role": "developer", "tools": [clock]},
        {"type": "configuration_update", "tools": tools, "reasoning": {"effort": "none"}},
    ]
    client.history += [typed(openai.types.responses.ResponseInputItemParam, item) for item in items]
    reply = openai.OpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True).responses.create(
        model="demo",
        input=client.history,
        tools=[{"type": "function", **WEATHER}],
        tool_choice="required",
        max_output_tokens=200,
    )
    assert (reply.output[0].name, reply.usage.input_tokens_details.cached_tokens) == ("get_time", asked.total - 1)
    assert "warnings" not in reply.model_extra


def test_errors_reach_the_clients_as_their_own_types(start):
    url = start("--api-key", "sesame", "--ctx", "8").url
    messages = [{"role": "user", "content": "Say tiger twice."}]
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=url, api_key="wrong").messages.create(model="m", messages=messages, max_tokens=9)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic.Anthropic(base_url=url, api_key="sesame").messages.create(model="m", messages=messages, max_tokens=9)
    with pytest.raises(openai.BadRequestError) as refused:
        openai.OpenAI(base_url=f"{url}/v1", api_key="sesame").chat.completions.create(model="m", messages=messages)
    assert refused.value.code == "context_length_exceeded"


def test_the_manuals_example_prints_what_it_says(url):
    manual = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    assert "http://127.0.0.1:8080" in example
    printed = subprocess.check_output([sys.executable, "-c", example.replace("http://127.0.0.1:8080", url)], text=True)
    assert printed.splitlines() == re.findall(r"^# (.*)", example, re.M)
