"""Prints, as one JSON object, the counts that a GPU's speed is expected to depend on, and fails if one is too high.

They are taken at GLM-4.7-Flash's widths, from the emulator and from compilers. docs/gpu.md defines each. None of them
is a measurement of speed.
"""

import argparse
import json
import tempfile
from pathlib import Path

from .cuda_counts import CUDA_LIMITS, cuda_counts
from .metal_counts import METAL_LIMITS, metal_counts
from .report import FlashSteps
from .setup import EMULATED_BINARY, Failure, Setup

LIMITS = {"cuda": CUDA_LIMITS, "metal": METAL_LIMITS}
COUNTS = {"cuda": cuda_counts, "metal": metal_counts}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-budgets", description=__doc__)
    parser.add_argument("device", choices=list(LIMITS))
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(device, str(EMULATED_BINARY), Path(folder))
        try:
            counts = COUNTS[device](setup, FlashSteps.run(setup))
        except Failure as failure:
            raise SystemExit(str(failure)) from None
    print(json.dumps(counts))
    if over := [f"{name} may be {limit}" for name, limit in LIMITS[device].items() if counts[name] > limit]:
        raise SystemExit(f"too high: {', '.join(over)}")


if __name__ == "__main__":
    main()
