"""Puts our CPU kernels in the place of linear layers and of 1x1 and depthwise convolutions.

The kernels may decline any call, and PyTorch's function then runs as before.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_postops._backend.calls import example, is_plain, read_call
from torch_postops._backend.recomputation import SavingRecipes
from torch_postops._backend.runtime import FusedChain
from torch_postops._functional import own_products
from torch_postops.steps import Step

# Each takes the chain, and then the arguments of PyTorch's function.


def _linear(chain: Sequence[Step], input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return own_products.run(input, weight, bias, (), chain)


def _addmm(chain: Sequence[Step], input: Any, mat1: Any, mat2: Any) -> Tensor | None:
    return own_products.run(mat1, mat2, input, (), chain, is_addmm=True)


def _convolution(rank: int) -> Callable[..., Tensor | None]:
    def convolve(
        chain: Sequence[Step],
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> Tensor | None:
        options = rank, stride, padding, dilation, groups
        return own_products.run(input, weight, bias, options, chain)

    return convolve


_OURS: dict[str, Callable[..., Tensor | None]] = {
    "linear": _linear,
    "addmm": _addmm,
    "conv1d": _convolution(1),
    "conv2d": _convolution(2),
}


@dataclass(eq=False)
class Product:
    ours: Callable[..., Tensor | None]
    pytorchs: Callable[..., Tensor]

    __name__ = "product"  # for the graph's code

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        result = self.ours((), *args, **kwargs)
        return self.pytorchs(*args, **kwargs) if result is None else result


@dataclass(eq=False)
class HostedChain:
    """Takes the product's arguments as a tuple, and then the chain's other than its input."""

    product: Product
    chain: FusedChain

    __name__ = "hosted_chain"

    def __call__(self, of_product: Sequence[Any], *others: Any) -> Tensor:
        result = self.chain.hosted(lambda steps: self.product.ours(steps, *of_product), others)
        return self.chain(self.product(*of_product), *others) if result is None else result


def find(graph: Graph) -> dict[Node, Product]:
    """The products that the kernels may take, as far as the graph tells."""
    found = {}
    for node in graph.nodes:
        call = read_call(node)
        if node.op != "call_function" or call is None or call.name not in _OURS or call.inplace:
            continue
        ours, result = _OURS[call.name], example(node)
        try:
            bound = inspect.signature(ours).bind((), *node.args, **node.kwargs)
        except TypeError:
            continue
        if is_plain(result) and result.is_cpu and _may_suit(result, bound.arguments):
            function: Any = node.target
            found[node] = Product(ours, function)
    return found


def _may_suit(result: Tensor, arguments: dict[str, Any]) -> bool:
    if arguments.get("groups", 1) != 1:
        return result.dtype != torch.float64
    kernel = example(arguments["weight"]).shape[2:] if "weight" in arguments else ()
    return result.dtype == torch.float32 and all(type(size) is int and size == 1 for size in kernel)


def install(products: dict[Node, Product]) -> None:
    """For a graph whose chains have been rewritten."""
    for node, product in products.items():
        if isinstance(node.target, SavingRecipes):
            node.target.function = product
        elif (last := _chain_to_host(node)) and isinstance(last.target, FusedChain):
            last.target = HostedChain(product, last.target)
            last.args = (node.args, *last.args[1:])
            node.graph.erase_node(node)
        else:
            node.target = product


def _chain_to_host(product: Node) -> Node | None:
    """In training, the chain must first see the product, to decide what backward keeps."""
    node = product.next
    while node.op in ("placeholder", "get_attr"):
        node = node.next
    if not isinstance(node.target, FusedChain) or list(product.users) != [node] or product.kwargs:
        return None
    is_input = node.args[0] is product and node.target.can_be_hosted
    return node if is_input and not example(node).requires_grad else None
