"""Chains of elementwise steps, each with the normalisation or the product's bias before it.

Matches: the longest runs of links that `chains/` can join.
Saves:   the least that the extension can take the derivatives from, which is often only mask bits.
Calls:   a prepared call (csrc/python/prepared_call.h).
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from torch_postops._compat import pytorch
from torch_postops._compiler.chains import peak
from torch_postops._compiler.chains.growth import Growth
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.prepared import PreparedCall, Rules
from torch_postops._compiler.chains.rounding import steps_of
from torch_postops._compiler.chains.steps import (
    ChainStep,
    Derived,
    fits_one_pass,
    saved_by_chain,
    tensor_operands,
    tensors_in,
)
from torch_postops._compiler.fusions.base import Fusion, Search
from torch_postops._compiler.graph.autocast import dtype_of_readers, is_read_once
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import (
    example,
    is_tensor,
    needs_grad,
    on_gpu,
    same_sizes,
    storages_of,
)
from torch_postops._compiler.graph.operators import Keeps, Result, operator_of
from torch_postops._compiler.graph.rewriting import copy_of, inputs_of, replace_nodes
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.saves import Recompute, Saves, as_bits
from torch_postops._compiler.memory.values import is_small, typical_bytes
from torch_postops._compiler.options import Options
from torch_postops._compiler.report import Entry, entry_at
from torch_postops._extension import _C

_LINEAR_STEPS = ("add", "sub", "sub_reverse", "mul", "div")

# Others can reach all the tensors of an operand's own chain, and eager has no such chain.
_DERIVING = Rules(exposed=-1, eager_drops_input=True)


def find(search: Search) -> None:
    growth = Growth(search.effects, search.reserved, search.links)
    search.left += growth.left
    for links in (part for whole in growth.chains for part in _split(whole, search)):
        first, last = links[0], links[-1].nodes[-1]
        bias = _bias_before(links, search.effects)
        is_alone = bias is None and sum(not link.does_nothing for link in links) == 1
        if not is_alone or first.pays_alone or _draws_better(first, search.options):
            search.take(Chain(links, bias, search))
        elif not first.operator.is_cast:
            end = growth.ends.get(last) or growth.ends.get(first.nodes[0])
            reason = "alone, it would gain nothing" + (f", and {end}" if end else "")
            may_free = _has_a_better_recipe(links) or _saves_only_masks(links)
            if may_free and search.options.recompute and not is_small(last):
                search.take(Chain(links, None, search, unless=reason))
            else:
                search.leave(first.nodes[0], first.name, reason)


class Chain(Fusion):
    """`unless` makes it optional, and is what the report says if the planner does not use it."""

    def __init__(
        self,
        links: Sequence[Link],
        bias: ChainStep | None,
        search: Search,
        unless: str | None = None,
    ) -> None:
        first, effects = links[0], search.effects
        nodes = [node for link in links for node in link.nodes]
        self._source, self._head, self._bias = first.value, first.head, bias
        self._steps = (bias, *steps_of(links)) if bias else steps_of(links)
        self._ranges = [x for link in links for x in link.ranges() if isinstance(x[0], Node)]
        self._product: tuple[Entry, PreparedCall, Callable[..., Tensor]] | None = None
        self._rules = replace(
            _rules_for(links, self._steps, effects),
            lowered=dtype_of_readers(nodes[-1], effects, search.reserved),
            is_read_once=is_read_once(nodes[-1], effects),
            needs_recipe=unless is not None,
            fast_dropout=search.options.fast_dropout,
        )
        is_cast_back = (
            self._rules.is_read_once and self._rules.lowered == example(first.value).dtype
        )
        if is_cast_back and not first.head:
            self._steps = _without_widening(self._steps)
        names = ["bias"] * bool(bias) + [link.name for link in links if not link.does_nothing]
        saves = self._saves(nodes[-1])
        if unless:
            saves = replace(saves, is_optional=True, spares_result=_saves_only_masks(links))
        super().__init__(entry_at(first.nodes[-1], names, unless), nodes, saves)

    def _saves(self, result: Node) -> Saves:
        source, head = self._source, self._head
        tensors = [x if isinstance(x, Node) else None for x in tensor_operands(self._steps)]
        input_needs_grad = needs_grad([source, *(head.arguments if head else ())])
        bits, snapshots = saved_by_chain(
            self._steps, input_needs_grad, lambda x: typical_bytes(x, 8) > typical_bytes(result, 1)
        )
        if head:  # It saves its own input, and computes the chain's from that.
            bits = bits & ~1 | input_needs_grad
        saved = [x for bit, x in enumerate([source, *tensors]) if x and bits >> bit & 1]
        return Saves(
            saved + [result] * (bool(self._steps) and len(self._steps) in snapshots),
            Recompute([source, *tensors], saved=saved),
            written=head.written if head else (),
            consumed=source if self._rules.must_overwrite else None,
        )

    def can_run_inside(self, product: Node) -> bool:
        """There the product's result never exists as a whole, so nothing else can read it."""
        operands = tensor_operands(self._steps)
        read = (x for op in operands for x in (op.args if isinstance(op, Derived) else [op]))
        users = (user for node in (product, *self.nodes[:-1]) for user in node.users)
        is_its_input = self._source is product and self._head is None
        return is_its_input and product not in read and all(user in self.nodes for user in users)

    def run_inside(
        self, product: Entry, call: PreparedCall, multiply: Callable[..., Tensor]
    ) -> None:
        """`multiply` is PyTorch's product, as a function of the call's arguments."""
        self._product = product, call, multiply

    def replace_nodes(self) -> None:
        for node in self.nodes[:-1]:  # Their other users read only the shape.
            node.replace_all_uses_with(self._source, lambda user: user not in self.nodes)
        bias = [self._bias.first] if self._bias else []
        inputs = list(dict.fromkeys([self._source, *bias, *inputs_of(self.nodes)]))
        self._unfused = copy_of(self.nodes, inputs)
        replace_nodes(self.nodes, self, inputs)
        if self._bias:
            self._unfused = functools.partial(_after_bias, self._unfused, self._bias.dim)
            if len(self._source.args) > 2:
                self._source.update_arg(2, None)
            else:
                self._source.update_kwarg("bias", None)

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        node, head, multiply = self.nodes[-1], self._head, None
        inputs = node.all_input_nodes
        if self._product:
            _, call, multiply = self._product
            call.expect_as_product(inputs.pop(0))
        else:
            call = PreparedCall(
                head and head.kind, [self._source, *(head.arguments if head else ())]
            )
        _add_steps(call, self._steps, node.graph)
        call.expect_as_examples(inputs)
        for number, low, high in self._ranges:
            call.expect_within(number, low, high)
        call.add_recipes(recipes)
        values_of, original = call.getter(inputs), self._unfused

        def unfused(product: Tensor | None, *arguments: Any) -> Tensor:
            if multiply is None:
                return original(*values_of(arguments))
            source = multiply(arguments) if product is None else product
            return original(source, *values_of(arguments))

        call.install(node, self._rules_under(plan), unfused, self.entry.source)
        self._handle = call.handle
        if self._product:
            node.graph.erase_node(self._source)

    def _rules_under(self, plan: MemoryPlan) -> Rules:
        rules = self._rules
        if self._head and not plan.may_change(self._source):  # It only has other readers.
            rules = replace(rules, exposed=rules.exposed & ~1)
        if (way := plan.recomputed.get(self.nodes[-1])) is None:
            return rules
        if not (plan.is_recomputed(self._source) or rules.must_overwrite):
            rules = replace(rules, may_overwrite=False)  # The recipe holds the input.
        need_no_copy = as_bits(not plan.may_change(tensor) for tensor in way.tensors)
        return replace(rules, offers_recipe=True, kept_anyway=need_no_copy)

    def set_functions_replaced(self, are_replaced: bool) -> None:
        _C.set_functions_replaced(self._handle, are_replaced)

    @property
    def refusal(self) -> str | None:
        return _C.last_refusal(self._handle)

    @property
    def label(self) -> Entry:
        product = self._product[0].operators if self._product else ()
        return replace(self.entry, operators=product + self.entry.operators)


def _split(links: list[Link], search: Search) -> list[list[Link]]:
    """Makes a value that the chain would save from its middle a result of its own.

    The same value is saved either way, but the planner can now recompute the chain's result from
    it. The split cannot wait for the planner, whose choices depend on sizes: a checkpoint may run
    again through a graph for other sizes, which must have the same chains.
    """
    first, result = links[0], links[-1].nodes[-1]
    if len(links) == 1 or not search.options.recompute or not _may_be_saved(result, search.effects):
        return [links]
    snapshots = saved_by_chain(
        steps_of(links),
        first.head is not None or needs_grad(first.value),
        lambda operand: same_sizes(example(operand).shape, example(result).shape),
    ).snapshots
    position = 0
    for count, link in enumerate(links):
        if link.steps and 0 < position == max(snapshots, default=0):
            return [links[:count], links[count:]]
        position += len(link.steps)
    return [links]


def _may_be_saved(result: Node, effects: Effects) -> bool:
    """Whether an operator saves it, or a view or cast of it, and none lets it escape."""
    is_saved, views = False, [result]
    for view in views:
        for user in view.users:
            call = effects.calls[user]
            if call is None or call.written is view or "out" in call.kwargs:
                return False
            operator = operator_of(call)
            is_view = not set(storages_of(view)).isdisjoint(storages_of(user))
            if is_view or operator.result is Result.WHOLE_INPUT:
                views += [user] * (user not in views)
            elif operator.keeps is Keeps.FACTORS:
                is_saved |= sum(map(needs_grad, user.all_input_nodes)) == 2
            else:
                is_saved |= operator.keeps_an_input and needs_grad(user)
    return is_saved


def _bias_before(links: Sequence[Link], effects: Effects) -> ChainStep | None:
    """The step that adds the bias of the product before the chain, if that is worth taking."""
    first, product = links[0], links[0].value
    call, result = effects.calls[product], example(product)
    if call is None or first.head or (row := operator_of(call).bias) is None:
        return None
    bias = call.argument(2, "bias")
    if not is_tensor(bias) or example(bias).dim() != 1 or result.dim() < -row.dim:
        return None
    # On the CPU, its gradient costs PyTorch a pass too. A GPU would spend a launch more on ours.
    learns = example(bias).requires_grad and result.requires_grad
    pays = not row.is_fused_on_gpu if on_gpu(result) else row.is_fused_on_gpu or learns
    step = ChainStep("add", bias, 1, row.dim)
    may_move = (
        result.itemsize >= 4  # PyTorch adds the bias before it rounds the product to 16 bits.
        and fits_one_pass((step, *steps_of(links)))
        and effects.is_private(product, first.nodes)
        and effects.is_quiet_between(product, links[-1].nodes[-1])
        and not effects.meets_reshaped(product)
    )
    return step if pays and may_move else None


def _after_bias(
    unfused: Callable[..., Tensor], dim: Any, product: Tensor, bias: Tensor, *others: Any
) -> Tensor:
    return unfused(product + bias.view(-1, *[1] * (-1 - dim)), bias, *others)


def _draws_better(link: Link, options: Options) -> bool:
    """On the CPU, eager's mask of a dropout has the tensor's dtype."""
    return link.draws and (options.fast_dropout or not on_gpu(example(link.value)))


def _has_a_better_recipe(links: Sequence[Link]) -> bool:
    """Whether it saves the input that a recipe needs, or PyTorch's operator could get none."""
    first = links[0]
    has_trained_factor = first.name == "mul" and needs_grad(first.steps[0].first)
    # No recipe passes through a node such as `dropout(p=0)`.
    hides_its_result = len(links) > 1 and bool(saved_by_chain(steps_of(links)).tensors & 1)
    return first.head is not None or first.draws or has_trained_factor or hides_its_result


def _saves_only_masks(links: Sequence[Link]) -> bool:
    """As ReLU does, where PyTorch's saves a whole tensor."""
    chain = steps_of(links)
    if links[0].head or tensor_operands(chain) or not needs_grad(links[-1].nodes[-1]):
        return False
    return chain[0].name not in _LINEAR_STEPS and not saved_by_chain(chain).snapshots


def _rules_for(links: Sequence[Link], chain: Sequence[ChainStep], effects: Effects) -> Rules:
    """What the call may overwrite, and what it must copy because the program may overwrite it."""
    first, nodes = links[0], [node for link in links for node in link.nodes]
    tensors = [first.value, *tensor_operands(chain)]
    exposed = as_bits(isinstance(x, Node) and not effects.is_private(x, nodes) for x in tensors)
    if head := first.head:
        return Rules(
            exposed=exposed,
            eager_drops_input=head.eager_drops_input,
            eager_keeps_input_for=head.eager_keeps_input_for,
        )
    keeps_dtype = not any(link.casts for link in links)
    # A batch norm in evaluation mode saves its input for the gradient of any tensor of its own.
    of_later_links = sum(len(tensor_operands(link.steps)) for link in links[1:])
    its_tensors = as_bits([first.operator.keeps_an_input] * (len(tensors) - of_later_links))
    return Rules(
        may_overwrite=keeps_dtype and peak.may_overwrite(first, effects),
        must_overwrite=keeps_dtype and peak.writes_its_input(first, effects),
        exposed=exposed,
        eager_drops_input=first.casts
        or len(first.nodes) > 1
        or first.steps[0].name == "div_reverse",
        eager_keeps_input_for=its_tensors,
    )


def _without_widening(chain: tuple[ChainStep, ...]) -> tuple[ChainStep, ...]:
    """For a chain that ends with a cast to float32, which its only reader undoes."""
    before = chain[:-1]
    if len(before) != 1 or tensor_operands(before) or chain[-1].rounding:
        return chain
    # A derivative that is taken from the result would get the rounded one.
    return chain if len(before) in saved_by_chain(before).snapshots else before


def _add_steps(call: PreparedCall, chain: Sequence[ChainStep], graph: Graph) -> None:
    for step in chain:
        first, second = _derive(step.first, graph), _derive(step.second, graph)
        call.add_step(replace(step, first=first, second=second))


def _derive(value: Any, graph: Graph) -> Any:
    """A node that computes a derived value. Anything else stays as it is."""
    if not isinstance(value, Derived):
        return value
    function = value.function
    if not any(isinstance(argument, Node) for argument in value.args):
        return function(*value.args)
    node = graph.call_function(function, value.args)
    # Its shape does not matter, only whether it is a tensor or a number.
    pytorch.set_example_value(node, next(iter(tensors_in(value)), None))
    if value.steps:
        call = PreparedCall(None, value.args[:1])
        _add_steps(call, value.steps, graph)
        values_of = call.getter(value.args)
        call.install(node, _DERIVING, lambda _, *given: function(*values_of(given)), "")
    return node
