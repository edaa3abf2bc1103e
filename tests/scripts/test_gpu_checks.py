"""The parts of scripts/check-gpu that decide whether time on a real card is wasted."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts/checks"))

from gpu_checks import command  # noqa: E402
from gpu_checks.deadline import RunningCheck  # noqa: E402
from gpu_checks.setup import Failure, Setup  # noqa: E402


def printing(tmp_path, text):
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\necho '{text}'\n")
    program.chmod(0o755)
    return Setup("cuda", str(program), tmp_path)


def test_the_summary_of_a_clean_sanitizer_is_no_error(tmp_path):
    assert "0 errors" in printing(tmp_path, "========= ERROR SUMMARY: 0 errors").output("doctor")


def test_an_error_in_the_log_is_one(tmp_path):
    with pytest.raises(Failure, match="kernel is wrong"):
        printing(tmp_path, "2026-01-02T03:04:05.678Z ERROR the Norm (rms) kernel is wrong").output("doctor")


def hanging(setup):
    subprocess.run(["sh", "-c", f"while :; do echo >> {setup.folder}/ticks; sleep 0.05; done"])


def test_a_check_that_hangs_is_stopped_with_what_it_started(tmp_path):
    ticks = tmp_path / "ticks"
    running = RunningCheck(hanging, Setup("cuda", "", tmp_path), 0)
    while not ticks.exists():
        time.sleep(0.05)
    outcome = running.wait()
    assert not outcome.passed and "stopped" in outcome.text
    time.sleep(0.2)
    before = ticks.read_text()
    time.sleep(0.3)
    assert ticks.read_text() == before


def test_no_check_outlasts_its_part(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "PART_SECONDS", 1.5)
    outcomes = dict(command.run_part({hanging: 3600, printing: 3600}, Setup("cuda", "", tmp_path), 1))
    assert "stopped" in outcomes[hanging].text
    assert "--only printing" in outcomes[printing].text
