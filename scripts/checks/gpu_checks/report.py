"""Runs `gpu_steps` under the emulator, and reads what the emulator reports."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from real_model.servers import Json

from .setup import Setup

# An RTX 4090's multiprocessors. The more there are, the more ways work is split.
MULTIPROCESSORS = "128"


@dataclass
class Step:
    """What `gpu_steps` says of a step, and the emulator's events during it."""

    mark: Json
    events: list[Json]

    def launches(self) -> list[Json]:
        return events_of(self.events, "launch")

    def last_layer(self) -> list[Json]:
        """The launches from the last attention but one up to the last: one whole layer of experts."""
        launches = self.launches()
        starts = [index for index, launch in enumerate(launches) if launch["kernel"].startswith("attend")]
        return launches[starts[-2] : starts[-1]]


def read_report(path: Path) -> list[Json]:
    """A server that still runs may be in the middle of a line."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def events_of(events: list[Json], kind: str) -> list[Json]:
    return [event for event in events if event["event"] == kind]


def emulated_steps(setup: Setup, *args: str, **env: str) -> list[Step]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report")
        setup.gpu_steps(*args, EMULATOR_REPORT=str(report), EMULATOR_MULTIPROCESSORS=MULTIPROCESSORS, **env)
        events = read_report(report)
    ends = [index for index, event in enumerate(events) if event["event"] == "step"]
    return [Step(events[end], events[start + 1 : end]) for start, end in zip([-1, *ends], ends, strict=False)]


@dataclass
class FlashSteps:
    """Steps of a model with GLM-4.7-Flash's widths: one dense layer, and two of experts."""

    LAYERS = 3
    DEPTH = 32768

    shallow: Step
    deep: Step
    sixteen_streams: Step
    prefill: Step

    @classmethod
    def run(cls, setup: Setup) -> "FlashSteps":
        shapes = ["1x1@0", "1x1@1", f"1x1@{cls.DEPTH}", "16x1@1024", "1x9@1024"]
        _load, _warm_up, *steps = emulated_steps(setup, "steps", setup.device, setup.flash(cls.LAYERS), *shapes)
        return cls(*steps)
