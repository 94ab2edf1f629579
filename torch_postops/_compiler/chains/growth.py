"""Joins links into the longest chains that the rules allow."""

from collections.abc import Iterable, Iterator, Sequence, Set

from torch.fx import Node

from torch_postops._compiler.chains import peak, safety
from torch_postops._compiler.chains.formulas import match_formulas
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.patterns import is_candidate, match_call
from torch_postops._compiler.chains.peak import Lifetimes
from torch_postops._compiler.graph.calls import replaced_call
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.report import Entry, entry_at


class Growth:
    """`chains` has no node that is `taken`. The `offered` links come from other fusions' files."""

    def __init__(self, effects: Effects, taken: Set[Node], offered: Iterable[Link]) -> None:
        self._effects, self._lifetimes = effects, Lifetimes(effects.calls)
        self.left: list[Entry] = []  # the calls that could be no link
        self.ends: dict[Node, str] = {}  # why a chain ends just before or after a node
        chains: dict[Node, list[Link]] = {}  # by their last node
        for ways in self._safe_links(taken, offered):
            for link in ways:
                can_follow = link.head is None and link.value in chains
                if can_follow and self._can_join(chains[link.value], link):
                    chains[link.nodes[-1]] = [*chains.pop(link.value), link]
                    break
            else:
                # A new chain starts on the side that it may be able to overwrite.
                link = max(ways, key=lambda x: (not x.casts, effects.is_private(x.value, x.nodes)))
                if not link.does_nothing:
                    chains[link.nodes[-1]] = [link]
        self.chains = list(chains.values())

    def _safe_links(self, taken: Set[Node], offered: Iterable[Link]) -> Iterator[list[Link]]:
        """For each node in order, the ways in which a link can give its value."""
        whole: dict[Node, Link] = {}
        covered = set(taken)
        candidates = [*match_formulas(self._effects.calls), *offered]
        for link in sorted(candidates, key=lambda link: -len(link.nodes)):
            if covered.isdisjoint(link.nodes) and not self._why_not(link):
                covered.update(link.nodes)
                whole[link.nodes[-1]] = link
        for node, call in self._effects.calls.items():
            if node in whole:
                yield [whole[node]]
            elif node in covered:
                continue
            elif call is not None:
                verdicts = [(way, self._why_not(way)) for way in match_call(node, call)]
                if objections := [why for _, why in verdicts if why]:
                    self.ends[node] = objections[0]
                if ways := [way for way, why in verdicts if isinstance(way, Link) and not why]:
                    yield ways
                elif objections and is_candidate(node, call):
                    self.left.append(entry_at(node, [call.name], objections[0]))
            elif (call := replaced_call(node)) and is_candidate(node, call):
                reason = "a function of this name has been replaced"
                self.left.append(entry_at(node, [call.name], reason))

    def _why_not(self, way: Link | str) -> str | None:
        return way if isinstance(way, str) else safety.why_not_link(way, self._effects)

    def _can_join(self, links: Sequence[Link], link: Link) -> bool:
        objection = safety.why_not_join(links, link, self._effects)
        objection = objection or peak.why_not_join(links, link, self._lifetimes, self._effects)
        if objection:
            self.ends[link.value] = self.ends[link.nodes[-1]] = objection
        return not objection
