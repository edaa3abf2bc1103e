"""Checks ruminate's GPU kernels.

On a real device it runs the product's checks, compute-sanitizer on CUDA, a sweep of tile sizes and a race against
llama.cpp, and writes all that they print to a file. With --emulated it runs the same product checks without a GPU,
holds a step to its budgets, and plants faults.
"""

import argparse
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from . import budgets, card, faults, product
from .setup import ROOT, Check, Failure, Setup


def run_check(check: Check, setup: Setup) -> tuple[bool, str]:
    started = time.perf_counter()
    try:
        passed, text = True, check(setup)
    # A server that does not start raises SystemExit.
    except (Failure, OSError, SystemExit, subprocess.CalledProcessError) as error:
        passed, text = False, str(error)
    seconds = time.perf_counter() - started
    return passed, f"== {check.__name__}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s\n{text.rstrip()}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("device", choices=["cuda", "metal"], help="it comes first")
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--binary", help="by default the one in target/")
    parser.add_argument("--model", help="a GGUF file for the race; the device must hold it twice")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="the names of the checks to run")
    parser.add_argument("--out", type=Path, help="on a real device, gpu-report.txt")
    args = parser.parse_args()

    built = ROOT / ("target/emulator/release" if args.emulated else "target/release") / "ruminate"
    setup = Setup(args.device, args.binary or str(built), args.model, args.llama_server)
    extra = budgets.CHECKS + faults.CHECKS[args.device] if args.emulated else card.CHECKS[args.device]
    if args.emulated and args.device == "cuda":
        extra = [product.two_cards, *extra]
    checks = {check.__name__: check for check in product.CHECKS + extra}
    if unknown := set(args.only or []) - set(checks):
        parser.error(f"{', '.join(unknown)} is no check; there are {', '.join(checks)}")
    out = args.out or (None if args.emulated else Path("gpu-report.txt"))

    names = args.only or list(checks)
    report = ""
    failed = []
    # The emulator uses one core. A real device is timed, so it runs one check at a time.
    with ProcessPoolExecutor(None if args.emulated else 1) as pool:
        outcomes = pool.map(partial(run_check, setup=setup), [checks[name] for name in names])
        for name, (passed, text) in zip(names, outcomes, strict=True):
            print(text, flush=True)
            report += text + "\n"
            if out:
                out.write_text(report)
            if not passed:
                failed.append(name)
    if out:
        print(f"All of this is in {out}.")
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")
