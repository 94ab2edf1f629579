"""Measurements that need processes of their own."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from multiprocessing.connection import Connection
from threading import Barrier, Lock
from typing import TypeVar

import torch

from benchmarks import subjects
from benchmarks.harness import machine
from benchmarks.harness.contest import Comparison, Contest, Step, kernel_seconds
from benchmarks.harness.results import Row
from benchmarks.harness.subject import Settings

T = TypeVar("T")

_IMPORTED_ONCE = ["torch._dynamo", "torch_postops", "transformers.modeling_utils", "timm"]


def in_fresh_process(function: Callable[[], T], seconds: float | None = None) -> T:
    """The process has imported the libraries, and has compiled and run nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED_ONCE)
    ours, childs = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(function, childs))
    child.start()
    childs.close()
    try:
        if not ours.poll(seconds):
            raise TimeoutError(f"unfinished after {seconds:.0f} s")
        return ours.recv()
    except EOFError:
        raise ChildProcessError("the process ended without a result") from None
    finally:
        child.kill()
        child.join()


def _send_result(function: Callable[[], object], results: Connection) -> None:
    results.send(function())


def side_by_side(
    cases: Sequence[tuple[str, Comparison]], settings: Settings
) -> Iterator[tuple[str, Row]]:
    """Several processes compile at once, and then take turns on the GPU.

    Each case, and each row that is given back, comes with the name of its subject.
    """
    groups: dict[tuple[str, str], list[str]] = {}
    for subject, case in cases:
        groups.setdefault((subject, case.process or case.title), []).append(case.title)
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(groups), spawn) as pool:
        turns = manager.Barrier(len(groups)), manager.Lock()
        futures = {
            pool.submit(_measure_group, subject, titles, settings, *turns): subject
            for (subject, _), titles in groups.items()
        }
        for future in as_completed(futures):
            yield from ((futures[future], row) for row in future.result())


def _measure_group(
    subject: str, titles: list[str], settings: Settings, all_are_ready: Barrier, turn: Lock
) -> list[Row]:
    torch.set_num_threads(1)
    cases = [case for case in subjects.load(subject).cases(settings) if case.title in titles]
    contests = [Contest(case, settings, Row(case.work, case.size)) for case in cases]

    def run(name: str, stage: Callable[[Contest], None]) -> None:
        for contest in contests:
            if not contest.row.errors.keys() & {"setup", "check"}:
                with contest.row.attempt(name):
                    stage(contest)
        torch.cuda.empty_cache()

    with machine.using(settings.device):
        run("setup", partial(Contest.prepare, run=_when_there_is_room))
        all_are_ready.wait()
        with turn:
            run("check", Contest.check)
            run("timing", Contest.time)
        all_are_ready.wait()
        if settings.device == "cuda":
            # The profiler takes seconds to start, and slows every launch from then on.
            kernel_seconds(lambda: None)
        all_are_ready.wait()
        with turn:
            run("memory", Contest.read_memory)
            run("profile", Contest.read_kernels)
    return [contest.row for contest in contests]


def _when_there_is_room(step: Step, attempts: int = 60) -> None:
    """The other processes hold memory only while their own first steps run."""
    for attempt in reversed(range(attempts)):
        try:
            step()
            return
        except torch.OutOfMemoryError:
            if attempt == 0:
                raise
        finally:
            torch.cuda.empty_cache()
        torch.cuda.empty_cache()  # The error held the step's tensors until now.
        time.sleep(1)
