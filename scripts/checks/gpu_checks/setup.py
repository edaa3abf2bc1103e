"""What every check needs: the program, its device, and a way to fail."""

import fcntl
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from real_model.servers import Server, start_server

ROOT = Path(__file__).resolve().parents[3]
CHECKPOINTS = ROOT / "tests/checkpoints"
EMULATED_BINARY = ROOT / "target/emulator/release/ruminate"
# A fault that the emulator found, or a line of ruminate's log, which starts with the time.
ERROR_LINE = re.compile(r"^(emulator: |\S+Z +ERROR )", re.M)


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


def run_program(command: list[str], **env: str) -> str:
    result = subprocess.run(command, env=os.environ | env, text=True, capture_output=True)
    require(result.returncode == 0, f"`{' '.join(command)}` failed:\n{result.stdout}{result.stderr}")
    return result.stdout


@dataclass(frozen=True)
class Sizes:
    """How much a real device is given to do."""

    whole_layers: int = 47
    # With fewer layers, the host and the output head would outweigh them.
    race_layers: int = 16
    profiled_layers: int = 3
    depth: int = 32768
    chunk_tokens: int = 2048
    prefill_tokens: int = 512
    decode_tokens: int = 64
    streams: tuple[int, ...] = (8, 9, 32)
    drafting_steps: int = 1500
    runs: int = 7
    rounds: int = 3
    most_settings: int | None = None

    def context(self) -> int:
        return self.depth + 4096

    def shapes(self) -> list[str]:
        """Steps to time, as STREAMSxTOKENS@DEPTH."""
        deep_and_not = [f"1x{tokens}@{depth}" for tokens in (1, self.chunk_tokens) for depth in (0, self.depth)]
        return deep_and_not + [f"{streams}x1@0" for streams in self.streams]


REHEARSAL = Sizes(
    whole_layers=1,
    race_layers=1,
    profiled_layers=1,
    depth=64,
    chunk_tokens=16,
    prefill_tokens=9,
    decode_tokens=2,
    streams=(9,),
    drafting_steps=2,
    runs=1,
    rounds=1,
    most_settings=1,
)


@dataclass
class Setup:
    device: str
    binary: str
    # For files that several checks share.
    folder: Path
    model: str | None = None
    llama_server: str = "llama-server"
    ptx_files: list[str] = field(default_factory=list)
    sizes: Sizes = Sizes()
    # A tool and its flags, which the programs are run under.
    wrapper: tuple[str, ...] = ()

    def under(self, *wrapper: str) -> "Setup":
        return replace(self, wrapper=wrapper)

    def on(self, device: str) -> "Setup":
        return replace(self, device=device)

    def run(self, *args: str, **env: str) -> subprocess.CompletedProcess[str]:
        """Runs ruminate on the device. Its output and its log come as one text."""
        command = [*self.wrapper, self.binary, *args, "--device", self.device]
        return subprocess.run(
            command, env=os.environ | env, text=True, input="", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def output(self, *args: str, **env: str) -> str:
        result = self.run(*args, **env)
        is_clean = result.returncode == 0 and not ERROR_LINE.search(result.stdout)
        require(is_clean, f"`ruminate {' '.join(args)}` failed:\n{result.stdout}")
        return result.stdout

    def gpu_steps(self, *args: str, **env: str) -> str:
        """Runs `benches/gpu_steps.rs`, which is built beside the binary."""
        return run_program([*self.wrapper, str(Path(self.binary).parent / "examples/gpu_steps"), *args], **env)

    def flash(self, layers: int) -> str:
        """A GGUF file with random weights of GLM-4.7-Flash's sizes. It is written when it is first needed."""
        file = self.folder / f"flash-{layers}.gguf"
        with file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                self.gpu_steps("write", str(file.with_suffix(".part")), str(layers))
                file.with_suffix(".part").rename(file)
        return str(file)

    def serve(self, *flags: str) -> AbstractContextManager[Server]:
        return start_server([self.binary, "serve", "--device", self.device, *flags])


# A check returns what it found, or raises a Failure.
Check = Callable[[Setup], str]
