"""Finds the linear layers and the 1x1 and depthwise convolutions that our CPU kernels may take.

The kernels may decline any call, and PyTorch's product then runs as before.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_postops._compiler.graph.calls import example, is_dense_example, on_gpu, read_call
from torch_postops._compiler.match.chain_steps import Derived, tensor_operands
from torch_postops._compiler.plan.fusion import Fused
from torch_postops._functional.product_call import Form, Product

# Each takes the arguments of PyTorch's function.
_READERS: dict[str, Callable[..., Product]] = {
    "linear": partial(Product, Form.LINEAR),
    "addmm": lambda input, mat1, mat2: Product(Form.ADDMM, mat1, mat2, input),
    "conv1d": partial(Product, Form.CONV1D),
    "conv2d": partial(Product, Form.CONV2D),
}


def as_product(node: Node) -> Product | None:
    """With nodes for its tensors. None where the graph shows that the kernels would decline."""
    call = read_call(node)
    if node.op != "call_function" or call is None or call.name not in _READERS or call.inplace:
        return None
    try:
        product = _READERS[call.name](*call.args, **call.kwargs)
    except TypeError:
        return None
    result = example(node)
    if not is_dense_example(result) or on_gpu(result) or isinstance(product.padding, str):
        return None
    if product.groups != 1:
        return product if result.dtype != torch.float64 else None
    is_pointwise = all(
        type(size) is int and size == 1 for size in example(product.weight).shape[2:]
    )
    return product if result.dtype == torch.float32 and is_pointwise else None


def find_products(graph: Graph) -> dict[Node, Node]:
    """Each with the node whose call runs it: its own, or that of the chain right after it."""
    return {node: _chain_after(node) or node for node in graph.nodes if as_product(node)}


def _chain_after(product: Node) -> Node | None:
    node = product.next
    while node.op in ("placeholder", "get_attr"):
        node = node.next
    target: Any = node.target
    if not isinstance(target, Fused) or target.fusion.head or list(product.users) != [node]:
        return None
    # Inside the call, the product's result never exists as a whole, so no step can read it again.
    operands = tensor_operands(target.fusion.steps)
    read = (x for op in operands for x in (op.args if isinstance(op, Derived) else [op]))
    return node if node.args[0] is product and all(x is not product for x in read) else None
