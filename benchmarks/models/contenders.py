"""The ways to compile a model."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

from benchmarks.models.networks import Forward


@contextlib.contextmanager
def compiling(
    contender: str, model: nn.Module, options: dict[str, bool] | None = None
) -> Iterator[Callable]:
    """The model under that backend. Its first step, which compiles it, belongs in the block."""
    graphs = counters["stats"]["unique_graphs"]
    with _settings(contender, model.training):
        if contender == "postops":
            import torch_postops as tp

            # `against.py` also runs this with releases that have only the backend.
            whole = functools.partial(torch.compile, backend="postops")
            yield getattr(tp, "compile", whole)(model, options=options)
        else:
            # With fullgraph, a graph break raises instead of running eagerly.
            yield torch.compile(model, backend=contender, fullgraph=True, dynamic=False)
    if counters["stats"]["unique_graphs"] == graphs:
        raise RuntimeError(f"Dynamo compiled no graph for {contender}")


@contextlib.contextmanager
def nothing_compiles() -> Iterator[None]:
    frames = counters["frames"]["total"]
    yield
    if counters["frames"]["total"] != frames:
        raise RuntimeError("Dynamo compiled again while a step was measured")


def _settings(contender: str, training: bool) -> contextlib.AbstractContextManager:
    if contender != "inductor":
        return contextlib.nullcontext()
    from torch._inductor import config

    # Dynamo reads `freezing` too, and does not see torch.compile's `options`.
    # Without `fallback_random`, Inductor draws other dropout masks and cannot be checked.
    return config.patch(fallback_random=True) if training else config.patch(freezing=True)


def by_onnx_runtime(model: nn.Module, on_batch: Forward) -> Forward:
    """Exports the model as `on_batch` calls it. The result ignores the model that it is given."""
    import onnxruntime

    class Whole(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, batch: Tensor) -> Tensor:
            return on_batch(lambda _: self.model(batch))

    batches = []
    on_batch(lambda batch: (batches.append(batch.contiguous()), model(batch))[1])
    exported = torch.onnx.export(Whole().eval(), tuple(batches), dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its threads would go on spinning while the next contender runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    feed = {session.get_inputs()[0].name: batches[0].numpy()}
    return lambda _: torch.from_numpy(session.run(None, feed)[0])
