"""Changes the Metal source on its way to the emulator's compiler, and expects each fault to be caught."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from .kernel_faults import QUESTION, is_race, require_right_reply
from .metal_source import LIBRARIES
from .setup import ERROR_LINE, Check, Setup, require

COMPILER = "RUMINATE_METAL_COMPILER"
# For each of Metal's own files with barriers, the checks that run it.
CASES = {"tiles.h": "linear (f16, many tokens", "page_attention.metal": "a wide decode"}


@contextmanager
def replacing(old: str, new: str) -> Iterator[dict[str, str]]:
    """The environment in which the kernels are compiled with `old` replaced."""
    with tempfile.TemporaryDirectory() as folder:
        compiler = Path(folder, "compile")
        compiler.write_text(
            f"#!{sys.executable}\n"
            "import subprocess, sys\n"
            f"source = sys.stdin.read().replace({old!r}, {new!r})\n"
            f"sys.exit(subprocess.run([{os.environ[COMPILER]!r}], input=source, text=True).returncode)\n"
        )
        compiler.chmod(0o755)
        yield {COMPILER: str(compiler), "RUST_LOG": "warn"}


def metal_barriers(setup: Setup) -> str:
    """Leaves out each barrier in turn. CUDA's checks do so for the files that both share."""
    count = 0
    for file in sorted(file for file in LIBRARIES.iterdir() if file.name != "platform.h"):
        for before, line in pairwise(file.read_text().splitlines()):
            if not re.search(r"\bbarrier\(\)", line):
                continue
            with replacing(f"{before}\n{line}\n", f"{before}\n\n") as env:
                result = setup.run("doctor", "--only", CASES[file.name], **env)
            require(is_race(result), f"no check fails without {file.name}'s barrier after `{before.strip()}`")
            count += 1
    require(count > 0, "no barrier was found in the source")
    return f"each of {count} barriers is missed"


def format_that_does_not_compile(setup: Setup) -> str:
    with replacing("#define MAIN_FORMAT Q8_0", "#error planted") as env:
        output = setup.run(*QUESTION, **env).stdout
    require_right_reply(output, "for Q8_0", "planted", "that format takes a slower kernel")
    formats = set(re.findall(r"cannot compile \w+ for (\w+)", output))
    require(formats == {"Q8_0"} and not ERROR_LINE.search(output), f"more than one format was lost:\n{output}")
    return "only that format takes the general kernel"


def miscompiled_metal(setup: Setup) -> str:
    """A wrong kernel is named, and costs only the fast path or the op that needs it."""
    corruptions = [
        ("#define PAGE_KEY_WIDTH", "#error", "RUMINATE_GPU_WITHOUT=page_attention"),
        ("= inverse(factor);", "= factor;", "RUMINATE_GPU_WITHOUT=tiles"),
        ("precise::sin", "precise::cos", "ops will run on the CPU"),
        ("#include <metal_stdlib>", "#error", "using the CPU"),
    ]
    for old, new, outcome in corruptions:
        with replacing(old, new) as env:
            output = setup.run(*QUESTION, **env).stdout
        require_right_reply(output, "kernel is wrong", "please report", outcome)
        require("CPU" in outcome or "CPU" not in output, f"without `{old}`, work went to the CPU:\n{output}")
    return f"right answers with each of {len(corruptions)} faults"


def slower_ways(setup: Setup) -> str:
    """The kernels that the others give way to."""
    return setup.output("doctor", RUMINATE_GPU_WITHOUT="format_kernels,page_attention")


CHECKS: list[Check] = [slower_ways, metal_barriers, format_that_does_not_compile, miscompiled_metal]
