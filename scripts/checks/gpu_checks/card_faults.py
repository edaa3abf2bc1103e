"""Gives the emulated card the troubles of a real one, and expects a right reply or a clear exit."""

import re
import time
from pathlib import Path

from real_model.servers import Json

from .kernel_faults import QUESTION, require_right_reply
from .report import emulated_steps, events_of, read_report
from .setup import CHECKPOINTS, Check, Failure, Setup, environment, require

# What the placement leaves free on each card.
WORKING_BYTES = 3 << 29
PAGE_BYTES = 2 << 20


def graphs_that_do_not_fit(setup: Setup) -> str:
    output = setup.run(*QUESTION, EMULATOR_GRAPH_NODE_BYTES=str(1 << 40)).stdout
    require_right_reply(output, "will keep fewer CUDA graphs")
    require(output.count("fewer CUDA graphs") == 1, f"graphs were tried again:\n{output}")
    return "the kernels are launched directly"


def graphs_that_fill_the_card(setup: Setup) -> str:
    """A decode's graph takes all that is free, and then a prefill needs scratch memory."""

    def footprint(event: Json) -> int:
        unit = PAGE_BYTES if event["bytes"] > PAGE_BYTES / 2 else 512
        return -(-event["bytes"] // unit) * unit

    memory = 4 << 30
    args = ("steps", setup.device, str(CHECKPOINTS / "GLM-4.7-Flash"), "1x1@0", "1x1@1", "1x100@0")
    *earlier, decode, _ = emulated_steps(setup, *args, EMULATOR_MEMORY=str(memory))
    used = sum(footprint(event) for step in earlier for event in events_of(step.events, "alloc"))
    node_bytes = (memory - used) // len(decode.launches())
    env = {"EMULATOR_MEMORY": str(memory), "EMULATOR_GRAPH_NODE_BYTES": str(node_bytes)}
    *_, decode, prefill = emulated_steps(setup, *args, **env)
    require(len(events_of(decode.events, "graph_alloc")) == 1, "the decode got no graph")
    require(len(events_of(prefill.events, "graph_free")) == 1, "the card was not full")
    return "the graph made room"


def broken_graphs(setup: Setup) -> str:
    require_right_reply(setup.run(*QUESTION, EMULATOR_BROKEN_GRAPHS="1").stdout, "RUMINATE_GPU_WITHOUT=graphs")
    return "graphs are turned off"


def lost_card(setup: Setup) -> str:
    """The request is told why, and the server exits for its supervisor to start another, which has the disk cache."""
    reset = setup.folder / "reset"
    flags = ("--cache-tokens", "1024", "--cache-dir", str(setup.folder / "lost-cache"))
    body = {"prompt": list(range(100, 250)), "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    with environment("EMULATOR_RESET_FILE", str(reset)), setup.serve(*flags) as server:
        before = server.post("/v1/completions", body)
        while "\nruminate_disk_bytes 0\n" in server.open("/metrics").read().decode():
            time.sleep(0.05)
        reset.touch()
        try:
            answer = server.post("/v1/completions", body)
            raise Failure(f"a lost card answered {answer}")
        except OSError as error:
            require("503" in str(error) and "restart ruminate" in str(error), f"the error was: {error}")
        require(not server.is_ready(), "the server still reports that it is healthy")
        status = server.process.wait(timeout=30)
    require(status == 1, f"the server exited with {status}")
    with setup.serve(*flags) as server:
        after = server.post("/v1/completions", body)
    require(after["choices"] == before["choices"], f"after a restart, {before} became {after}")
    require(after["timings"]["cache_n"] > 0, f"the disk cache was lost: {after}")
    return "503, exit status 1, and the same reply from the disk cache after a restart"


def unloading(setup: Setup) -> str:
    """`--idle-unload` frees all that the card held. The second load reads the quantised copy that the first made."""
    report = setup.folder / "unloading-report"
    flags = ("--cache-tokens", "1024", "--cache-dir", str(setup.folder / "unloading-cache"), "--quantize", "q8_0")
    body = {"prompt": list(range(100, 170)), "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    answers = []
    with (
        environment("EMULATOR_REPORT", str(report)),
        environment("HF_ASSETS_CACHE", str(setup.folder / "copies")),
        setup.serve(*flags, "--idle-unload", "1") as server,
    ):
        for _ in range(2):
            answers.append(server.post("/v1/completions", body))
            deadline = time.monotonic() + 60
            while held := held_bytes(report):
                require(time.monotonic() < deadline, f"an idle server still holds {held} bytes of the card")
                time.sleep(0.2)
    before, after = answers
    require(bool(events_of(read_report(report), "alloc")), "nothing was allocated")
    require(after["choices"] == before["choices"], f"after unloading, {before} became {after}")
    require(after["timings"]["prompt_n"] == 1, f"the prompt was computed again: {after}")
    return "every allocation is freed, and the reply is the same from the disk cache"


def held_bytes(report: Path) -> int:
    events = read_report(report)
    signs = {"alloc": 1, "graph_alloc": 1, "free": -1, "graph_free": -1}
    return sum(sign * event["bytes"] for kind, sign in signs.items() for event in events_of(events, kind))


def further_cards(setup: Setup) -> str:
    """`--device auto` opens a second card only if the first is too small."""
    tokens = 1 << 20
    opened = []
    fit = setup.output("doctor", "--model", "demo")
    cache_bytes = 1e3 * float(re.findall(r"([\d.]+) KB of cache a token", fit)[0]) * tokens
    for share in (1.5, 0.8):
        report = setup.folder / f"cards-{share}"
        memory = str(int(WORKING_BYTES + share * cache_bytes))
        env = {"EMULATOR_DEVICES": "2", "EMULATOR_MEMORY": memory, "EMULATOR_REPORT": str(report)}
        output = setup.on("auto").run(*QUESTION[:3], "--cache-tokens", str(tokens), **env).stdout
        require_right_reply(output)
        opened.append(sorted({event["device"] for event in events_of(read_report(report), "context")}))
    require(opened == [[0], [0, 1]], f"with room and without, the cards that were opened are {opened}")
    return "one card while it has room, and then two"


def integrated_card(setup: Setup) -> str:
    """Its memory is the host's, whatever the driver says is free."""
    plans = []
    for is_integrated in ("0", "1"):
        env = {"EMULATOR_INTEGRATED": is_integrated, "EMULATOR_MEMORY": str(1 << 44)}
        plans.append(setup.run("doctor", "--model", "demo", "--cache-tokens", str(1 << 32), **env))
    require(plans[0].returncode == 0, f"a card of its own memory was refused:\n{plans[0].stdout}")
    require(plans[1].returncode != 0, f"the host's memory was counted twice:\n{plans[1].stdout}")
    return "a cache that the host cannot hold is refused"


CHECKS: list[Check] = [
    graphs_that_do_not_fit,
    graphs_that_fill_the_card,
    broken_graphs,
    lost_card,
    unloading,
    further_cards,
    integrated_card,
]
