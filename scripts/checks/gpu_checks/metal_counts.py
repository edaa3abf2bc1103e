"""The counts that Metal's speed is expected to depend on. docs/gpu.md defines each."""

import sys
from itertools import groupby

from .metal_rules import strict_faults
from .metal_source import products, registers
from .report import FlashSteps, Step, emulated_steps
from .setup import Setup, require

METAL_LIMITS = {
    "strict_faults": 0,
    "product_registers": 104,
    "tile_bytes_per_matrix_op": 96,
    "attention_barriers_per_64_keys": 4,
    "launches_before_a_commit": 32,
}
COMMON_FORMATS = ["Q4_K", "Q5_K", "Q6_K", "Q8_0"]
PAGE_BYTES = 64 * 576 * 2


def product_registers() -> int:
    return max(count for name in COMMON_FORMATS for count in registers(products(name, name)).values())


def tile_bytes_per_matrix_op(setup: Setup) -> float:
    [step] = emulated_steps(setup, "tile", setup.device)
    loaded = sum(launch["shared_bytes_read"] for launch in step.launches())
    return round(loaded / sum(launch["matrix_instructions"] for launch in step.launches()), 1)


def attention_barriers_per_64_keys(decode: Step) -> float:
    """A page counts once for each block that goes through it."""
    attention = decode.last_layer()[0]
    require(attention["distinct_bytes_read"] > FlashSteps.DEPTH // 64 * PAGE_BYTES, "that is no deep attention")
    return round(attention["barriers"] / (attention["block_bytes_read"] // PAGE_BYTES), 1)


def launches_before_a_commit(steps: list[Step]) -> int:
    """The emulator reports a commit as a `sync`."""
    limit = METAL_LIMITS["launches_before_a_commit"]
    require(all(len(step.launches()) > limit for step in steps), "a step is too short to need a second commit")
    kinds = [event["event"] for step in steps for event in step.events if event["event"] in ("launch", "sync")]
    return max(len(list(run)) for kind, run in groupby(kinds) if kind == "launch")


def metal_counts(setup: Setup, steps: FlashSteps) -> dict[str, float]:
    faults = strict_faults()
    print(*faults, sep="\n", end="\n" if faults else "", file=sys.stderr)
    return {
        "strict_faults": len(faults),
        "product_registers": product_registers(),
        "tile_bytes_per_matrix_op": tile_bytes_per_matrix_op(setup),
        "attention_barriers_per_64_keys": attention_barriers_per_64_keys(steps.deep),
        "launches_before_a_commit": launches_before_a_commit([steps.deep, steps.prefill]),
    }
