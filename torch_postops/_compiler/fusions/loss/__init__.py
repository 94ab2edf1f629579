"""A loss on logits, with as much as it can take of what leads to it (csrc/ops/loss/loss_call.h).

Matches: cross-entropy, and whatever else turns each row of the same logits into one number. The
         search goes back through views, casts and steps for as long as nothing else reads them, and
         then to a linear layer.
Saves:   the logits, which backward overwrites with their gradient. With the layer, none exist.
Calls:   `_C.loss_of_product` if it has the layer, and otherwise `_C.loss_of_logits`.

Each file below may import only from those after it.

    call      puts one call in the place of a loss's nodes
    results   makes each reading's result from the numbers that the kernels give for each row
    match     gathers the readings of the same logits into a loss, and checks it
    returned  finds the logits that the option "return_logits" leaves out
    readings  recognises the calls that turn a row into a number
    stages    recognises the calls between the logits and those
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from torch_postops._compiler.fusions.base import Search
from torch_postops._compiler.fusions.loss.call import LossCall
from torch_postops._compiler.fusions.loss.match import Loss, match, sharing_logits
from torch_postops._compiler.fusions.loss.readings import NAMES, Reading, read
from torch_postops._compiler.fusions.loss.returned import Readers
from torch_postops._compiler.graph.examples import needs_grad
from torch_postops._compiler.report import entry_at


def find(search: Search) -> None:
    by_source: dict[Node, list[Reading]] = defaultdict(list)
    for node, call in search.calls_named(*NAMES):
        if isinstance(reading := read(node, call, search.effects), str):
            _leave(search, node, call.name, reading)
        elif reading:
            by_source[reading.source].append(reading)
    for readings in by_source.values():
        trains = needs_grad([reading.node for reading in readings])
        readers = Readers(search.effects, search.only_returned if trains else ())
        for loss in _losses_among(readings, readers, search):
            if loss.may_pay:
                search.take(LossCall(loss, search))
            else:
                # It still keeps its nodes from the chains. A checkpoint may recompute it through a
                # graph for any size, which would run those nodes as they are.
                search.reserved.update(loss.nodes)
                last = loss.readings[-1]
                _leave(search, last.node, last.name, "it has too few logits or classes to gain")


def _losses_among(readings: list[Reading], readers: Readers, search: Search) -> Iterator[Loss]:
    groups, refusals = sharing_logits(readings, readers)
    for group in groups:
        loss = match(group, readers)
        if isinstance(loss, Loss):
            yield loss
        elif len(group) == 1:
            refusals.append((group[0], loss))
        else:
            # A cross-entropy can still be taken by itself, with logits that others read.
            for reading in group:
                if reading.criterion:
                    yield from _losses_among([reading], readers, search)
                else:
                    refusals.append((reading, loss))
    for reading, reason in refusals:
        if reading.normalises:  # Any other may have nothing to do with a loss.
            _leave(search, reading.node, reading.name, reason)


def _leave(search: Search, node: Node, name: str, reason: str) -> None:
    search.left.append(replace(entry_at(node, [name], reason), _is_loss=True))
