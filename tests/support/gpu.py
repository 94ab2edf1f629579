"""Streams and graphs, which need a real GPU, and synchronisation, which the simulator counts."""

import contextlib

import torch


@contextlib.contextmanager
def synchronisation_forbidden(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    from simulated_cuda.counting import counting

    with counting() as counts:
        yield
    assert counts.synchronisations == 0


@contextlib.contextmanager
def on_a_late_stream(device):
    """What runs in the block waits on its stream. Work on any other would overtake it."""
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(200_000_000)
        yield
    torch.cuda.synchronize(device)


def captured(function):
    """Gives a function that replays this one's kernels, and returns copies of its results."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return lambda: (graph.replay(), [result.clone() for result in results])[1]
