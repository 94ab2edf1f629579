"""Changes the graph: puts one call in the place of a chain's nodes."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_postops._backend.calls import example, is_tensor, read_call, spelling_of
from torch_postops._backend.chains import Fusion
from torch_postops._backend.links import name_of, tensor_operand
from torch_postops._backend.patterns import SOURCE, Derived
from torch_postops._backend.replacements import Watch
from torch_postops._backend.runtime import Expected, FusedChain
from torch_postops._functional.norm_call import Norm
from torch_postops.steps import Step


def thread_writes(graph: Graph) -> None:
    """Turns `v.add_(1); f(v)` into `f(v.add_(1))`, which hands `f` the same object."""
    origin: dict[Node, Node] = {}  # of each write: the node that first gave its tensor
    latest: dict[Node, Node] = {}  # of each origin: the last write so far
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if (write := latest.get(origin.get(source, source), source)) is not source:
                node.replace_input_with(source, write)
        call = read_call(node)
        if call and call.inplace and is_tensor(node) and example(node) is example(call.first):
            origin[node] = origin.get(call.first, call.first)
            latest[origin[node]] = node


def rewrite(fusion: Fusion) -> FusedChain:
    *inner, last = fusion.nodes
    for node in inner:  # Their other users read only the shape.
        node.replace_all_uses_with(fusion.source, lambda user: user not in fusion.nodes)
    bias = [tensor_operand(fusion.steps[0])] if fusion.takes_bias else []
    read = [source for node in fusion.nodes for source in node.all_input_nodes]
    arguments: list[Any] = [fusion.source, *bias, *(n for n in read if n not in fusion.nodes)]
    places = {node: place for place, node in enumerate(dict.fromkeys(arguments))}
    examples = [example(node) for node in places]
    chain = FusedChain(
        fusion.head and _norm_maker(fusion.head, places),
        [_step_maker(step, places) for step in fusion.steps],
        _unfused(fusion, places),
        Expected(examples[:1]),
        Expected(examples[1:]),
        Watch(filter(None, map(spelling_of, fusion.nodes))),
        fusion.buffers,
        fusion.buffers.may_overwrite and "dropout" not in map(name_of, fusion.steps),
        [(places[number], allowed) for number, allowed in fusion.ranges],
        fusion.needs_recipe,
    )
    # The last node stays the same object, since other chains have it as an input or an operand.
    last.op, last.target = "call_function", chain
    last.args, last.kwargs = tuple(places), {}
    for node in reversed(inner):
        node.graph.erase_node(node)
    if fusion.takes_bias:
        _remove_bias(fusion.source)
    return chain


def _norm_maker(norm: Norm, places: Mapping[Node, int]) -> Callable[[Sequence[Any]], Norm]:
    getters = [_getter(field, places) for field in norm]
    if norm.size is None:
        getters[Norm._fields.index("size")] = lambda arguments: arguments[0].shape[-1:]
    return lambda arguments: Norm._make([get(arguments) for get in getters])


def _step_maker(step: Step, places: Mapping[Node, int]) -> Callable[[Sequence[Any]], Step]:
    if not any(isinstance(value, (Node, Derived)) for value in (step._first, step._second)):
        return lambda arguments: step
    code, rest = step._code, (step._dim, False, step._rounding)
    if isinstance(step._first, Node) and not isinstance(step._second, (Node, Derived, tuple, list)):
        place, number = places[step._first], step._second
        return lambda arguments: Step(code, arguments[place], number, *rest)
    first, second = _getter(step._first, places), _getter(step._second, places)
    return lambda arguments: Step(code, first(arguments), second(arguments), *rest)


def _getter(value: object, places: Mapping[Node, int]) -> Callable[[Sequence[Any]], Any]:
    if isinstance(value, Node):
        return operator.itemgetter(places[value])
    if value is SOURCE:
        return operator.itemgetter(0)
    if isinstance(value, (tuple, list)) and any(isinstance(item, Node) for item in value):
        value = Derived(lambda *items: items, tuple(value))
    if isinstance(value, Derived):
        function, getters = value.function, [_getter(arg, places) for arg in value.args]
        return lambda arguments: function(*[get(arguments) for get in getters])
    return lambda arguments: value


def _unfused(fusion: Fusion, places: Mapping[Node, int]) -> Callable[..., Tensor]:
    graph = Graph()
    twins = {node: graph.placeholder(f"argument_{place}") for node, place in places.items()}
    if fusion.takes_bias:
        bias: Any = fusion.steps[0]._first
        arguments = (twins[fusion.source], twins[bias], fusion.steps[0]._dim)
        twins[fusion.source] = graph.call_function(_add_bias, arguments)
    for node in fusion.nodes:
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.output(twins[fusion.nodes[-1]])
    # Most chains never need the code, which takes a while to generate.
    module = functools.cache(lambda: GraphModule({}, graph))
    return lambda *arguments: module().forward(*arguments)


def _add_bias(product: Tensor, bias: Tensor, dim: int) -> Tensor:
    return product + bias.view(-1, *[1] * (-1 - dim))


def _remove_bias(producer: Node) -> None:
    if len(producer.args) > 2:
        producer.update_arg(2, None)
    else:
        producer.update_kwarg("bias", None)
