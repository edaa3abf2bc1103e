"""A ruminate on loopback that can be timed, measured and killed. Linux only."""

import json
import math
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "scripts/checks"))
from real_model.servers import BUSY_GAUGES, TIMEOUT_SECONDS, WITHOUT_PROXY, Json, Server  # noqa: E402

__all__ = ["CHAT", "PREWARM_TOKENS", "Json", "Ruminate"]

CHAT = "/v1/chat/completions"
PREWARM_TOKENS = 'prefill_tokens_total{kind="prewarm"}'
POLL_SECONDS = 0.01


class Ruminate(Server):
    def __init__(self, binary: Path, *flags: str | Path | int) -> None:
        self.command = [str(binary), "serve", *map(str, flags), "--host", "127.0.0.1"]

    def __enter__(self) -> "Ruminate":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        with tempfile.TemporaryFile("w+") as log:
            self.process = subprocess.Popen([*self.command, "--port", str(port)], stdout=log, stderr=log)
            while not self.is_ready():
                if self.process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{self.command[0]} did not start:\n{log.read()}")
                time.sleep(POLL_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def timed(self, path: str, body: Json) -> tuple[bytes, float]:
        """The reply, and the seconds from connecting to its last byte. The client's work on JSON is left out."""
        data = json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        started = time.perf_counter()
        try:
            reply = WITHOUT_PROXY.open(request, timeout=TIMEOUT_SECONDS).read()
        except urllib.error.HTTPError as error:
            raise OSError(f"{path} answered {error.code}: {error.read().decode()}") from None
        return reply, time.perf_counter() - started

    def metrics(self) -> dict[str, float]:
        page = self.open("/metrics").read().decode()
        return {name: float(value) for name, value in re.findall(r"^ruminate_(\S+) (\S+)$", page, re.MULTILINE)}

    def pause(self, seconds: float = math.inf) -> bool:
        """Waits that long at most, until the server is idle. Returns whether it is."""
        deadline = time.perf_counter() + seconds
        while True:
            metrics = self.metrics()
            is_idle = not any(metrics[gauge] for gauge in BUSY_GAUGES)
            left = deadline - time.perf_counter()
            if is_idle or left <= 0:
                return is_idle
            time.sleep(min(left, POLL_SECONDS))

    def peak_resident_bytes(self) -> int:
        [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(peak) * 1024
