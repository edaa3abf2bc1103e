"""Plants faults in CUDA's kernels under the emulator, and expects each to be caught."""

import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from subprocess import CompletedProcess

from .machine_code import built_in_ptx
from .setup import ERROR_LINE, ROOT, Check, Setup, require

SOURCE = ROOT / "kernels/src/gpu/source"
# Here `barrier` and `warp_barrier` are defined, and not used.
PLATFORM = "cuda.cu"
# For each file with barriers, the checks that run it.
CASES = {
    "attention.h": "decode",
    "column_splits.cuh": "long normed rows, a small tile",
    "common.h": "logits",
    "expansion.cuh": "a long prefill, f16",
    "indexer.h": "indexer (choice",
    "integer_tiles.cuh": "long normed rows, a small tile",
    "matvec.h": "long normed rows",
    "merge.h": "decode",
    "routing.h": "with a shared one, a small tile",
    "select.h": "logits",
    "softmax.h": "decode",
    "tiles.cuh": "dense, a small tile",
}
QUESTION = ("chat", "demo", "Say tiger.", "--cache-tokens", "1024")


def barriers_in_source() -> list[tuple[str, int]]:
    files = sorted(file for file in SOURCE.iterdir() if file.is_file() and file.name != PLATFORM)
    lines = ((file.name, *line) for file in files for line in enumerate(file.read_text().splitlines(), 1))
    return [(name, number) for name, number, line in lines if re.search(r"\b(warp_)?barrier\(\)", line)]


def is_race(result: CompletedProcess[str]) -> bool:
    return result.returncode != 0 and re.search(r"^emulator: (race|unwritten)", result.stdout, re.M) is not None


def barriers(setup: Setup) -> str:
    """Leaves out each barrier in turn. A barrier that no check misses is needless or untested."""

    def is_missed(place: tuple[str, int]) -> bool:
        file, line = place
        return is_race(setup.run("doctor", "--only", CASES.get(file, ""), EMULATOR_SKIP_BARRIER=f"{file}:{line}"))

    places = barriers_in_source()
    require(len(places) > 0, "no barrier was found in the source")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        unmissed = [place for place, missed in zip(places, pool.map(is_missed, places), strict=True) if not missed]
    require(not unmissed, f"no check fails without these barriers: {unmissed}")
    return f"each of {len(places)} barriers is missed"


def require_right_reply(output: str, *texts: str) -> None:
    for text in (*texts, "You said tiger."):
        require(text in output, f"`{text}` is not in:\n{output}")


def ask_with(setup: Setup, ptx: str, old: str, new: str) -> str:
    """Asks the demo model its question, with `old` replaced in the kernels."""
    require(old in ptx, f"the kernels have no `{old}`")
    with tempfile.NamedTemporaryFile("w") as wrong:
        wrong.write(ptx.replace(old, new))
        wrong.flush()
        return setup.run(*QUESTION, RUMINATE_CUDA_PTX=wrong.name, RUST_LOG="warn").stdout


def miscompiled_cuda(setup: Setup) -> str:
    """A wrong kernel is named, and costs only the fast path or the op that needs it."""
    ptx = built_in_ptx(setup.binary)
    corruptions = [
        (".entry jobs_of_one_token", ".entry missing", "RUMINATE_GPU_WITHOUT=format_kernels"),
        (".inc.u32", ".min.u32", "RUMINATE_GPU_WITHOUT=column_splits"),
        (".entry expand_keys", ".entry missing", "RUMINATE_GPU_WITHOUT=expansion"),
        ("s32.s8.s8.s32", "s32.u8.s8.s32", "RUMINATE_GPU_WITHOUT=integers"),
        (".entry small_tiles", ".entry missing", "RUMINATE_GPU_WITHOUT=tiles"),
        ("sin.approx", "cos.approx", "ops will run on the CPU"),
    ]
    for old, new, outcome in corruptions:
        output = ask_with(setup, ptx, old, new)
        require_right_reply(output, "kernel is wrong", "please report", outcome)
        require("CPU" in outcome or "CPU" not in output, f"without `{old}`, work went to the CPU:\n{output}")
    output = ask_with(setup, ptx, ".entry index_scores", ".entry missing")
    require_right_reply(output)
    require(not ERROR_LINE.search(output), f"a kernel that the model does not use was checked:\n{output}")
    return f"right answers with each of {len(corruptions) + 1} faults"


def faulting_kernel(setup: Setup) -> str:
    """A kernel that takes the context with it leaves the CPU on `auto`, and a refusal where the card was named."""
    file, line = barriers_in_source()[0]
    named = setup.run(*QUESTION, EMULATOR_SKIP_BARRIER=f"{file}:{line}")
    require(named.returncode != 0 and "`--device cpu`" in named.stdout, f"it was not refused:\n{named.stdout}")
    automatic = setup.on("auto").run(*QUESTION, EMULATOR_SKIP_BARRIER=f"{file}:{line}")
    require_right_reply(automatic.stdout, "using the CPU", "please report")
    return "refused, or answered on the CPU"


ON_CUDA: list[Check] = [barriers, miscompiled_cuda, faulting_kernel]
