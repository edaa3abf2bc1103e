"""Checks ruminate's GPU kernels.

On a real device it has two parts, and each ends within ten minutes. `correctness` runs the product's checks, NVIDIA's
sanitizer and profiler, and a model of full size. `speed` sweeps the tile sizes, and races llama.cpp. All that they
print goes to a file too.

With --emulated it runs the product's checks without a GPU, holds a step to its budgets, and plants faults.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from . import budgets, card, card_faults, kernel_faults, machine_code, metal_faults, metal_rules, product
from .deadline import Outcome, RunningCheck
from .setup import EMULATED_BINARY, REHEARSAL, ROOT, Check, Setup

# Each check of a real device, with the most seconds that it may take.
CORRECTNESS: dict[Check, int] = {
    product.ops_and_references: 120,
    product.other_precisions: 30,
    product.chat: 40,
    product.host_experts: 30,
    product.drafts: 40,
    product.images: 40,
    product.replays: 40,
    product.long_chunk: 30,
    card.whole_model: 180,
    card.graph_memory: 60,
    card.kernel_times: 120,
    card.sanitizer: 240,
}
SPEED: dict[Check, int] = {card.sweep: 240, card.race: 570}
ONLY_CUDA = [product.long_chunk, card.graph_memory, card.kernel_times, card.sanitizer]
PART_SECONDS = 570
# A rehearsal's limits are this many times longer, for the emulator.
REHEARSAL_SLOWNESS = 5
EMULATED_SECONDS = 1800


def emulated_checks(device: str) -> list[Check]:
    on_any = [check for check in CORRECTNESS if check.__module__ == product.__name__ and check not in ONLY_CUDA]
    if device == "metal":
        on_metal = [metal_rules.planted_metal_faults, card_faults.lost_card, card_faults.unloading]
        return on_any + budgets.CHECKS + metal_faults.CHECKS + on_metal
    on_cuda = [product.long_chunk, product.two_cards, machine_code.machine_code]
    return on_any + budgets.CHECKS + kernel_faults.ON_CUDA + card_faults.CHECKS + on_cuda


def run_emulated(checks: list[Check], setup: Setup) -> Iterator[tuple[Check, Outcome]]:
    """The emulator uses one core, so several checks run at once."""
    running = []

    def run(check: Check) -> Outcome:
        running.append(started := RunningCheck(check, setup, EMULATED_SECONDS))
        return started.wait()

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        yield from zip(checks, pool.map(run, checks), strict=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for check in running:
            if check.process.is_alive():
                check.stop()


def run_part(limits: dict[Check, int], setup: Setup, slowness: int) -> Iterator[tuple[Check, Outcome]]:
    """A real device is timed, so it runs one check at a time. None outlasts the part."""
    end = time.monotonic() + PART_SECONDS * slowness
    for check, limit in limits.items():
        seconds = min(limit * slowness, end - time.monotonic())
        if seconds < 1:
            yield check, Outcome(False, 0, f"no time was left; run it alone with `--only {check.__name__}`")
        else:
            yield check, RunningCheck(check, setup, seconds).wait()


@contextmanager
def building_peer(command: str | None, setup: Setup) -> Iterator[None]:
    """Runs the command meanwhile. It leaves its output and then its exit status in the working folder."""
    if command is None:
        yield
        return
    script = 'sh -c "$0" > "$1" 2>&1; echo $? > "$2.new"; mv "$2.new" "$2"'
    files = [str(setup.folder / card.PEER_LOG), str(setup.folder / card.PEER_STATUS)]
    (setup.folder / card.PEER_LOG).touch()
    with subprocess.Popen(["sh", "-c", script, command, *files], start_new_session=True) as build:
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(build.pid, signal.SIGKILL)


def prepare_rehearsal() -> None:
    """Puts the emulator in the driver's place, and stand-ins in those of NVIDIA's tools."""
    for variable, folder in [
        ("LD_LIBRARY_PATH", ROOT / "target/emulator/driver"),
        ("PATH", Path(__file__).parent / "stand_ins"),
    ]:
        os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("device", choices=["cuda", "metal"], help="it comes first")
    parser.add_argument("--part", choices=["correctness", "speed"], help="by default both")
    parser.add_argument("--emulated", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run a pack's parts on the emulator, at tiny sizes")
    parser.add_argument("--binary", help="by default the one in target/")
    parser.add_argument("--model", help="a GGUF file for the race, which the device holds twice; by default random")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--build-peer", metavar="COMMAND", help="runs during the sweep; the race waits for it")
    parser.add_argument("--ptx", nargs="+", default=[], metavar="FILE", help="other kernels for the sweep to time")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="the names of the checks to run")
    parser.add_argument("--out", type=Path, help="on a real device, gpu-report.txt or gpu-PART.txt")
    return parser.parse_args()


def run_checks(args: argparse.Namespace, setup: Setup) -> Iterator[tuple[Check, Outcome]]:
    parts = [part for name, part in [("correctness", CORRECTNESS), ("speed", SPEED)] if args.part in (None, name)]
    on_card = [check for part in parts for check in part if args.device == "cuda" or check not in ONLY_CUDA]
    checks = emulated_checks(args.device) if args.emulated else on_card
    names = [check.__name__ for check in checks]
    if unknown := set(args.only or []) - set(names):
        raise SystemExit(f"{', '.join(unknown)} is no check; there are {', '.join(names)}")
    checks = [check for check in checks if check.__name__ in (args.only or names)]
    if args.emulated:
        yield from run_emulated(checks, setup)
        return
    for part in parts:
        limits = {check: limit for check, limit in part.items() if check in checks}
        with building_peer(args.build_peer if card.race in limits else None, setup):
            yield from run_part(limits, setup, REHEARSAL_SLOWNESS if args.rehearse else 1)


def main() -> None:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    binary = args.binary or str(EMULATED_BINARY if args.emulated else ROOT / "target/release/ruminate")
    out = args.out or (None if args.emulated else Path(f"gpu-{args.part or 'report'}.txt"))
    report = ""
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(args.device, binary, Path(folder), args.model, args.llama_server, args.ptx)
        if args.rehearse:
            prepare_rehearsal()
            setup.sizes = REHEARSAL
            report = "A rehearsal on the emulator, with stand-ins for NVIDIA's tools. No time in it is a GPU's.\n\n"
            print(report, end="")
        for check, outcome in run_checks(args, setup):
            verdict = "passed" if outcome.passed else "FAILED"
            text = f"== {check.__name__}: {verdict} in {outcome.seconds:.0f} s\n{outcome.text.rstrip()}\n"
            print(text, flush=True)
            report += text + "\n"
            if out:
                out.write_text(report)
            if not outcome.passed:
                failed.append(check.__name__)
    if out:
        print(f"All of this is in {out}.")
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")
