"""Linear layers and convolutions, with the chain after them inside (csrc/ops/product).

Matches: on the CPU, linear layers, and dense and depthwise convolutions. On a GPU, a 16-bit
         linear layer whose width makes PyTorch's slow (csrc/ops/product/aligned.h).
Saves:   what PyTorch's operator does.
Calls:   a prepared call with the product as its head, or `_C.aligned_linear`. Either may decline
         any call, and PyTorch's product then runs as before.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.chains.prepared import PreparedCall, Rules
from torch_postops._compiler.fusions.base import FunctionCall, Fusion, Search
from torch_postops._compiler.fusions.chain import Chain
from torch_postops._compiler.graph.calls import Call, function_of, is_graph_input, read_call
from torch_postops._compiler.graph.examples import example, is_dense_example, on_gpu, same_sizes
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.report import Report, entry_at
from torch_postops._extension import _C
from torch_postops._functional import products
from torch_postops._functional.product_call import Form, Product

# Each has the parameters of PyTorch's function.
_READERS: dict[str, Callable[..., Product]] = {
    "linear": partial(Product, Form.LINEAR),
    "addmm": lambda input, mat1, mat2: Product(Form.ADDMM, mat1, mat2, input),
    "conv1d": partial(Product, Form.CONV1D),
    "conv2d": partial(Product, Form.CONV2D),
}


def find(search: Search) -> None:
    for node, call in search.calls_named(*_READERS) if search.options.products else ():
        if _cpu_kernels_may_take(node, call):
            search.take(ProductCall(node, call.name, _chain_after(node, search)))
        elif _is_unaligned_linear(node, call):
            arguments = call.first, call.argument(1, "weight"), call.argument(2, "bias")
            search.take(
                FunctionCall(call.name, [node], _C.aligned_linear, arguments, None, is_listed=False)
            )


def linear_function(node: Node, call: Call) -> Callable[..., Tensor | None]:
    """Our function for a linear layer that is inside another fusion. It may give None."""
    if _cpu_kernels_may_take(node, call):
        return products.linear
    return _C.aligned_linear if _is_unaligned_linear(node, call) else torch.nn.functional.linear


class ProductCall(Fusion):
    """With a `chain`, it only starts the prepared call, which that chain then completes."""

    is_listed = False

    def __init__(self, node: Node, name: str, chain: Chain | None) -> None:
        super().__init__(entry_at(node, [name]), [node], saves=None)
        self._chain = chain

    def replace_nodes(self) -> None:
        """The node stays as it is, since the chain after it may still take its bias."""

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        (node,) = self.nodes
        call = read_call(node)
        assert call is not None
        self._call = PreparedCall(_C.PRODUCT, _READERS[call.name](*call.args, **call.kwargs))
        self._call.add_recipes(recipes)
        function, values_of = function_of(node), self._call.getter((node.args, node.kwargs))

        def multiply(arguments: Sequence[Any]) -> Any:
            args, kwargs = values_of(arguments)
            return function(*args, **kwargs)

        if self._chain:
            self._chain.run_inside(self.entry, self._call, multiply)
        else:
            self._call.install(node, Rules(), lambda _, *given: multiply(given), self.entry.source)

    def add_to(self, report: Report) -> None:
        if _C.head_was_on_our_kernels(self._call.handle):
            report._products.append(self.entry)


def _cpu_kernels_may_take(node: Node, call: Call) -> bool:
    """False where the graph already shows that they would decline."""
    is_plain = node.op == "call_function" and not call.inplace
    product, result = call.bind(_READERS[call.name]) if is_plain else None, example(node)
    if product is None or isinstance(product.padding, str):
        return False
    if not is_dense_example(result) or on_gpu(result):
        return False
    if product.groups != 1:
        return bool(result.dtype != torch.float64)
    return _C.products_take(result.dtype)


def _is_unaligned_linear(node: Node, call: Call) -> bool:
    result = example(node)
    is_16_bit_linear = call.name == "linear" and on_gpu(result) and result.itemsize == 2
    return is_16_bit_linear and not same_sizes([result.shape[-1] % 8], [0])


def _chain_after(product: Node, search: Search) -> Chain | None:
    """The one that runs right after the product, and is alone in reading its result.

    An optional chain counts as its own nodes. It may run unfused, and what the product's call saves
    must not depend on that.
    """

    def fusion_at(node: Node) -> Fusion | None:
        fusion = search.fusions.get(node)
        return None if fusion and fusion.saves and fusion.saves.is_optional else fusion

    node = product.next
    while is_graph_input(node) or ((fusion := fusion_at(node)) and node is not fusion.nodes[-1]):
        node = node.next
    chain = fusion_at(node)
    return chain if isinstance(chain, Chain) and chain.can_run_inside(product) else None
