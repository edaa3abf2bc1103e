"""What only a real GPU can show: NVIDIA's own checks, its memory, the best tile sizes, and the race."""

import csv
import json
import random
import shutil
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from real_model.servers import start_server

from .setup import ROOT, Failure, Setup, require, run_program

# What the command that builds llama.cpp leaves in the working folder.
PEER_LOG = "peer.log"
PEER_STATUS = "peer.status"
TILES = ["matvec_blocks=2", "matvec_blocks=32", "attention_blocks=2"]
DEVICE_TILES = {"cuda": ["attention_blocks=4", "tile_tokens=32"], "metal": ["attention_blocks=8"]}
FAST_PATHS = {
    "cuda": ["graphs", "format_kernels", "column_splits", "expansion"],
    "metal": ["format_kernels", "page_attention"],
}
# The first runs of a shape record it, and make its graph.
WARM_UPS = 2


def require_tool(name: str) -> None:
    require(shutil.which(name) is not None, f"{name} is not on the PATH")


def sanitizer(setup: Setup) -> str:
    require_tool("compute-sanitizer")
    lines = []
    for tool, only in [("memcheck", "("), ("racecheck", "q4_k"), ("racecheck", "decode"), ("synccheck", "logits")]:
        sanitized = setup.under("compute-sanitizer", "--tool", tool, "--error-exitcode", "1")
        lines.append(f"{tool} on `{only}`: {sanitized.output('doctor', '--only', only).splitlines()[-1]}")
    return "\n".join(lines)


def whole_model(setup: Setup) -> str:
    """Serves random weights of GLM-4.7-Flash's full size."""
    sizes = setup.sizes
    lines = []
    flags = ("--model", setup.flash(sizes.whole_layers), "--ctx", str(sizes.context()), "--draft", "off")
    with setup.serve(*flags) as server:
        for depth in (0, sizes.depth):
            history = random.choices(range(256, 128000), k=depth)
            # The first request fills the cache with the history.
            for tokens in (1, sizes.decode_tokens):
                prompt = history + random.choices(range(256, 128000), k=sizes.prefill_tokens)
                body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
                timings = server.post("/v1/completions", body)["timings"]
            prefill = 1e3 * timings["prompt_n"] / timings["prompt_ms"]
            decode = 1e3 * (timings["predicted_n"] - 1) / timings["predicted_ms"]
            speeds = f"prefill {prefill:.1f}, decode {decode:.1f}"
            lines.append(f"{sizes.whole_layers} layers at depth {depth}, in tokens a second: {speeds}")
    return "\n".join(lines)


def graph_memory(setup: Setup) -> str:
    """The card's memory while up to eight streams draft. Once the model is loaded, graphs are most of what grows."""
    require_tool("nvidia-smi")
    model = setup.flash(setup.sizes.whole_layers)
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    samples = []
    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(setup.gpu_steps, "drafting", setup.device, model, str(setup.sizes.drafting_steps))
        while not steps.done():
            samples.append(run_program(query).strip())
            time.sleep(1)
    return f"MiB in use, each second: {' '.join(samples)}\n{steps.result()}"


def kernel_times(setup: Setup) -> str:
    """Each kernel's time in a step of a few layers, from NVIDIA's profiler."""
    require_tool("ncu")
    model = setup.flash(setup.sizes.profiled_layers)
    log = setup.folder / "ncu.csv"
    metric = "gpu__time_duration.sum"
    flags = ("--clock-control", "none", "--metrics", metric, "--print-units", "base", "--csv")
    profiled = setup.under("ncu", *flags, "--force-overwrite", "--log-file", str(log))
    lines = []
    for shape in setup.sizes.shapes():
        step = json.loads(profiled.gpu_steps("steps", setup.device, model, shape).splitlines()[-1])
        rows = csv.DictReader(line for line in log.read_text().splitlines() if line.startswith('"'))
        # Earlier launches fill the cache.
        launches = list(rows)[-step["launches_recorded"] :]
        require(len(launches) > 0, f"ncu timed no kernel:\n{log.read_text()}")
        lines.append(f"{shape}, in microseconds:")
        for launch in launches:
            microseconds = float(launch["Metric Value"].replace(",", "")) / 1e3
            lines.append(f"{microseconds:10.1f}  {launch['Kernel Name']} {launch['Grid Size']}")
    return "\n".join(lines)


def sweep(setup: Setup) -> str:
    """Times steps of each shape, with each setting in turn."""
    sizes = setup.sizes
    model = setup.flash(sizes.race_layers)
    settings = [{"RUMINATE_GPU_TILES": tiles} for tiles in TILES + DEVICE_TILES[setup.device]]
    settings += [{"RUMINATE_GPU_WITHOUT": path} for path in FAST_PATHS[setup.device]]
    settings = [{}, *settings[: sizes.most_settings], *({"RUMINATE_CUDA_PTX": file} for file in setup.ptx_files)]
    runs = [shape for shape in sizes.shapes() for _ in range(sizes.runs)]
    lines = [f"milliseconds for a step of {sizes.race_layers} layers", "".join(f"{s:>14}" for s in sizes.shapes())]
    for setting in settings:
        times = defaultdict(list)
        for line in setup.gpu_steps("steps", setup.device, model, *runs, **setting).splitlines():
            step = json.loads(line)
            times[step["name"]].append(step["milliseconds"])
        medians = [statistics.median(times[shape][WARM_UPS:] or times[shape]) for shape in sizes.shapes()]
        name = " ".join(f"{variable}={value}" for variable, value in setting.items())
        lines.append("".join(f"{median:14.2f}" for median in medians) + f"  {name or 'the defaults'}")
    return "\n".join(lines)


def wait_for_peer(setup: Setup) -> None:
    log = setup.folder / PEER_LOG
    status = setup.folder / PEER_STATUS
    while log.exists() and not status.exists():
        time.sleep(1)
    if status.exists() and status.read_text().strip() != "0":
        raise Failure(f"the command of --build-peer failed:\n{log.read_text(errors='replace')[-4000:]}")


def race(setup: Setup) -> str:
    sizes = setup.sizes
    model = setup.model or setup.flash(sizes.race_layers)
    wait_for_peer(setup)
    context = str(sizes.context())
    peer = [setup.llama_server, "--model", model, "--ctx-size", context, "-ngl", "999", "-fa", "on"]
    peer += ["-np", str(max(sizes.streams)), "--kv-unified"]
    flags = ("--model", model, "--ctx", context, "--cache-tokens", context, "--draft", "off")
    with setup.serve(*flags) as ours, start_server(peer) as theirs:
        command = [sys.executable, str(ROOT / "benches/peers/race.py"), ours.url, theirs.url]
        command += ["--depths", f"0,{sizes.depth}", "--streams", ",".join(map(str, sizes.streams))]
        command += ["--prefill", str(sizes.prefill_tokens), "--decode", str(sizes.decode_tokens)]
        return run_program([*command, "--rounds", str(sizes.rounds)])
