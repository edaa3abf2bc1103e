"""Reads the kernels out of a CUDA build."""

import re
from dataclasses import dataclass
from pathlib import Path

from .setup import Setup, require, run_program

ARCHITECTURES = {"sm_80", "sm_89", "sm_90", "sm_120"}
# The newest PTX that driver 570 reads.
NEWEST_PTX = (8, 7)


@dataclass
class Resources:
    registers: int
    # Spilled registers go on the stack.
    stack_bytes: int


def kernel_resources(binary: str) -> dict[str, dict[str, Resources]]:
    """For each architecture, what each kernel uses."""
    listing = run_program(["cuobjdump", "-res-usage", binary])
    _, *parts = re.split(r"^arch = (\w+)$", listing, flags=re.M)
    usage = r"Function (\w+):\s+REG:(\d+) STACK:(\d+)"
    return {
        architecture: {
            name: Resources(int(registers), int(stack)) for name, registers, stack in re.findall(usage, text)
        }
        for architecture, text in zip(parts[::2], parts[1::2], strict=True)
    }


def built_in_ptx(binary: str) -> str:
    found = re.search(rb"\n\.version \d+\.\d+\n\.target sm_80\n[^\0]+", Path(binary).read_bytes())
    require(found is not None, f"{binary} holds no PTX")
    return found[0].decode() if found else ""


def machine_code(setup: Setup) -> str:
    """The build has every kernel for each architecture, none with a stack, and PTX that driver 570 reads."""
    ptx = built_in_ptx(setup.binary)
    version = ptx.split()[1]
    require(tuple(map(int, version.split("."))) <= NEWEST_PTX, f"PTX {version} needs a driver after 570")
    resources = kernel_resources(setup.binary)
    require(set(resources) == ARCHITECTURES, f"the build has machine code for {sorted(resources)}")
    for architecture, kernels in resources.items():
        require(set(kernels) == set(re.findall(r"\.entry (\w+)", ptx)), f"{architecture} has {sorted(kernels)}")
        with_stack = [name for name, used in kernels.items() if used.stack_bytes > 0]
        require(not with_stack, f"on {architecture}, these have a stack or spill registers: {with_stack}")
    return f"PTX {version}, and machine code without a stack for {', '.join(sorted(resources))}"
