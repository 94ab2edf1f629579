"""The plumbing of `make gpu-check`, with stand-ins for Python and compute-sanitizer."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

STAND_IN = """#!/bin/sh
echo "$*" >> "$LOG"
case "$*" in *"$HANG"*) exec sleep 60;; *"$FAIL"*) exit 1;; esac
"""
BUILD = "build_ext"
PARTS = ("-n 2", "test_large", "--shard 1/2", "--shard 2/2", "accuracy", "chains", "gpu_models")


@pytest.fixture
def make(tmp_path):
    """Returns whether the target succeeded, and the commands that it ran."""
    for name in ("python", "compute-sanitizer"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    log = tmp_path / "log"

    def make(*arguments, fail="no command", hang="no command"):
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        result = subprocess.run(
            ["make", "PYTHON=python", "GPU_JOBS=2", *arguments],
            cwd=Path(__file__).parents[2],
            env={"PATH": path, "LOG": str(log), "FAIL": fail, "HANG": hang},
            capture_output=True,
            check=False,
        )
        text = log.read_text()
        return result.returncode == 0, [p for p in (BUILD, *PARTS) for _ in range(text.count(p))]

    return make


def test_builds_once_and_runs_every_part(make):
    assert make("gpu-check") == (True, [BUILD, *PARTS])


@pytest.mark.parametrize("part", PARTS)
def test_failed_part_fails_the_whole_but_stops_no_other(make, part):
    assert make("gpu-check", fail=part) == (False, [BUILD, *PARTS])


def test_part_that_hangs_is_stopped(make):
    assert make("gpu-check", "GPU_TIME_LIMIT=2s", hang="test_large") == (False, [BUILD, *PARTS])


def test_nothing_runs_on_a_failed_build(make):
    assert make("gpu-check", fail=BUILD) == (False, [BUILD])


def test_part_runs_alone(make):
    assert make("gpu-accuracy") == (True, [BUILD, "accuracy"])
