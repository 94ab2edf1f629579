"""What one of PyTorch's own operators saves for backward, and how it could be recomputed."""

import torch
from torch.fx import Node

from torch_postops._compiler.graph.autocast import SharedCasts
from torch_postops._compiler.graph.calls import Call, is_graph_input
from torch_postops._compiler.graph.examples import example, is_tensor, kernels_take, why_not_device
from torch_postops._compiler.graph.operators import Keeps, Operator, operator_of
from torch_postops._compiler.memory.probe import Prober, tensor_inputs
from torch_postops._compiler.memory.saves import NO_RECIPE, Copy, Recompute, Saves
from torch_postops._compiler.memory.values import is_small
from torch_postops._extension import _C

MADE_BY_A_PRODUCT = "a product made it, and no product runs twice"


def saves_of_operator(node: Node, call: Call, prober: Prober, shared_casts: SharedCasts) -> Saves:
    operator, inputs = operator_of(call), tensor_inputs(node)
    for_its_shape = call.first if _reads_only_shape(node, call) else None
    casts = _casts_of(node, operator, inputs)
    if (probed := prober.saved_by(node, call, casts)) is None:
        return Saves(for_its_shape=for_its_shape, may_save_others=True)
    tensors, copies = [node] * probed.result, []
    for place, source in enumerate(inputs):
        is_contiguous = place in probed.copies and operator.copies_strided_input
        if source is for_its_shape:
            continue
        if is_contiguous or (source in casts and place in probed.inputs):
            dtype = casts.get(source, example(source).dtype)
            shared = shared_casts.get((node, source))
            reader = shared.readers[0] if shared else node
            if not is_small(source, dtype.itemsize):
                copies.append(Copy(reader, source, dtype, is_contiguous))
        elif place in probed.inputs:
            tensors.append(source)
    return Saves(tensors, copies=copies, for_its_shape=for_its_shape)


def recompute_of_operator(node: Node, call: Call | None) -> Recompute | str:
    """The recipe calls the operator again."""
    if operator_of(call).is_product:
        return MADE_BY_A_PRODUCT
    if is_graph_input(node):
        return "it comes from outside its graph"
    if call is None or call.written is not None or not operator_of(call).slowness:
        return NO_RECIPE
    # This is the order in which the extension finds the tensors among the arguments.
    arguments = *node.args, *node.kwargs.values()
    items = (x for a in arguments for x in (a if isinstance(a, (list, tuple)) else [a]))
    result, tensors = example(node), [x for x in items if isinstance(x, Node) and is_tensor(x)]
    can_run_again = (
        len(tensors) <= _C.MAX_INGREDIENTS
        and kernels_take(result)
        and not why_not_device(result)
        and set(tensors) == set(tensor_inputs(node))
        and all(
            kernels_take(x, [x.dtype]) and x.device == result.device for x in map(example, tensors)
        )
    )
    return Recompute(tensors, operator_of(call).slowness) if can_run_again else NO_RECIPE


def _casts_of(node: Node, operator: Operator, inputs: list[Node]) -> dict[Node, torch.dtype]:
    """Autocast's, and that of attention's boolean mask."""
    if not (operator.autocasts_down or operator.autocasts_up):
        return {}
    dtype = example(node).dtype
    is_widened = operator.autocasts_up and dtype.itemsize > example(inputs[0]).itemsize
    is_narrowed = operator.autocasts_down and dtype.itemsize == 2
    cast = [torch.float32, torch.float16, torch.bfloat16] if is_narrowed or is_widened else []
    return {x: dtype for x in inputs if example(x).dtype in {*cast, torch.bool} - {dtype}}


def _reads_only_shape(node: Node, call: Call) -> bool:
    keeps = operator_of(call).keeps
    if not (is_tensor(call.first) and is_tensor(node)) or is_small(call.first):
        return False
    if keeps is Keeps.INPUT_FOR_WEIGHT:
        weight, padding = example(call.argument(1, "weight")), call.argument(4, "padding")
        is_as_given = weight.dim() == example(call.first).dim() and not isinstance(padding, str)
        return is_as_given and not weight.requires_grad
    return keeps is Keeps.SHAPE
