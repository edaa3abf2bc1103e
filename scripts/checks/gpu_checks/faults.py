"""Plants faults under the emulator, and expects each to be caught."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .setup import ROOT, Check, Setup, require

SOURCE = ROOT / "kernels/src/gpu/source"
# The files where `barrier` and `warp_barrier` are defined, and not used.
PLATFORMS = {"cuda.cu", "metal.metal"}
# For each file with barriers, the checks that run it.
CASES = {
    "attention.h": "decode",
    "common.h": "logits",
    "indexer.h": "indexer (choice",
    "integer_tiles.cuh": "long normed rows, a small tile",
    "matvec.h": "long normed rows, few tokens",
    "routing.h": "with a shared one, a small tile",
    "select.h": "logits",
    "tiles.h": "dense, a small tile",
}
QUESTION = ("chat", "demo", "Say tiger.", "--cache-tokens", "1024")


def barriers_in_source() -> list[tuple[str, int]]:
    files = sorted(file for file in SOURCE.iterdir() if file.name not in PLATFORMS)
    lines = ((file.name, *line) for file in files for line in enumerate(file.read_text().splitlines(), 1))
    return [(name, number) for name, number, line in lines if re.search(r"\b(warp_)?barrier\(\)", line)]


def barriers(setup: Setup) -> str:
    """Leaves out each barrier in turn. A barrier that no check misses is needless or untested."""

    def is_missed(place: tuple[str, int]) -> bool:
        file, line = place
        result = setup.run("doctor", "--only", CASES.get(file, ""), EMULATOR_SKIP_BARRIER=f"{file}:{line}")
        return result.returncode != 0 and re.search(r"^emulator: (race|unwritten)", result.stdout, re.M) is not None

    places = barriers_in_source()
    require(len(places) > 0, "no barrier was found in the source")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        unmissed = [place for place, missed in zip(places, pool.map(is_missed, places), strict=True) if not missed]
    require(not unmissed, f"no check fails without these barriers: {unmissed}")
    return f"each of {len(places)} barriers is missed"


def registers(_: Setup) -> str:
    """No kernel has a stack or spills registers, on Ampere, Ada, Hopper or Blackwell."""
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "kernels.ptx")
        subprocess.run(["nvcc", "-arch=compute_80", "--ptx", "-std=c++17", "-o", ptx, SOURCE / "cuda.cu"], check=True)

        def most_registers(arch: str) -> str:
            command = ["ptxas", "-v", f"-arch={arch}", str(ptx), "-o", f"{folder}/{arch}"]
            log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
            require(set(sizes) == {"0"}, f"a kernel has a stack or spills on {arch}:\n{log}")
            counts = re.findall(r"Used (\d+) registers", log)
            return f"{arch}: {max(map(int, counts))}"

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return "most registers on " + ", ".join(pool.map(most_registers, ["sm_80", "sm_89", "sm_90", "sm_120"]))


def broken_card(setup: Setup) -> str:
    """A GPU that faults in the start-up check is refused."""
    file, line = barriers_in_source()[0]
    result = setup.run(*QUESTION, EMULATOR_SKIP_BARRIER=f"{file}:{line}")
    require(result.returncode != 0 and "`--device cpu`" in result.stdout, f"it was not refused:\n{result.stdout}")
    return "refused"


def miscompiled_metal(setup: Setup) -> str:
    """A wrong kernel is named, and the answer is right all the same."""
    right = Path(os.environ["RUMINATE_METAL_PTX"]).read_text()
    corruptions = [
        ("sin.approx", "cos.approx", "ops will run on the CPU"),
        # No such instruction: the first launch of every kernel fails.
        ("%tid.x", "%nonsense", "using the CPU"),
    ]
    for old, new, outcome in corruptions:
        with tempfile.NamedTemporaryFile("w") as wrong:
            wrong.write(right.replace(old, new))
            wrong.flush()
            output = setup.run(*QUESTION, RUMINATE_METAL_PTX=wrong.name, RUST_LOG="warn").stdout
        for text in ("Rope (halves) kernel is wrong", outcome, "You said tiger."):
            require(text in output, f"with {new} for {old}, `{text}` is not in:\n{output}")
    return "right answers with one op on the CPU, and with all"


CHECKS: dict[str, list[Check]] = {"cuda": [barriers, registers, broken_card], "metal": [miscompiled_metal]}
