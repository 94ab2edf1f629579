"""Times each model through this checkout's backend and through another's, to find a slower row.

Two builds cannot share a process, so each has its own, and they take turns.
"""

import argparse
import contextlib
import copy
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import machine, tables
from benchmarks.models.cases import CASES, MODELS, Case
from benchmarks.models.contenders import compiling
from benchmarks.models.measure import Step, trained_parameters
from benchmarks.models.report import TITLES

ROOT = Path(__file__).parents[2]
PAUSE_SECONDS = 0.02  # The other process's threads spin for a while after their last work.


def serve(checkout: Path, connection: Connection) -> None:
    """Compiles each case that arrives, and times one step for each None."""
    sys.path.insert(0, str(checkout))
    import torch_postops

    machine.warm_allocator()
    connection.send(torch_postops.__version__)
    with contextlib.suppress(EOFError):  # The table is done.
        while True:
            if (case := connection.recv()) is not None:
                step = compiled_step(case)
            start = time.perf_counter()
            step()
            connection.send(time.perf_counter() - start)


def compiled_step(case: Case) -> Step:
    torch.compiler.reset()
    torch.set_grad_enabled(case.trains)
    original, on_batch = case.build()
    model = copy.deepcopy(original)
    with compiling("postops", model, case.options) as call:
        step = Step(call, on_batch, trained_parameters(model), case.table == "autocast")
        step()
    return step


def start_server(checkout: Path) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(checkout, theirs), daemon=True).start()
    return ours


def measure(case: Case, servers: list[Connection], rounds: int) -> list[list[float]]:
    for server in servers:
        server.send(case)
    for server in servers:
        server.recv()
    samples: dict[Connection, list[float]] = {server: [] for server in servers}
    for count in range(rounds):
        for server in reversed(servers) if count % 2 else servers:
            time.sleep(PAUSE_SECONDS)
            server.send(None)
            samples[server].append(server.recv())
    return list(samples.values())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.models.against", description=__doc__)
    parser.add_argument("checkout", type=Path, help="another checkout, built for this PyTorch")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--table", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    if not any(args.checkout.glob("torch_postops/_C*.so")):
        parser.error(f"{args.checkout} has no built torch_postops; run `make build` there")

    servers = [start_server(checkout) for checkout in (ROOT, args.checkout.resolve())]
    ours, theirs = (server.recv() for server in servers)
    print(tables.machine_line(machine.describe("cpu")))
    columns = ["model", "table", "batch", f"{ours}, ms", f"{theirs}, ms", "x"]
    print(tables.heading(f"One step, beside version {theirs}", columns), flush=True)
    score = tables.Score()
    for case in CASES:
        if case.model in args.model and case.table in args.table:
            seconds = measure(case, servers, args.rounds)
            cells = [*(tables.time_cell(s, 1e-3) for s in seconds), score.speed_cell(*seconds, 1.0)]
            print(tables.row([case.title, case.table, str(case.batch), *cells]), flush=True)
    print(score.summary())


if __name__ == "__main__":
    main()
