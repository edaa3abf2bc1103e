"""What only a real GPU can show: NVIDIA's own checks, the best tile sizes, and the race against llama.cpp."""

import shutil
import subprocess
import sys

from real_model.servers import start_server

from .setup import ROOT, Check, Failure, Setup, require

SETTINGS = ["", "matvec_blocks=2", "matvec_blocks=32", "attention_blocks=2", "attention_blocks=8", "tile_tokens=32"]
DEPTHS = "0,32768"
CONTEXT = "36864"


def sanitizer(setup: Setup) -> str:
    require(shutil.which("compute-sanitizer") is not None, "compute-sanitizer is not on the PATH")
    lines = []
    for tool, only in [("memcheck", "("), ("racecheck", "q4_k"), ("racecheck", "decode"), ("synccheck", "logits")]:
        under = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1")
        lines.append(f"{tool} on `{only}`: {setup.output('doctor', '--only', only, under=under).splitlines()[-1]}")
    return "\n".join(lines)


def sweep(setup: Setup) -> str:
    tables = []
    for setting in SETTINGS:
        flags = ("--only", "copy", "--speed", "4", "--depths", "0,8192")
        speeds = setup.output("doctor", *flags, RUMINATE_GPU_TILES=setting).split("\n\n")[-2]
        tables.append(f"RUMINATE_GPU_TILES={setting}\n{speeds}")
    return "\n".join(tables)


def race(setup: Setup) -> str:
    if setup.model is None:
        raise Failure("name a GGUF file of GLM-4.7-Flash with --model")
    peer = [setup.llama_server, "--model", setup.model, "--ctx-size", CONTEXT, "-ngl", "999", "-fa", "on", "-np", "1"]
    flags = ("--model", setup.model, "--ctx", CONTEXT, "--cache-tokens", CONTEXT, "--draft", "off")
    with setup.serve(*flags) as ours, start_server(peer) as theirs:
        command = [sys.executable, str(ROOT / "benches/peers/race.py"), ours.url, theirs.url, "--depths", DEPTHS]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


CHECKS: dict[str, list[Check]] = {"cuda": [sanitizer, sweep, race], "metal": [sweep, race]}
