"""DDP, FSDP2 and DTensor in two processes match plain PyTorch in one."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    pytest.skip("this PyTorch has no gloo", allow_module_level=True)

from support import two_ranks

import torch_postops as tp

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 300


def run_ranks(directory):
    """For each process, the result or the traceback of every job."""
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        # DTensor breaks ties between strategies in the order of a set, and the ranks must agree.
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": os.pathsep.join(
            str(Path(module.__file__).parents[1]) for module in (tp, two_ranks)
        ),
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(two_ranks.RANKS):
            command = [sys.executable, "-m", two_ranks.__name__, directory, str(rank)]
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait(TIMEOUT_SECONDS) == 0
    return [torch.load(directory / f"{rank}.pt") for rank in range(two_ranks.RANKS)]


def complaint(found, expected):
    if isinstance(found, str):
        return found
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return None


# One test, since each xdist worker would start processes of its own for a shared fixture.
def test_two_processes_match_one(tmp_path):
    ranks = run_ranks(tmp_path)
    failures = []
    for job in two_ranks.JOBS:
        expected = two_ranks.run(job, fused=False)
        for rank, results in enumerate(ranks):
            if text := complaint(results[job], expected):
                failures.append(f"{job} on rank {rank}: {text}")
    assert not failures, "\n\n".join(failures)
