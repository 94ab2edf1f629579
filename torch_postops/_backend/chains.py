"""Grows the longest chains that the safety rules allow, and keeps those that pay."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from torch_postops._backend import buffers, safety
from torch_postops._backend.calls import example
from torch_postops._backend.effects import Effects
from torch_postops._backend.matching import (
    Link,
    match_bias,
    match_call,
    match_formulas,
    name_of,
    tensor_operand,
)
from torch_postops._extension import _C
from torch_postops.steps import Step

_log = logging.getLogger("torch_postops")


@dataclass(frozen=True)
class Fusion:
    """`fused_postops(source, steps)` in the place of `nodes`."""

    source: Node
    nodes: tuple[Node, ...]
    steps: tuple[Step, ...]
    takes_bias: bool  # the first step adds it, and the source no longer does
    inplace: bool
    copied: buffers.Copies

    def __str__(self) -> str:
        names = [name_of(step) for step in self.steps]
        if self.takes_bias:
            names[0] = "bias"
        where = f"{self.source} {list(example(self.source).shape)}"
        return f"{', '.join(names)}{' in place' * self.inplace}: {where} to {self.nodes[-1]}"


def find_chains(graph: Graph) -> list[Fusion]:
    effects = Effects(graph)
    fusions = (_plan(links, effects) for links in _grow(effects))
    return [fusion for fusion in fusions if fusion is not None]


def _grow(effects: Effects) -> list[list[Link]]:
    chains: dict[Node, list[Link]] = {}  # by their last node
    for ways in _safe_links(effects):
        for link in ways:
            if link.value in chains and _can_join(chains[link.value], link, effects):
                chains[link.nodes[-1]] = [*chains.pop(link.value), link]
                break
        else:
            # A dead input can be overwritten.
            link = max(ways, key=lambda link: effects.is_private(link.value, link.nodes))
            if link.steps:
                chains[link.nodes[-1]] = [link]
    return list(chains.values())


def _safe_links(effects: Effects) -> Iterator[list[Link]]:
    """For each node in order, the ways in which steps can give its value."""
    formulas = {
        node: link
        for node, link in match_formulas(effects.calls).items()
        if _is_safe(link, effects)
    }
    covered = {node for link in formulas.values() for node in link.nodes}
    for node, call in effects.calls.items():
        if node in formulas:
            yield [formulas[node]]
        elif call is not None and node not in covered:
            ways = [link for link in match_call(node, call) if _is_safe(link, effects)]
            if ways:
                yield ways


def _is_safe(link: Link, effects: Effects) -> bool:
    objection = safety.why_not_link(link, effects)
    if objection:
        _log.debug("did not fuse %s after %s: %s", link.nodes[-1], link.value, objection)
    return not objection


def _can_join(links: Sequence[Link], link: Link, effects: Effects) -> bool:
    objection = safety.why_not_join(links, link, effects)
    if not objection and not _fits_one_pass(_steps_of([*links, link])):
        objection = "the chain fills one pass"
    if objection:
        _log.debug("did not fuse %s after %s: %s", link.nodes[-1], link.value, objection)
    return not objection


def _plan(links: Sequence[Link], effects: Effects) -> Fusion | None:
    source, chain = links[0].value, _steps_of(links)
    nodes = tuple(node for link in links for node in link.nodes)
    if objection := safety.why_not_end(nodes[-1], effects):
        _log.debug("did not fuse %s after %s: %s", nodes[-1], source, objection)
        return None
    bias = match_bias(source, effects.calls[source])
    takes_bias = False
    if bias and _fits_one_pass([bias, *chain]) and safety.may_take_bias(links, effects):
        chain, takes_bias = (bias, *chain), True
    if len(chain) == 1 and not links[0].pays_alone:
        _log.debug("did not fuse %s: alone, it would gain nothing", nodes[0])
        return None
    inplace = buffers.may_overwrite(links, chain, effects)
    copied = buffers.needs_copies(links, chain, effects)
    return Fusion(source, nodes, chain, takes_bias, inplace, copied)


def _steps_of(links: Sequence[Link]) -> tuple[Step, ...]:
    return tuple(step for link in links for step in link.steps)


def _fits_one_pass(chain: Sequence[Step]) -> bool:
    # A longer chain would keep other tensors for backward.
    operands = sum(tensor_operand(step) is not None for step in chain)
    return len(chain) <= _C.MAX_PASS_STEPS and operands <= _C.MAX_PASS_OPERANDS
