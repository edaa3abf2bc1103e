"""What every check needs: the program, its device, and a way to fail."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from real_model.servers import Server, start_server

ROOT = Path(__file__).resolve().parents[3]
CHECKPOINTS = ROOT / "tests/checkpoints"


class Failure(Exception):
    pass


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise Failure(problem)


@contextmanager
def environment(name: str, value: str) -> Iterator[None]:
    """Sets a variable for the servers that are started within."""
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


@dataclass
class Setup:
    device: str
    binary: str
    model: str | None
    llama_server: str

    def run(self, *args: str, under: tuple[str, ...] = (), **env: str) -> subprocess.CompletedProcess[str]:
        """Runs ruminate on the device. Its output and its log come as one text."""
        command = [*under, self.binary, *args, "--device", self.device]
        return subprocess.run(
            command, env=os.environ | env, text=True, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def output(self, *args: str, under: tuple[str, ...] = (), **env: str) -> str:
        result = self.run(*args, under=under, **env)
        is_clean = result.returncode == 0 and "emulator: " not in result.stdout and " ERROR " not in result.stdout
        require(is_clean, f"`ruminate {' '.join(args)}` failed:\n{result.stdout}")
        return result.stdout

    def serve(self, *flags: str) -> AbstractContextManager[Server]:
        return start_server([self.binary, "serve", "--device", self.device, *flags])


# A check returns what it found, or raises a Failure.
Check = Callable[[Setup], str]
