"""Counts what a step costs at GLM-4.7-Flash's widths, from the emulator's report."""

import tempfile
from pathlib import Path

from real_model.servers import Json

from .counts import COUNTS, LIMITS
from .report import FlashSteps, Step, events_of, read_report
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
# A layer's launches for one token, and for more than eight. CUDA joins jobs that Metal launches side by side.
DECODE_LAUNCHES = {"cuda": 10, "metal": 20}
TILE_LAUNCHES = {"cuda": 20, "metal": 22}


def transfer_figures(setup: Setup, events: list[Json]) -> list[tuple[str, float, float]]:
    figures: list[tuple[str, float, float]] = [
        ("uploads", len(events_of(events, "upload")), 2),
        ("read-backs", len(events_of(events, "read_back")), 1),
        ("bytes read back", sum(event["bytes"] for event in events_of(events, "read_back")), 8192),
        ("allocations", len(events_of(events, "alloc")), 0),
    ]
    if setup.device == "cuda":
        direct = [launch for launch in events_of(events, "launch") if not launch["in_graph"]]
        figures.append(("graph launches", len(events_of(events, "graph_launch")), 1))
        figures.append(("kernels outside the graph", len(direct), 0))
    return figures


def decode_figures(setup: Setup, depth: int, step: Step) -> list[tuple[str, float, float]]:
    layer = step.last_layer()
    needed = LAYER_BYTES + (depth + 1) * KV_BYTES_PER_TOKEN
    read = sum(launch["distinct_bytes_read"] for launch in layer)
    require(read >= needed, f"a layer read {read} bytes, fewer than its weights and KV: these are not its launches")
    figures = [
        ("kernels in a layer", len(layer), DECODE_LAUNCHES[setup.device]),
        ("bytes read over those needed", read / needed, 1.15),
    ]
    if setup.device == "cuda":
        # The output projection is the fourth launch: after attention, its merge and the values' up-projection.
        instructions = layer[3]["warp_instructions"] / OUTPUT_PROJECTION_WEIGHTS
        require(layer[3]["distinct_bytes_read"] // (OUTPUT_PROJECTION_WEIGHTS * Q4_K) == 1, "that is another product")
        figures.append(("warp instructions for each Q4_K weight", instructions, 0.30))
    return figures + transfer_figures(setup, step.events)


def require_budgets(title: str, figures: list[tuple[str, float, float]]) -> str:
    for name, value, budget in figures:
        require(value <= budget, f"{title}: {name}: {value:.4g}, where {budget} are allowed")
    return f"{title}: " + "; ".join(f"{name} {value:.4g}" for name, value, _ in figures)


def flash(setup: Setup) -> str:
    steps = FlashSteps.run(setup)
    lines = [
        require_budgets(f"decode at depth {depth}", decode_figures(setup, depth, step))
        for depth, step in [(1, steps.shallow), (steps.DEPTH, steps.deep)]
    ]
    for title, step in [("16 streams", steps.sixteen_streams), ("prefill", steps.prefill)]:
        lines.append(
            require_budgets(title, [("kernels in a layer", len(step.last_layer()), TILE_LAUNCHES[setup.device])])
        )
    counts = COUNTS[setup.device](setup, steps)
    limits = LIMITS[setup.device]
    lines.append(require_budgets("counts", [(name, counts[name], limit) for name, limit in limits.items()]))
    return "\n".join(lines)


def served(setup: Setup) -> str:
    """The whole server adds nothing to a decode step, with sampling as clients ask for it."""
    body = {"prompt": "[gMASK]<sop><|user|>Say tiger.<|assistant|>", "max_tokens": 8, "top_p": 0.95, "seed": 1}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        with environment("EMULATOR_REPORT", str(report)), setup.serve("--ctx", "1024", "--draft", "off") as server:
            server.post("/v1/completions", body | {"ignore_eos": True})
            events = read_report(report)
    # Each token's step ends in a selection of logits, with a block for its one row.
    ends = [
        index for index, event in enumerate(events) if event.get("kernel") == "select_best" and event["grid"][0] == 1
    ]
    return require_budgets("a served token", transfer_figures(setup, events[ends[-2] : ends[-1]]))


CHECKS: list[Check] = [flash, served]
