"""The counts that CUDA's speed is expected to depend on, from the emulator and from the machine code for sm_89."""

from itertools import accumulate

from real_model.servers import Json

from .machine_code import kernel_resources
from .report import MULTIPROCESSORS, FlashSteps, Step, emulated_steps
from .setup import Setup, require

CUDA_LIMITS = {
    "live_graphs": 32,
    "launches_recorded_per_replayed_token": 10,
    "launches_per_layer": 10,
    "dependent_load_rounds": 4,
    "selection_loads_per_warp": 50,
    "matvec_registers": 64,
    "instructions_per_imma": 35,
    "underfilled_products_at_16_tokens": 0,
}
DRAFTING_STEPS = 20_000
# The source of the norms, the rotation, attention's queries, the merge of its splits, and the sum of the experts.
ROW_FILES = {"norm.h", "rope.h", "queries.h", "merge.h", "rows.h"}


def live_graphs(setup: Setup) -> int:
    args = ("drafting", setup.device, setup.flash(FlashSteps.LAYERS), str(DRAFTING_STEPS))
    [step] = emulated_steps(setup, *args, EMULATOR_DRY_RUN="1")
    changes = {"graph_alloc": 1, "graph_free": -1}
    return max(accumulate(changes.get(event["event"], 0) for event in step.events))


def dependent_load_rounds(launches: list[Json]) -> int:
    rounds = [launch["load_rounds"] for launch in launches]
    unseen = ROW_FILES - {file for by_file in rounds for file in by_file}
    require(not unseen, f"no load was counted in {unseen}")
    # A mat-vec that shares a launch with a norm takes that norm itself, while it stages its input.
    in_matvecs = [by_file.get("matvec_inputs.h", 0) for by_file in rounds if "norm.h" in by_file]
    return max(in_matvecs + [by_file.get(file, 0) for by_file in rounds for file in ROW_FILES])


def matvec_registers(setup: Setup, decode: Step) -> int:
    """The most of any kernel that a decoded token's products run in."""
    registers = {name: used.registers for name, used in kernel_resources(setup.binary)["sm_89"].items()}
    return max(registers[launch["kernel"]] for launch in decode.launches() if "jobs" in launch["kernel"])


def instructions_per_imma(setup: Setup) -> float:
    """The rounding of the inputs counts too."""
    [step] = emulated_steps(setup, "tile", setup.device)
    instructions = sum(launch["warp_instructions"] for launch in step.launches())
    return round(instructions / sum(launch["matrix_instructions"] for launch in step.launches()), 1)


def underfilled_products(layer: list[Json]) -> int:
    large = [launch for launch in layer if "tiles" in launch["kernel"] and launch["distinct_bytes_read"] > 1e6]
    require(len(large) > 0, "no product ran in tiles")
    return sum(launch["matrix_blocks"] < int(MULTIPROCESSORS) for launch in large)


def cuda_counts(setup: Setup, steps: FlashSteps) -> dict[str, float]:
    launches = steps.shallow.launches() + steps.deep.launches() + steps.sixteen_streams.launches()
    selections = [launch for launch in launches if launch["kernel"] == "select_best"]
    return {
        "live_graphs": live_graphs(setup),
        "launches_recorded_per_replayed_token": steps.deep.mark["launches_recorded"],
        "launches_per_layer": len(steps.deep.last_layer()),
        "dependent_load_rounds": dependent_load_rounds(launches),
        "selection_loads_per_warp": max(launch["most_loads"] for launch in selections),
        "matvec_registers": matvec_registers(setup, steps.deep),
        "instructions_per_imma": instructions_per_imma(setup),
        "underfilled_products_at_16_tokens": underfilled_products(steps.sixteen_streams.last_layer()),
    }
