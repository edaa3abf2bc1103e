"""The Metal libraries as Apple's compiler gets them, and the registers that LLVM gives their kernels."""

import re
import subprocess
from pathlib import Path

from .setup import ROOT, require

LIBRARIES = ROOT / "kernels/src/gpu/source/metal"
STAND_INS = ROOT / "emulator/metal"
OPENCL = ["-x", "cl", "-cl-std=clc++2021", "-cl-no-stdinc"]


def pasted(file: Path) -> str:
    """The string that `kernels/build.rs` makes."""
    whole = f'#line 1 "{file.name}"\n'
    for number, line in enumerate(file.read_text().splitlines(), 2):
        header = re.fullmatch(r'#include "(.*)"', line)
        whole += f'{pasted(file.parent / header[1])}#line {number} "{file.name}"\n' if header else line + "\n"
    return whole


def products(gate_format: str, main_format: str) -> str:
    definitions = f"#define GATE_FORMAT {gate_format}\n#define MAIN_FORMAT {main_format}\n"
    return definitions + pasted(LIBRARIES / "products.metal")


def clang(flags: list[str], source: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["clang", *flags, "-"], input=source, capture_output=True, text=True)


def registers(source: str) -> dict[str, int]:
    """Each kernel's 32-bit registers on an AMD GPU, whose warps have 32 lanes as Apple's do. An M1 has 128."""
    target = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx1030", "-nogpulib", "-I", str(STAND_INS / "registers")]
    generic = ["-Xclang", "-cl-ext=+__opencl_c_generic_address_space"]
    done = clang([*OPENCL, *generic, *target, "-O2", "-fno-slp-vectorize", "-w", "-S", "-o", "-"], source)
    require(done.returncode == 0, done.stderr)
    require("clang version 19." in done.stdout, "the count is LLVM 19's, and `clang` is another")
    kernels = re.findall(r"\.amdhsa_kernel (\w+).*?; NumVgprs: (\d+).*?; ScratchSize: (\d+)", done.stdout, re.S)
    with_stack = [name for name, _, scratch in kernels if scratch != "0"]
    require(not with_stack, f"these keep values in memory, which hides registers: {with_stack}")
    return {name: int(count) for name, count, _ in kernels}
