"""Races two servers on a model so large that only one of them fits in memory at a time. Linux only.

Usage: race_apart.py 'OURS COMMAND' 'PEER COMMAND' [--launches 2] [--rounds 2]

The servers are launched in turn, with `--port` added to their commands, and get the same token ids as in race.py.
"""

import argparse
import re
import shlex
import subprocess
import time
from pathlib import Path
from statistics import median

from race import PREFILL, one_stream, random_tokens, request_seconds

PORT = 8199
URL = f"http://127.0.0.1:{PORT}"


def await_first_reply(server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        try:
            request_seconds(URL, [256] * 8, 1)
            return
        except OSError:
            time.sleep(0.1)
    raise SystemExit(f"{server.args!r} ended with status {server.returncode}")


def launch(command: str, work: list[tuple[list[int], int]]) -> dict[str, float]:
    started = time.perf_counter()
    with subprocess.Popen([*shlex.split(command), "--port", str(PORT)]) as server:
        try:
            await_first_reply(server)
            first_reply = time.perf_counter() - started
            rounds = [one_stream(URL, [], prompt, ending) for prompt, ending in work]
            [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{server.pid}/status").read_text())
        finally:
            server.kill()
    return {
        "launch to first reply, s": first_reply,
        "prefill, tokens/s": median(speeds["prefill"] for speeds in rounds),
        "decode, tokens/s": median(speeds["decode"] for speeds in rounds),
        "peak resident, GB": int(peak) * 1024 / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs=2)
    parser.add_argument("--launches", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    for _ in range(args.launches):
        work = [(random_tokens(PREFILL), random_tokens(1)[0]) for _ in range(args.rounds)]
        ours, peer = (launch(command, work) for command in args.commands)
        for name, figure in ours.items():
            print(f"{name:26} ours {figure:8.2f}  peer {peer[name]:8.2f}  ratio {figure / peer[name]:.2f}", flush=True)


if __name__ == "__main__":
    main()
