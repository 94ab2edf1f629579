"""Chooses which results to compute again, as a minimum cut.

It minimises the bytes that are kept, plus the cost of each result that is computed again. A result
is two nodes of a flow network. The edge between them is cut to keep it, and the edge from the
source to the first is cut to compute it. Backward's needs are joined to the sink.
"""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import networkx

T = TypeVar("T", bound=Hashable)

# Backward holds a computed result until all its readers have run. So a residual stream keeps every
# third block's result, and no recomputation runs through the whole network.
_MOST_NEEDED_IN_A_ROW = 2
_MOST_IN_A_ROW = 6


class Choice(NamedTuple, Generic[T]):
    """One result."""

    cost_to_keep: int | None  # None where it cannot be kept
    cost_to_compute: int | None  # likewise
    ingredients: Sequence[T]


def choose(choices: Mapping[T, Choice[T]], needed: Collection[T]) -> tuple[set[T], set[T]]:
    """The results to compute, and those that are kept only because they lie too deep.

    Each comes after its ingredients in `choices`. Any that is needed can be kept.
    """
    too_deep: set[T] = set()
    while True:
        computed = _cheapest(choices, needed, too_deep)
        if not (deeper := _too_deep(choices, needed, computed)):
            return computed, too_deep
        too_deep |= deeper


def _cheapest(choices: Mapping[T, Choice[T]], needed: Collection[T], kept: set[T]) -> set[T]:
    # Only what leads to a need matters, and products cut that into small parts.
    wanted, links = set(needed), networkx.Graph()
    for result, choice in reversed(list(choices.items())):
        if result in wanted and choice.cost_to_compute is not None and result not in kept:
            wanted.update(choice.ingredients)
            links.add_node(result)
            links.add_edges_from((result, ingredient) for ingredient in choice.ingredients)
    position = {result: place for place, result in enumerate(choices)}
    computed: set[T] = set()
    for component in networkx.connected_components(links):
        part = sorted(component, key=position.__getitem__)
        places = {result: place for place, result in enumerate(part)}

        def row(result: T, places: Mapping[T, int] = places) -> "_Row":
            keep, compute, ingredients = choices[result]
            if compute is None or result in kept:
                return keep, None, (), result in needed
            return keep, compute, tuple(places[x] for x in ingredients), result in needed

        computed.update(part[place] for place in _minimum_cut(tuple(map(row, part))))
    return computed


# A choice with places for its ingredients, and whether it is needed.
_Row = tuple[int | None, int | None, tuple[int, ...], bool]


@functools.lru_cache(maxsize=256)  # A model's blocks pose the same problem again and again.
def _minimum_cut(rows: tuple[_Row, ...]) -> list[int]:
    network = networkx.DiGraph()

    def join(start: object, end: object, capacity: int | None = None) -> None:
        network.add_edge(start, end, **{} if capacity is None else {"capacity": capacity})

    for place, (keep, compute, ingredients, is_needed) in enumerate(rows):
        join("source", ("made", place), compute)
        join(("made", place), ("at hand", place), keep)
        for ingredient in ingredients:
            join(("at hand", ingredient), ("made", place))
        if is_needed:
            join(("at hand", place), "sink")
    # Its paths are short, so this algorithm's time stays about linear.
    algorithm = networkx.flow.boykov_kolmogorov
    _, (_, backward) = networkx.minimum_cut(network, "source", "sink", flow_func=algorithm)
    return [place for place in range(len(rows)) if ("made", place) in backward]


def _too_deep(choices: Mapping[T, Choice[T]], needed: Collection[T], computed: set[T]) -> set[T]:
    depths: dict[T, tuple[int, int]] = {}
    found = set()
    for result, choice in choices.items():
        if result not in computed:
            continue
        below = [(0, 0), *(depths[x] for x in choice.ingredients if x in depths)]
        of_needed, of_all = (max(column) for column in zip(*below, strict=True))
        if result in needed and (of_needed >= _MOST_NEEDED_IN_A_ROW or of_all >= _MOST_IN_A_ROW):
            found.add(result)
        else:
            depths[result] = of_needed + (result in needed), of_all + 1
    return found
