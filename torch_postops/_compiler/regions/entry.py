"""`tp.compile`."""

from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from torch_postops._compat import pytorch
from torch_postops._compiler.regions.structure import read_structure

Model = TypeVar("Model", bound=nn.Module)


def compile(model: Model, options: Mapping[str, object] | None = None) -> Model:
    """Runs the model through `backend="postops"` from its next call on, and returns it.

    It does what `model.compile(backend="postops", options=options)` does, with a shorter wait: each
    kind of repeated block is traced once. The model keeps its type, its state dict and its methods.
    A copy or a pickle of it is not compiled.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile: model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"compile: options must be a dict or None, got {type(options).__name__}")
    # These import Dynamo, which is slow.
    from torch_postops._compiler.options import Options
    from torch_postops._compiler.regions.running import install_regions, region_of

    structure, chosen = read_structure(model), Options.read(None, options or {})
    earlier = region_of(model)
    if earlier is None or not earlier.model.follows(structure, chosen):
        for module in model.modules():
            if module is model or region_of(module):
                pytorch.set_compiled_call(module, None)
        install_regions(structure, chosen)
    return model
