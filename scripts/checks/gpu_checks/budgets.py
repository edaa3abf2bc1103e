"""Counts what a step costs at GLM-4.7-Flash's widths, from the emulator's report."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from real_model.servers import Json

from .setup import Check, Setup, environment, require

# Bytes for each weight, from the formats' blocks.
F32, Q8_0, Q4_K, Q5_K, Q6_K = 4, 34 / 32, 144 / 256, 176 / 256, 210 / 256
OUTPUT_PROJECTION_WEIGHTS = 2048 * 5120
# What a token must read of one layer of experts in a Q4_K_M file.
LAYER_BYTES = (
    (768 * 2048 + 5120 * 768 + OUTPUT_PROJECTION_WEIGHTS) * Q4_K
    + (576 * 2048 + 20 * 512 * 192 + 20 * 256 * 512) * Q8_0
    + 64 * 2048 * F32
    + 4 * 3 * 1536 * 2048 * Q4_K
    + 1536 * 2048 * (2 * Q5_K + Q6_K)
)
KV_BYTES_PER_TOKEN = 576 * 2
# An RTX 4090's multiprocessors. The more there are, the more ways attention is split.
MULTIPROCESSORS = "128"


def read_report(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def events_of(events: list[Json], kind: str) -> list[Json]:
    return [event for event in events if event["event"] == kind]


def flash_steps(setup: Setup) -> list[tuple[Json, list[Json]]]:
    """Each step's mark, and its events."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        env = os.environ | {"EMULATOR_REPORT": str(report), "EMULATOR_MULTIPROCESSORS": MULTIPROCESSORS}
        subprocess.run([Path(setup.binary).parent / "examples/gpu_steps", setup.device], env=env, check=True)
        events = read_report(report)
    marks = [index for index, event in enumerate(events) if event["event"] == "step"]
    return [(events[start], events[start + 1 : end]) for start, end in zip(marks, marks[1:], strict=False)]


def last_layer(events: list[Json]) -> list[Json]:
    """The launches from the last attention but one up to the last: one whole layer of experts."""
    launches = events_of(events, "launch")
    starts = [index for index, launch in enumerate(launches) if launch["kernel"].startswith("attend")]
    return launches[starts[-2] : starts[-1]]


def transfer_figures(events: list[Json]) -> list[tuple[str, float, float]]:
    return [
        ("uploads", len(events_of(events, "upload")), 2),
        ("read-backs", len(events_of(events, "read_back")), 1),
        ("bytes read back", sum(event["bytes"] for event in events_of(events, "read_back")), 8192),
        ("allocations", len(events_of(events, "alloc")), 0),
        ("graph launches", len(events_of(events, "graph_launch")), 1),
        ("kernels outside the graph", sum(not launch["in_graph"] for launch in events_of(events, "launch")), 0),
    ]


def decode_figures(setup: Setup, depth: int, events: list[Json]) -> list[tuple[str, float, float]]:
    layer = last_layer(events)
    needed = LAYER_BYTES + (depth + 1) * KV_BYTES_PER_TOKEN
    read = sum(launch["distinct_bytes_read"] for launch in layer)
    require(read >= needed, f"a layer read {read} bytes, fewer than its weights and KV: these are not its launches")
    figures = [("kernels in a layer", len(layer), 12), ("bytes read over those needed", read / needed, 1.15)]
    if setup.device == "cuda":
        # The output projection is the fourth launch: after attention, its merge and the values' up-projection.
        instructions = layer[3]["warp_instructions"] / OUTPUT_PROJECTION_WEIGHTS
        require(layer[3]["distinct_bytes_read"] // (OUTPUT_PROJECTION_WEIGHTS * Q4_K) == 1, "that is another product")
        figures.append(("warp instructions for each Q4_K weight", instructions, 0.30))
    return figures + transfer_figures(events)


def require_budgets(title: str, figures: list[tuple[str, float, float]]) -> str:
    for name, value, budget in figures:
        require(value <= budget, f"{title}: {name}: {value:.4g}, where {budget} are allowed")
    return f"{title}: " + "; ".join(f"{name} {value:.4g}" for name, value, _ in figures)


def flash(setup: Setup) -> str:
    lines = []
    for mark, events in flash_steps(setup):
        title = f"{mark['name']} at depth {mark['depth']}"
        if mark["name"] == "decode":
            lines.append(require_budgets(title, decode_figures(setup, mark["depth"], events)))
        elif mark["name"] == "prefill":
            lines.append(require_budgets(title, [("kernels in a layer", len(last_layer(events)), 20)]))
    require(len(lines) == 3, f"some steps are missing from the report: {lines}")
    return "\n".join(lines)


def served(setup: Setup) -> str:
    """The whole server adds nothing to a decode step, with sampling as clients ask for it."""
    body = {"prompt": "[gMASK]<sop><|user|>Say tiger.<|assistant|>", "max_tokens": 8, "top_p": 0.95, "seed": 1}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        with environment("EMULATOR_REPORT", str(report)), setup.serve("--ctx", "1024", "--draft", "off") as server:
            server.post("/v1/completions", body | {"ignore_eos": True})
            events = read_report(report)
    graphs = [index for index, event in enumerate(events) if event["event"] == "graph_launch"]
    return require_budgets("a served token", transfer_figures(events[graphs[-2] : graphs[-1]]))


CHECKS: list[Check] = [flash, served]
