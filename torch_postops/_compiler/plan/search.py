"""Grows the longest chains that the safety rules allow, and keeps those that pay."""

from collections.abc import Iterator, Mapping, Sequence

from torch.fx import Graph, Node

from torch_postops._compiler.analysis import whole_numbers
from torch_postops._compiler.analysis.effects import Effects
from torch_postops._compiler.analysis.lifetimes import Lifetimes, gradient_buffers
from torch_postops._compiler.analysis.needs import saved_by_chain
from torch_postops._compiler.analysis.readers import (
    is_kept_later,
    is_only_added,
    is_read_by_frozen_layers_only,
)
from torch_postops._compiler.analysis.values import is_small
from torch_postops._compiler.graph.calls import example, on_gpu, replaced_call, same_sizes
from torch_postops._compiler.match.chain_steps import ChainStep, fits_one_pass, tensor_operands
from torch_postops._compiler.match.links import Link
from torch_postops._compiler.match.losses import is_loss
from torch_postops._compiler.match.matching import (
    is_candidate,
    match_bias,
    match_call,
    match_formulas,
)
from torch_postops._compiler.match.ranges import ranges_of
from torch_postops._compiler.match.rounding import steps_of
from torch_postops._compiler.options import Options
from torch_postops._compiler.plan import buffers, safety
from torch_postops._compiler.plan.fusion import Fusion
from torch_postops._compiler.plan.losses import Loss, plan_loss
from torch_postops._compiler.plan.lowering import find_shared_casts, is_read_once, lowered_dtype
from torch_postops._compiler.plan.rotations import find_rotations
from torch_postops._compiler.report import Entry, source_line


class Search:
    """One graph's `losses`, `rotations`, `fusions` and `shared_casts`, and what is `left`."""

    def __init__(self, graph: Graph, sensitive: Mapping[Node, str], options: Options) -> None:
        self._options = options
        self._effects = Effects(graph)
        self._lifetimes = Lifetimes(graph)
        self._sensitive = sensitive
        self._cuts: dict[Node, str] = {}  # why a chain ends just before or after a node
        self.left: list[Entry] = []
        self._taken: set[Node] = set()  # by losses and rotations
        self.losses = list(self._find_losses())
        self.rotations = list(find_rotations(self._effects, self._taken))
        self._taken.update(node for rotation in self.rotations for node in rotation.nodes)
        self.shared_casts = find_shared_casts(self._effects, self._taken)
        chains = (part for links in self._grow() for part in self._cut_for_a_recipe(links))
        self.fusions = [fusion for links in chains if (fusion := self._plan(links))]

    def _find_losses(self) -> Iterator[Loss]:
        for node, call in self._effects.calls.items():
            if call is None or not is_loss(node):
                continue
            if isinstance(loss := plan_loss(node, self._effects), str):
                self._leave(call.name, node, loss)
                continue
            # Even a loss that is too small keeps its nodes from the chains. A checkpoint may
            # recompute it through a graph for any size, which would run those nodes as they are.
            self._taken.update(loss.nodes)
            if loss.may_pay:
                yield loss
            else:
                self._leave(call.name, node, "it has too few logits or classes to gain")

    def _grow(self) -> list[list[Link]]:
        chains: dict[Node, list[Link]] = {}  # by their last node
        for ways in self._safe_links():
            for link in ways:
                can_follow = link.head is None and link.value in chains
                if can_follow and self._can_join(chains[link.value], link):
                    chains[link.nodes[-1]] = [*chains.pop(link.value), link]
                    break
            else:
                link = max(ways, key=self._can_work_in_place)
                if not link.does_nothing:
                    chains[link.nodes[-1]] = [link]
        return list(chains.values())

    def _cut_for_a_recipe(self, links: list[Link]) -> list[list[Link]]:
        """A value that the chain would keep from its middle becomes a result of its own.

        A later layer can then have the chain's result again from that value alone.
        """
        result = links[-1].nodes[-1]
        if len(links) == 1 or not self._options.recompute or not is_kept_later(result):
            return [links]
        chain, shape = steps_of(links), example(result).shape
        large = sum(
            (isinstance(x, Node) and same_sizes(example(x).shape, shape)) << bit
            for bit, x in enumerate(tensor_operands(chain))
        )
        is_trained = links[0].head is not None or example(links[0].value).requires_grad
        snapshots = saved_by_chain(chain, is_trained, large).snapshots
        position = 0
        for count, link in enumerate(links):
            if link.steps and 0 < position == max(snapshots, default=0):
                return [links[:count], links[count:]]
            position += len(link.steps)
        return [links]

    def _can_work_in_place(self, link: Link) -> tuple[bool, bool]:
        return not link.casts, self._effects.is_private(link.value, link.nodes)

    def _safe_links(self) -> Iterator[list[Link]]:
        """For each node in order, the ways in which steps can give its value."""
        found = match_formulas(self._effects.calls)
        formulas = {
            node: link
            for node, link in found.items()
            if self._taken.isdisjoint(link.nodes) and not self._why_not(link)
        }
        covered = {node for link in formulas.values() for node in link.nodes} | self._taken
        for node, call in self._effects.calls.items():
            if node in formulas:
                yield [formulas[node]]
            elif node in covered:
                continue
            elif call is not None:
                verdicts = [(way, self._why_not(way)) for way in match_call(node, call)]
                if objections := [why for _, why in verdicts if why]:
                    self._cuts[node] = objections[0]
                if ways := [way for way, why in verdicts if isinstance(way, Link) and not why]:
                    yield ways
                elif objections and is_candidate(node, call):
                    self._leave(call.name, node, objections[0])
            elif (call := replaced_call(node)) and is_candidate(node, call):
                self._leave(call.name, node, "a function of this name has been replaced")

    def _why_not(self, way: Link | str) -> str | None:
        if isinstance(way, str):
            return way
        use = self._sensitive.get(way.nodes[-1])
        if use and not whole_numbers.may_precede(way, use):
            return f"its last bit could change the result of a later `{use}`"
        return safety.why_not_link(way, self._effects)

    def _can_join(self, links: Sequence[Link], link: Link) -> bool:
        objection = safety.why_not_join(links, link, self._effects)
        if not objection and not fits_one_pass(steps_of([*links, link])):
            objection = "the chain before it fills one pass"
        if not objection and self._raises_peak(links, link):
            objection = "a longer chain would hold tensors that eager has freed"
        if not objection and gradient_buffers(steps_of([*links, link]), link.nodes[-1]) > 1:
            objection = "a longer chain's backward would hold more gradients at once than eager's"
        if objection:
            self._cuts[link.value] = self._cuts[link.nodes[-1]] = objection
        return not objection

    def _raises_peak(self, links: Sequence[Link], link: Link) -> bool:
        operands = [o for o in tensor_operands(steps_of(links)) if isinstance(o, Node)]
        held = self._lifetimes.held_between([links[0].value, *operands], link.value, link.nodes)
        # Eager holds the running value, and its next step may need no other buffer.
        writes = buffers.writes_its_input(link, self._effects)
        needs_another = writes and not buffers.may_overwrite(links[0], self._effects)
        return not held <= (0 if needs_another else 1)

    def _plan(self, links: Sequence[Link]) -> Fusion | None:
        first, effects, chain = links[0], self._effects, steps_of(links)
        nodes = tuple(node for link in links for node in link.nodes)
        names = [link.name for link in links if not link.does_nothing]
        bias = None if first.head else match_bias(first.value, effects.calls[first.value])
        takes_bias = False
        if bias and fits_one_pass((bias, *chain)) and safety.may_take_bias(links, effects):
            chain, names, takes_bias = (bias, *chain), ["bias", *names], True
        if len(names) == 1 and first.operator.is_cast:
            return None
        # On the CPU, eager's mask of a dropout has the tensor's dtype.
        draws_better = self._options.fast_dropout or not on_gpu(example(first.value))
        needs_recipe = len(names) == 1 and not (first.pays_alone or (first.draws and draws_better))
        needs_recipe = needs_recipe and not self._saves_only_masks(links)
        if needs_recipe and not self._may_get_recipe(links):
            cut = self._cuts.get(nodes[-1]) or self._cuts.get(nodes[0])
            reason = "alone, it would gain nothing" + (f", and {cut}" if cut else "")
            self._leave(first.name, nodes[0], reason)
            return None
        entry = Entry(tuple(names), source_line(first.nodes[-1]))
        plan = buffers.plan(links, chain, effects)
        ranges = [pair for link in links for pair in ranges_of(link) if isinstance(pair[0], Node)]
        lowered = lowered_dtype(nodes[-1], effects, self._taken)
        has_one_reader = is_read_once(nodes[-1], effects)
        if not first.head and has_one_reader and lowered == example(first.value).dtype:
            chain = _without_widening(chain)
        members = chain, takes_bias, entry, plan, ranges, needs_recipe
        return Fusion(first.value, nodes, first.head, *members, lowered, has_one_reader)

    def _saves_only_masks(self, links: Sequence[Link]) -> bool:
        """Where eager keeps a tensor that no later layer wants."""
        chain, result = steps_of(links), links[-1].nodes[-1]
        if links[0].head or tensor_operands(chain) or not is_read_by_frozen_layers_only(result):
            return False
        is_kinked = chain[0].name not in ("add", "sub", "sub_reverse", "mul", "div")
        return is_kinked and not saved_by_chain(chain, True, 0).snapshots

    def _may_get_recipe(self, links: Sequence[Link]) -> bool:
        link, result = links[0], links[-1].nodes[-1]
        # These keep their input, from which the next layer can have the result again.
        operand = example(link.steps[0].first) if link.name == "mul" else None
        keeps_input = link.head is not None or getattr(operand, "requires_grad", False)
        keeps_input |= link.draws  # Others may keep its input.
        # PyTorch's own operator could get no recipe through a node such as `dropout(p=0)`.
        keeps_input |= len(links) > 1 and bool(saved_by_chain(steps_of(links), True, 0).tensors & 1)
        is_shortcut = link.name == "batch_norm" and is_only_added(result)
        is_wanted = is_kept_later(result) or (is_shortcut and example(result).requires_grad)
        return keeps_input and is_wanted and self._options.recompute and not is_small(result)

    def _leave(self, name: str, node: Node, reason: str) -> None:
        self.left.append(Entry((name,), source_line(node), reason))


def _without_widening(chain: tuple[ChainStep, ...]) -> tuple[ChainStep, ...]:
    """For a chain that ends with a cast to float32, which its only reader undoes."""
    before = chain[:-1]
    if len(before) != 1 or tensor_operands(before) or chain[-1].rounding:
        return chain
    # A derivative that is taken from the result would get the rounded one.
    return chain if len(before) in saved_by_chain(before, True, 0).snapshots else before
