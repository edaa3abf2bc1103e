"""Runs a check in a process group of its own, so that a timeout ends it with all that it started."""

import multiprocessing
import os
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from .setup import Check, Failure, Setup


@dataclass
class Outcome:
    passed: bool
    seconds: float
    text: str


def run_and_send(check: Check, setup: Setup, results: Connection) -> None:
    os.setpgid(0, 0)
    try:
        results.send((True, check(setup)))
    # A server that does not start raises SystemExit.
    except (Failure, OSError, SystemExit) as error:
        results.send((False, str(error)))
    except Exception:
        results.send((False, traceback.format_exc()))


class RunningCheck:
    def __init__(self, check: Check, setup: Setup, seconds: float) -> None:
        self.seconds = seconds
        self.started = time.monotonic()
        self.results, sender = multiprocessing.Pipe(duplex=False)
        # Not forked, as the command may have threads.
        self.process = multiprocessing.get_context("spawn").Process(target=run_and_send, args=(check, setup, sender))
        self.process.start()
        sender.close()

    def wait(self) -> Outcome:
        try:
            if self.results.poll(self.started + self.seconds - time.monotonic()):
                passed, text = self.results.recv()
            else:
                passed, text = False, f"it was stopped after its {self.seconds:.0f} seconds"
        except EOFError:
            passed, text = False, "its process died"
        finally:
            self.stop()
        return Outcome(passed, time.monotonic() - self.started, text)

    def stop(self) -> None:
        assert self.process.pid is not None
        # The group is missing if the process has not come to making it.
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        # A process that is stuck in the GPU's driver outlives even that.
        self.process.join(5)
