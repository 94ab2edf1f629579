"""PyTorch's private Python API, with `dynamo/`. Check both against each new release.

Tested on 2.11, 2.14 and 2.16. Dynamo is slow to import, so only the functions that need it do.
"""

import contextlib
import functools
import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, cast
from unittest import mock

import torch
import torch.compiler.config
from torch import Tensor
from torch._prims_common import (
    is_contiguous_for_memory_format_or_false,
    make_channels_last_2d_strides_for,
    make_contiguous_strides_for,
    suggest_memory_format,
)
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "is_exporting", "tree_leaves", "tree_map_only"]

FOLDER = os.path.dirname(torch.__file__) + os.sep
NOT_THE_PROGRAM = (FOLDER, str(Path(__file__).parents[1]) + os.sep)  # PyTorch's files, and ours


def is_in_pytorch(function: object) -> bool:
    """By the name of its module."""
    return str(getattr(function, "__module__", "")).partition(".")[0] == "torch"


# The state of the running thread.

if torch.__version__ >= "2.13":
    from torch.compiler import is_exporting
else:

    def is_exporting() -> bool:
        # In PyTorch 2.11, Dynamo takes the public function to be always true. 2.16 has no flag.
        return torch.compiler._is_exporting_flag


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def recording_unseen() -> Iterator[None]:
    """Autograd records, with no autocast, dispatch mode or saved-tensor hook of the program's."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        with _disable_current_modes(), torch._C._DisableAutocast(), torch.enable_grad():
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


in_func_transform = torch._C._are_functorch_transforms_active
dispatch_mode_count = torch._C._len_torch_dispatch_stack


def is_transforming() -> bool:
    """Under `torch.func`, forward AD, or a trace by FX or TorchScript."""
    is_traced = is_fx_symbolic_tracing() or torch._C._is_tracing()
    return in_func_transform() or in_forward_ad() or is_traced


def in_selective_checkpoint() -> bool:
    return dispatch_mode_count() > 0 and any(
        type(mode).__module__ == "torch.utils.checkpoint"
        for mode in _get_current_dispatch_mode_stack()
    )


def autocast_dtype(device: str) -> torch.dtype | None:
    """None where autocast is off, or does not exist for this type of device."""
    # In PyTorch 2.11, Dynamo cannot trace the question.
    exists = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    return (
        torch.get_autocast_dtype(device) if exists and torch.is_autocast_enabled(device) else None
    )


# Tensors.

is_view = Tensor._is_view
has_storage = torch._C._has_storage
is_laid_out_as = is_contiguous_for_memory_format_or_false
STANDARD_STRIDES: dict[torch.memory_format, Callable[..., Any]] = {
    torch.contiguous_format: make_contiguous_strides_for,
    torch.channels_last: make_channels_last_2d_strides_for,
}


def attention_is_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> bool:
    """Whether `scaled_dot_product_attention` would run without holding the scores."""
    # Where the program has forbidden the plain form, the question itself may warn and raise.
    may_ask = bool(torch.backends.cuda.math_sdp_enabled())  # type: ignore[no-untyped-call]
    plain: int = torch._C._SDPBackend.MATH.value
    return may_ask and torch._fused_sdp_choice(query, key, value, mask, **options) != plain


def suggests_channels_last(tensor: Tensor) -> bool:
    """As convolutions ask it, which also tells for a weight of one pixel."""
    return suggest_memory_format(tensor) != torch.contiguous_format


def storage_id(storage: torch.UntypedStorage) -> int:
    """The address of its C++ object, by which the extension names it too."""
    return int(storage._cdata)


def untracked_view(contiguous: Tensor) -> Tensor:
    """The same memory, which autograd takes for a tensor of its own."""
    alias: Tensor = torch.ops.aten._unsafe_view.default(contiguous, contiguous.shape)
    return alias


def size_hint(size: int | torch.SymInt) -> int | None:
    """The size in the call that is being compiled, or None where it depends on data."""
    hint: Any = size if isinstance(size, int) else size.node.hint
    return hint if isinstance(hint, int) else None


def hints_in(value: Any) -> Any:
    """With each symbolic number as it is in the call that is being compiled."""
    if isinstance(value, (tuple, list)):
        return [hints_in(item) for item in value]
    is_symbolic = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return value.node.hint if is_symbolic else value


def size_for(size: int | torch.SymInt, each_symbol: int) -> int:
    """What the size is where every symbol in it has this value."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    try:
        return max(int(expression.subs(dict.fromkeys(expression.free_symbols, each_symbol))), 1)
    except (ZeroDivisionError, TypeError):
        return each_symbol


def saved_tensors_behind(results: Sequence[Tensor]) -> list[Tensor]:
    """All that PyTorch's own nodes in the results' autograd graph have saved."""
    waiting: list[Any] = [result.grad_fn for result in results]
    seen, saved = set(), []
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            saved += [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
    return [value for value in tree_leaves(saved) if isinstance(value, Tensor)]


int8_matmul = torch._int_mm
# Without these instructions, that function is a scalar loop.
CPU_MULTIPLIES_INT8 = torch.cpu._is_vnni_supported() and torch._C._has_mkldnn


# What Dynamo's graphs hold.

BUILTIN_LAYER_FUNCTIONS = torch._C._nn
INERT_FUNCTIONS = (
    *(torch._C._log_api_usage_once, torch._assert, torch._check),
    *(torch.ops.aten.numpy_T, torch.ops.aten.mT),  # Dynamo's spellings of `x.T` and `x.mT`
)
GRAD_MODE_SWITCH = torch._C._set_grad_enabled

# Higher-order operators, by name. They take their bodies as their first arguments.
CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def example_value(node: Node) -> Any:
    return node.meta.get("example_value")


def set_example_value(node: Node, value: Any) -> None:
    node.meta["example_value"] = value


def fake_mode_of(example: Any) -> contextlib.AbstractContextManager[object]:
    return cast(contextlib.AbstractContextManager[object], example.fake_mode)


def forget_real_inputs(graph: Graph) -> None:
    """Dynamo's placeholders refer to the tensors of the call that it traced."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)


def is_module_state(placeholder: Node) -> bool:
    """Whether it is a parameter or a buffer. Inside a body, only its name tells."""
    return "_parameters_" in placeholder.name or "_buffers_" in placeholder.name


def is_parameter(node: Node) -> bool:
    return node.op == "placeholder" and isinstance(example_value(node), torch.nn.Parameter)


def checkpoint_context(body: GraphModule) -> Callable[..., Any] | None:
    """The `context_fn` that the user gave to `checkpoint`."""
    return body.meta.get("_checkpoint_context_fn")


# The compiler's caches.


def add_to_cache_keys(suffix: str) -> None:
    """Makes `torch.compiler.config.cache_key_tag` end with `suffix` whenever it is read.

    Setting the tag would reach only this thread, and only until the user sets it again.
    """

    def tag(config: Any) -> str:
        given: str = config.__getattr__("cache_key_tag")
        return given if suffix in given else given + suffix

    # Each of PyTorch's config modules has a class of its own.
    config_class: Any = type(torch.compiler.config)
    config_class.cache_key_tag = property(tag)


def eager_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Runs its hooks and `forward`, even if it is compiled."""
    return module._call_impl


def compiled_call(module: object) -> Callable[..., Any] | None:
    """What runs in the place of that. `Module.compile` sets it, and a copy does not get it."""
    return getattr(module, "__dict__", {}).get("_compiled_call_impl")


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = call  # A wrapper would pass an attribute on.


def hide_from_global_hooks(graph: GraphModule) -> None:
    """They are for the program's modules. A lazy graph's `forward` would call them too."""
    _LazyGraphModule.force_recompile(graph)
    set_compiled_call(graph, graph.forward)


def saved_without_hooks(node: Any) -> list[Tensor]:
    """What one of autograd's nodes holds as it is. Reading it runs no hook."""
    saved = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    return [
        x.data
        for x in tree_leaves(saved)
        if x is not None and x.unpack_hook is None and isinstance(x.data, Tensor)
    ]


def is_compiled_function(function: object) -> bool:
    """Whether `torch.compile` made it."""
    names = "_torchdynamo_inline", "_torchdynamo_orig_callable"
    return type(function) is FunctionType and all(name in vars(function) for name in names)


def uncompiled(model: Any) -> Any:
    """What `torch.compile(model)` or `model.compile()` wrapped."""
    if is_compiled_function(model):
        return model._torchdynamo_orig_callable
    model = getattr(model, "_orig_mod", model)
    return eager_call(model) if compiled_call(model) else model


OUR_BREAK = "torch_postops ends the graph"


def graph_break_count() -> int:
    """Without those that `tp.compile` makes on purpose."""
    from torch._dynamo.utils import counters

    return sum(n for reason, n in counters["graph_break"].items() if OUR_BREAK not in reason)


def isolated_recompiles() -> dict[str, Any]:
    """Options by which a compiled function uses up no other's recompilations. 2.11 has none."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if can_isolate else {}


def leaving_the_process_unpatched() -> contextlib.AbstractContextManager[object]:
    """Setting up a compiled function would otherwise stop `torch.distributions` from checking."""
    from torch._dynamo.eval_frame import TorchPatcher

    return mock.patch.object(TorchPatcher, "patch", lambda: None)


def history_of_sizes() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Inside this block, Dynamo makes a symbol only of what has changed inside the same block."""
    from torch._dynamo import pgo

    return functools.partial(mock.patch.object, pgo, "_CODE_STATE", defaultdict(pgo.CodeState))


@contextlib.contextmanager
def compiled_apart(function: Callable[..., Any], backend: Any) -> Iterator[Callable[..., Any]]:
    """`torch.compile`, without using up recompilations or making later sizes dynamic."""
    from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
    from torch._dynamo import convert_frame

    def traced_code() -> list[CodeType]:
        return [code for reference in convert_frame.input_codes.seen if (code := reference())]

    in_use = {id(code): code for code in traced_code() if _debug_get_cache_entry_list(code)}
    try:
        with leaving_the_process_unpatched():
            compiled = torch.compile(function, backend=backend, **isolated_recompiles())
        with history_of_sizes()():
            yield compiled
    finally:
        for code in traced_code():
            if id(code) not in in_use:
                reset_code(code)
