"""Calls in a fresh process, with its own imports and heap, and empty compiler caches."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def in_fresh_process(function: Callable[..., T], *args: object) -> T:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="postops-") as cache,
        ProcessPoolExecutor(1, spawn, initializer=_use_cache, initargs=(cache,)) as pool,
    ):
        return pool.submit(function, *args).result()


def _use_cache(directory: str) -> None:
    # Inductor keeps its precompiled headers under the temporary directory, wherever its cache is.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = tempfile.tempdir = directory
