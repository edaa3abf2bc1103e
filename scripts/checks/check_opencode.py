#!/usr/bin/env python3
"""Switches real opencode between Plan and Build, and checks that the cache and Plan's restrictions both hold.

    scripts/checks/check_opencode.py target/release/ruminate --tokenizer tokenizer.json

opencode must be on the path. It runs through `ruminate launch`, in an empty home folder, and on loopback only.
The model's weights are all zero, so a relay can choose its words by `logit_bias`. That leaves the prompts as they are.
"""

import argparse
import json
import math
import os
import struct
import subprocess
import sys
import tempfile
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]

DEMO_TOKENIZER = Path(__file__).parents[2] / "models/demo/tokenizer.json"
LEAST_CACHED = 0.95
# Each turn's agent, and the tool that the model calls before it answers.
TURNS = [("build", "read"), ("plan", "read"), ("plan", "write"), ("build", "write"), ("plan", ""), ("build", "")]
# All that the model says, and so the name of the file that it reads and writes.
WORD = "x"
FILE_TEXT = "".join(f"Line {number} of the notes says little.\n" for number in range(16))
OFFLINE = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_model(folder: Path, tokenizer_file: Path) -> dict[str, int]:
    """Writes a model with GLM's markers added to the tokenizer, and gives its vocabulary."""
    tokenizer = json.loads(tokenizer_file.read_text())
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    for marker in json.loads(DEMO_TOKENIZER.read_text())["added_tokens"]:
        if marker["content"] not in ids:
            ids[marker["content"]] = len(ids)
            added.append(marker | {"id": ids[marker["content"]]})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    width = 32
    config = {"model_type": "llama", "vocab_size": len(ids), "hidden_size": width, "intermediate_size": width}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 131072}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": True, "eos_token_id": ids["<|user|>"]}
    (folder / "config.json").write_text(json.dumps(config))

    matrices = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    shapes = {"embed_tokens": [len(ids), width], "norm": [width]}
    shapes |= {f"layers.0.{name}_layernorm": [width] for name in ("input", "post_attention")}
    shapes |= {f"layers.0.{name}_proj": [width, width] for name in matrices}
    header = {}
    size = 0
    for name, shape in shapes.items():
        end = size + 4 * math.prod(shape)
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(size))
    return ids


class Relay(HTTPServer):
    """Passes opencode's requests on, steers each reply, and notes its usage."""

    def __init__(self, upstream: str, ids: dict[str, int], appends: bool) -> None:
        super().__init__(("127.0.0.1", 0), RelayHandler)
        self.upstream = upstream
        self.ids = ids
        self.appends = appends
        self.next_tool = ""
        self.usages: list[Json] = []

    def steer(self, body: Json) -> Json:
        # Each use of a token lowers its logit by 2, so the word comes once in the reasoning and once in each value.
        bias = {WORD: 52.5, "<|user|>": 50.0}
        if self.next_tool and "tools" in body:
            body["tool_choice"] = {"type": "function", "function": {"name": self.next_tool}}
            bias = {WORD: 52.5, "</arg_value>": 50.0, "</tool_call>": 20.0}
            self.next_tool = ""
        if not self.appends:
            body["append_changes"] = False
        logit_bias = {self.ids[token]: value for token, value in bias.items()}
        return body | {"logit_bias": logit_bias, "frequency_penalty": 2, "temperature": 0, "thinking_budget": 1}


class RelayHandler(BaseHTTPRequestHandler):
    server: Relay

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def forward(self, body: bytes | None) -> str:
        request = urllib.request.Request(self.server.upstream + self.path, body)
        request.add_header("x-thinking-mode", self.headers.get("x-thinking-mode", "preserved"))
        with OPENER.open(request) as response:
            answer = response.read()
        self.send_response(200)
        self.send_header("content-type", response.headers["content-type"])
        self.end_headers()
        self.wfile.write(answer)
        return answer.decode()

    def do_GET(self) -> None:
        self.forward(None)

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        stream = self.forward(json.dumps(self.server.steer(body)).encode())
        # The request for a title has no tools, and is a conversation of its own.
        if "tools" in body:
            chunks = [line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data: {")]
            self.server.usages.append(json.loads(chunks[-1])["usage"])


def play(binary: str, relay: Relay, folder: Path, mode: str) -> bool:
    project = folder / "project"
    project.mkdir()
    (project / WORD).write_text(FILE_TEXT)
    url = f"http://127.0.0.1:{relay.server_port}"
    environment = {"HOME": str(folder / "home"), "PATH": os.environ["PATH"], "npm_config_offline": "true"}
    environment |= {f"OPENCODE_DISABLE_{name}": "1" for name in OFFLINE}

    def opencode(*arguments: str) -> str:
        command = [binary, "launch", "opencode", "--url", url, "--thinking-mode", mode, "--", *arguments]
        done = subprocess.run(command, cwd=project, env=environment, input="", capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"opencode failed: {done.stderr}")
        return done.stdout

    config = json.loads(opencode("debug", "config"))
    if (
        config["enabled_providers"] != ["ruminate"]
        or config["provider"]["ruminate"]["options"]["baseURL"] != f"{url}/v1"
    ):
        sys.exit("opencode's settings do not point at the relay alone")
    print(f"opencode {opencode('--version').strip()}, {mode}")

    holds = True
    for number, (agent, tool) in enumerate(TURNS):
        relay.next_tool = tool
        relay.usages.clear()
        opencode("run", "--agent", agent, *(["--continue"] if number else []), f"Step {number}: look at the notes.")
        holds &= len(relay.usages) == 1 + bool(tool)
        for usage in relay.usages:
            share = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
            print(f"  turn {number}, {agent:5}: {usage['prompt_tokens']:6} tokens, {share:6.1%} cached")
            holds &= number == 0 or share >= LEAST_CACHED
        if tool == "write":
            is_written = (project / WORD).read_text() != FILE_TEXT
            print(f"  {agent}'s write was {'carried out' if is_written else 'refused'}")
            holds &= is_written == (agent == "build")
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=os.path.abspath)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a real model's, to count tokens with")
    parser.add_argument("--thinking-mode", choices=["preserved", "interleaved"], default="preserved")
    parser.add_argument("--no-append", action="store_true", help="turn `append_changes` off, to compare")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ids = write_model(folder, arguments.tokenizer)
        flags = ["--host", "127.0.0.1", "--port", "0", "--chat-template", "glm-4.7", "--cache-tokens", "131072"]
        server = subprocess.Popen([arguments.binary, "serve", folder, *flags], stderr=subprocess.PIPE, text=True)
        try:
            assert server.stderr
            upstream = next(line.split()[-1] for line in server.stderr if "listening on" in line)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            relay = Relay(upstream, ids, appends=not arguments.no_append)
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            holds = play(arguments.binary, relay, folder, arguments.thinking_mode)
        finally:
            server.kill()
            server.wait()
    print("holds" if holds else "FAILS")
    sys.exit(not holds)


if __name__ == "__main__":
    main()
