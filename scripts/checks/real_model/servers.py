"""Starts ruminate or llama.cpp on a loopback port, and talks to it."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

Json = dict[str, Any]
CONTEXT = "8192"
TIMEOUT_SECONDS = 3600
BUSY_GAUGES = ("requests_running", "requests_waiting", "prewarms_pending")
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]

    def open(self, path: str, body: Json | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            return WITHOUT_PROXY.open(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            raise OSError(f"{path} answered {error.code}: {error.read().decode()}") from None

    def post(self, path: str, body: Json) -> Json:
        return json.load(self.open(path, body))

    def stream(self, path: str, body: Json) -> Iterator[Json]:
        for line in self.open(path, body | {"stream": True}):
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))

    def is_ready(self) -> bool:
        try:
            return self.open("/health").status == 200
        except OSError:
            return False

    def wait_until_idle(self) -> float:
        """Waits as a user who reads the answer would, until ruminate has pre-warmed. Returns the seconds."""
        started = time.perf_counter()
        while True:
            metrics = self.open("/metrics").read().decode()
            if all(f"\nruminate_{gauge} 0\n" in metrics for gauge in BUSY_GAUGES):
                return time.perf_counter() - started
            time.sleep(0.05)


@contextmanager
def start_server(command: list[str]) -> Iterator[Server]:
    if not shutil.which(command[0]):
        raise SystemExit(f"{command[0]} was not found; build it, or name it with --binary or --llama-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        server = Server(f"http://127.0.0.1:{port}", process)
        try:
            while not server.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


@dataclass
class Setup:
    """The command line."""

    model: str
    binary: str
    flags: list[str]
    llama_server: str
    llama_flags: list[str]
    original: str | None
    text: Path | None
    tokens: int
    thinking_budget: int
    answer_tokens: int

    def is_gguf(self) -> bool:
        return self.model.lower().endswith(".gguf")

    def ruminate(self, *flags: str) -> AbstractContextManager[Server]:
        return start_server([self.binary, "serve", "--model", self.model, "--ctx", CONTEXT, *flags, *self.flags])

    def llama_cpp(self, *flags: str) -> AbstractContextManager[Server]:
        return start_server(
            [self.llama_server, "--model", self.model, "--ctx-size", CONTEXT, *flags, *self.llama_flags]
        )
