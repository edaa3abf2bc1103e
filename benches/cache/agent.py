"""A coding agent that talks to a server for a day, and records each request."""

import json
from dataclasses import dataclass, field
from statistics import median

from checkpoints import WORD_IDS
from launcher import CHAT, Json, Ruminate
from workload import SYSTEM_TOKENS, TOOL_NAMES, Workload

# Random weights then reason in words, until the budget or a grammar makes them write something else.
WORDS_ONLY = {str(token): 30 for token in WORD_IDS.values()}
SUB_AGENT_CALLS = 8
# When each event happens, as a share of the final depth.
TOOL_CHANGE_AT = 0.3
KILL_AT = 0.5
SUB_AGENTS_AT = (0.6, 0.8)


@dataclass
class Conversation:
    name: str
    messages: list[Json]
    tools: list[Json]
    prompt_tokens: int = 0
    # What has happened since the last request.
    events: list[str] = field(default_factory=list)


@dataclass
class Exchange:
    conversation: Conversation
    events: list[str]
    body: Json
    reply: Json
    wall_ms: float
    queue_ms: float

    def prompt_tokens(self) -> int:
        return self.reply["usage"]["prompt_tokens"]

    def waited_tokens(self) -> int:
        return self.prompt_tokens() - self.reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def token_ms(self) -> float:
        return self.reply["timings"]["predicted_ms"] / self.reply["timings"]["predicted_n"]

    def engine_ms(self) -> float:
        return self.queue_ms + self.reply["timings"]["prompt_ms"] + self.reply["timings"]["predicted_ms"]


class Agent:
    def __init__(self, server: Ruminate, workload: Workload, clear_thinking: bool, real_speed: float) -> None:
        self.server = server
        self.workload = workload
        self.clear_thinking = clear_thinking
        self.real_speed = real_speed
        self.exchanges: list[Exchange] = []
        # The metrics after each request, with the peak of resident memory.
        self.samples: list[dict[str, float]] = []
        self.prefill_speeds: list[float] = []
        tools = [workload.tool(name) for name in TOOL_NAMES]
        self.main = Conversation("main", [self.message("system", SYSTEM_TOKENS)], tools)
        self.sub_agent_system = self.message("system", SYSTEM_TOKENS / 2)
        self.sub_agent_tools = tools[:8]
        self.title_system = self.message("system", 400)

    def message(self, role: str, tokens: float) -> Json:
        return {"role": role, "content": self.workload.text(tokens)}

    def work(self, depth: int) -> None:
        """Plays turns until a prompt has `depth` tokens."""
        main = self.main
        has_changed_tools = False
        interruptions = [(KILL_AT, self.crash), *((share, self.delegate) for share in SUB_AGENTS_AT)]
        while True:
            if not has_changed_tools and main.prompt_tokens >= TOOL_CHANGE_AT * depth:
                self.change_tools()
                has_changed_tools = True
            main.messages.append(self.message("user", next(self.workload.question_tokens)))
            for step in range(next(self.workload.calls_in_turn)):
                self.call_tool(main)
                if main.prompt_tokens >= depth:
                    return
                if step == 0:
                    self.ask_for_titles()
                if interruptions and main.prompt_tokens >= interruptions[0][0] * depth:
                    interruptions.pop(0)[1]()
            self.answer(main, words=40)
            if main.prompt_tokens >= depth:
                return
            seconds = next(self.workload.human_seconds)
            is_idle = self.pause(seconds)
            main.events.append(f"a user's pause of {seconds:.0f} s{'' if is_idle else ', with a pre-warm pending'}")

    def change_tools(self) -> None:
        self.main.tools = [*self.main.tools[:2], *self.main.tools[3:], self.workload.tool("search_issues")]
        self.main.events.append("the tool change")

    def crash(self) -> None:
        self.server.kill()
        self.server.start()
        self.main.events.append("kill -9")

    def delegate(self) -> None:
        task = [self.sub_agent_system, self.message("user", 200)]
        sub_agent = Conversation("sub-agent", task, self.sub_agent_tools)
        for _ in range(SUB_AGENT_CALLS):
            self.call_tool(sub_agent)
        self.answer(sub_agent, words=40)
        self.main.events.append("a sub-agent")

    def ask_for_titles(self) -> None:
        count = next(self.workload.titles_in_turn)
        for _ in range(count):
            self.answer(Conversation("title", [self.title_system, self.message("user", 60)], []), words=6)
        self.main.events.append(f"side requests ({count})")

    def call_tool(self, conversation: Conversation) -> None:
        name = self.workload.rng.choice(conversation.tools)["function"]["name"]
        settings = {"tool_choice": {"type": "function", "function": {"name": name}}, "parallel_tool_calls": False}
        [call] = self.ask(conversation, settings, "tool_calls")["tool_calls"]
        self.pause(next(self.workload.tool_seconds))
        result = self.message("tool", next(self.workload.result_tokens))
        conversation.messages.append(result | {"tool_call_id": call["id"]})

    def answer(self, conversation: Conversation, words: int) -> None:
        settings = {"tool_choice": "none", "regex": rf"Done( [a-z]{{1,10}}){{{words}}}\."}
        self.ask(conversation, settings, "stop")

    def ask(self, conversation: Conversation, settings: Json, finish_reason: str) -> Json:
        """Appends the reply to the conversation just as it came."""
        body = settings | {
            "messages": list(conversation.messages),
            "tools": conversation.tools,
            "clear_thinking": self.clear_thinking,
            "append_changes": True,
            "thinking_budget": round(next(self.workload.reasoning_tokens)),
            "logit_bias": WORDS_ONLY,
            "seed": self.workload.rng.getrandbits(32),
        }
        exchange = self.send(conversation, body)
        [choice] = exchange.reply["choices"]
        assert choice["finish_reason"] == finish_reason and choice["message"]["reasoning_content"], choice
        self.exchanges.append(exchange)
        conversation.messages.append(choice["message"])
        conversation.prompt_tokens = exchange.prompt_tokens()
        conversation.events = []
        if conversation is self.main and exchange.waited_tokens() >= 256:
            self.prefill_speeds.append(1000 * exchange.waited_tokens() / exchange.reply["timings"]["prompt_ms"])
        return choice["message"]

    def send(self, conversation: Conversation, body: Json) -> Exchange:
        before = self.server.metrics()
        reply, seconds = self.server.timed(CHAT, body)
        after = self.server.metrics()
        self.samples.append(after | {"resident_bytes": self.server.peak_resident_bytes()})
        queue_seconds = after["queue_time_seconds_sum"] - before["queue_time_seconds_sum"]
        return Exchange(
            conversation, conversation.events, body, json.loads(reply), 1000 * seconds, 1000 * queue_seconds
        )

    def speed_up(self) -> float:
        """How many times faster than the real machine the model prefills, at the present depth."""
        return median(self.prefill_speeds[-5:]) / self.real_speed

    def pause(self, real_seconds: float) -> bool:
        return self.server.pause(real_seconds / self.speed_up())
