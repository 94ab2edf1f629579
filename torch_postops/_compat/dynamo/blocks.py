"""The nodes that `with` blocks leave in Dynamo's graph, by the names of their functions."""

import functools
from collections.abc import Callable

import torch
from torch.fx import Node
from torch.nn import attention

# The function that begins a block, and the one that ends it.
ENDS = {
    "_enter_autocast": "_exit_autocast",
    "_enter_inference_mode": "_exit_inference_mode",
    "_enter_dual_level": "_exit_dual_level",
    "_record_function_enter_new": "_record_function_exit",
    "_exchange_device": "_maybe_exchange_device",
    "_cuda_exchangeDevice": "_cuda_maybeExchangeDevice",
    "_xpu_exchangeDevice": "_xpu_maybeExchangeDevice",
    "_accelerator_exchangeDevice": "_accelerator_maybeExchangeDevice",
    "_grad_increment_nesting": "_grad_decrement_nesting",
    "_jvp_increment_nesting": "_jvp_decrement_nesting",
    "_vmap_increment_nesting": "_vmap_decrement_nesting",
    "pop_dynamic_layer_stack": "push_dynamic_layer_stack",
}

Restore = Callable[[], object]


def _saving(get: Callable[[], object], set_to: Callable[..., object]) -> Callable[[], Restore]:
    return lambda: functools.partial(set_to, get())


def _save_attention_kernels() -> Restore:
    kernels = attention._cur_sdpa_kernel_backends(with_priority=True)
    return lambda: attention._sdpa_kernel(kernels, set_priority=True)


def _save_whether_hooks_are_allowed() -> Restore:
    hooks = torch._C._autograd
    message = hooks._saved_tensors_hooks_get_disabled_error_message()
    if message is None:
        return hooks._saved_tensors_hooks_enable
    return lambda: hooks._saved_tensors_hooks_disable(message)


# Other blocks change a setting at both ends. For each such function, one that saves the setting.
SETTINGS: dict[str, Callable[[], Restore]] = {
    "_set_grad_enabled": _saving(torch.is_grad_enabled, torch._C._set_grad_enabled),
    "_set_fwd_grad_enabled": _saving(torch._C._is_fwd_grad_enabled, torch._C._set_fwd_grad_enabled),
    "set_inplace_requires_grad_allowed": _saving(
        torch._C._functorch.get_inplace_requires_grad_allowed,
        torch._C._functorch.set_inplace_requires_grad_allowed,
    ),
    "_sdpa_kernel": _save_attention_kernels,
    "_saved_tensors_hooks_disable": _save_whether_hooks_are_allowed,
    "_saved_tensors_hooks_enable": _save_whether_hooks_are_allowed,
}


def function_name(node: Node) -> str:
    """Without an operator's overload."""
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name.partition(".")[0]


def is_on_another_stream(node: Node) -> bool:
    """A `with stream:` block has no nodes. Dynamo only annotates those inside it."""
    return "stream" in node.meta.get("custom", ())
