"""One of Dynamo's graphs, rewritten, with the record of what was done to it."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from torch_postops._compat import checkpoint_runs, pytorch
from torch_postops._compiler.accounting import Accountant, open_ledger
from torch_postops._compiler.analysis.whole_numbers import find_rounding_sensitive
from torch_postops._compiler.emit import Emitter
from torch_postops._compiler.graph.bodies import Bodies, copy_for_later, find_bodies
from torch_postops._compiler.graph.calls import read_call, spelling_of
from torch_postops._compiler.graph.replacements import Watch
from torch_postops._compiler.graph.strides import correct_examples
from torch_postops._compiler.graph.targets import bind_targets
from torch_postops._compiler.loss_call import LossCall, emit_loss
from torch_postops._compiler.match.matching import is_candidate
from torch_postops._compiler.options import Options
from torch_postops._compiler.plan import safety
from torch_postops._compiler.plan.fusion import Fusion
from torch_postops._compiler.plan.hosting import find_products
from torch_postops._compiler.plan.losses import Loss
from torch_postops._compiler.plan.recomputation import Recomputation, plan_recomputation
from torch_postops._compiler.plan.rewriting import rewrite, thread_writes
from torch_postops._compiler.plan.rotations import Rotation, RotationCall
from torch_postops._compiler.plan.search import Search
from torch_postops._compiler.prepared import PreparedCall
from torch_postops._compiler.report import Entry, Report, open_report, rows, source_line
from torch_postops._compiler.tracing import blocks, checkpoints, second_runs

_log = logging.getLogger("torch_postops")

_PLAIN_TYPES = (Tensor, Parameter)


@contextlib.contextmanager
def reporting() -> Iterator[Report]:
    """Each graph that runs inside this block adds its entries."""
    report = Report()
    token = open_report.set(report)
    try:
        yield report
    finally:
        open_report.reset(token)


class FusedGraph:
    """`function` is what was traced. `is_all_of_it` says that it does nothing but this graph."""

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[object],
        options: Options,
        function: object,
        is_all_of_it: bool,
    ) -> None:
        module = copy_for_later(module)()  # Dynamo's own would keep its tracer alive.
        self._function, self._is_all_of_it = function, is_all_of_it
        self._fused: list[tuple[Entry, PreparedCall | LossCall | RotationCall]] = []
        self._products: list[tuple[Entry, PreparedCall]] = []
        self._labels: dict[Node, Entry] = {}
        self._module, self._watch = module, Watch()
        self._left: list[Entry] = []
        bodies = find_bodies(module)
        checkpoints.restore(module, bodies)
        build_unfused = copy_for_later(module)
        self._unfused = functools.cache(lambda: _finished(build_unfused()))
        types = {type(x) for x in inputs if isinstance(x, Tensor)}.difference(_PLAIN_TYPES)
        if types:
            names = ", ".join(sorted(subclass.__name__ for subclass in types))
            reason = f"an input is a tensor subclass ({names}), which may redefine any operator"
            self._leave(module, reason)
        else:
            self._fuse(module, bodies, options, use_of_outputs=None)
        self._forward = _finished(module).forward
        self._tell(has_subclass=bool(types))

    def run(self, *inputs: Any) -> Any:
        run = checkpoint_runs.current()
        if run and not second_runs.may_fuse(run, self._function, self._is_all_of_it):
            return self._run_unfused(inputs)
        self._watch.check()
        if (ledger := open_ledger.get()) is None:
            outputs = self._forward(*inputs)
        else:
            outputs = Accountant(self._module, self._labels, ledger).call(inputs)
        if (report := open_report.get()) is not None:
            for entry, chain in self._fused:
                entries = report.left if chain.refusal else report.fused
                entries.append(replace(entry, reason=chain.refusal))
            report.left.extend(self._left)
            report._products.extend(e for e, call in self._products if call.head_was_on_our_kernels)
        return outputs

    def _run_unfused(self, inputs: Sequence[Any]) -> Any:
        if (report := open_report.get()) is not None:
            report.left.extend(replace(e, reason=second_runs.MAY_DIFFER) for e, _ in self._fused)
        return self._unfused().forward(*inputs)

    def _fuse(
        self,
        module: GraphModule,
        bodies: Bodies,
        options: Options,
        use_of_outputs: str | None,
    ) -> None:
        thread_writes(module.graph)
        correct_examples(module.graph)
        sensitive = find_rounding_sensitive(module, bodies, use_of_outputs)
        search = Search(module.graph, sensitive, options)
        self._left += search.left
        groups: list[Fusion | Loss | Rotation] = [
            *search.fusions,
            *search.losses,
            *search.rotations,
        ]
        spellings = [set(filter(None, map(spelling_of, group.nodes))) for group in groups]
        calls: dict[Node, PreparedCall | LossCall | RotationCall] = {
            loss.node: emit_loss(loss, options) for loss in search.losses
        }
        calls |= {rotation.nodes[-1]: RotationCall(rotation) for rotation in search.rotations}
        for fusion in search.fusions:
            rewrite(fusion)
        products = find_products(module.graph) if options.products else {}
        casts = search.shared_casts
        plan = plan_recomputation(module.graph, casts) if options.recompute else Recomputation()
        emitter = Emitter(module.graph, products, casts, plan, options)
        calls |= emitter.calls
        self._products += emitter.products
        self._labels |= emitter.labels | {
            loss.node: replace(loss.entry, reason="it is the loss") for loss in search.losses
        }
        for group, spelled in zip(groups, spellings, strict=True):
            call = calls[group.nodes[-1]]
            self._fused.append((group.entry, call))
            self._watch.add(spelled, call.set_functions_replaced)
        for node, body in bodies.items():
            if checkpoint := next(filter(checkpoints.is_checkpoint, node.users), None):
                self._fuse_checkpoint(checkpoint, node, body, options, sensitive.get(checkpoint))
            elif any(user.op != "output" for user in node.users):
                self._leave(body, "it is inside a custom autograd function, a hook or control flow")

    def _fuse_checkpoint(
        self, checkpoint: Node, node: Node, body: GraphModule, options: Options, use: str | None
    ) -> None:
        if checkpoints.is_reentrant(checkpoint):
            # Its two bodies must draw the same masks, even if only one of them fuses a dropout.
            options = replace(options, fast_dropout=False)
        fused_before, left_before = len(self._fused), len(self._left)
        self._fuse(body, find_bodies(body), options, use)
        if not checkpoints.runs_in_forward(node, checkpoint):  # The report has these lines already.
            del self._fused[fused_before:], self._left[left_before:]

    def _leave(self, module: GraphModule, reason: str) -> None:
        for node in module.graph.nodes:
            if (call := read_call(node)) and is_candidate(node, call):
                self._left.append(Entry((call.name,), source_line(node), reason))
        for body in find_bodies(module).values():
            self._leave(body, reason)

    def _tell(self, has_subclass: bool) -> None:
        for count, operators, source, _ in rows(entry for entry, _ in self._fused):
            _log.info("fused %s %s%s", count, operators, source and f" at {source}")
        for count, operators, source, reason in rows(self._left):
            _log.debug("left %s %s%s: %s", count, operators, source and f" at {source}", reason)
        # A small graph between two graph breaks often has nothing to fuse, and that is no news.
        reasons = {str(entry.reason) for entry in self._left}
        if reasons and not self._fused and (has_subclass or safety.are_about_devices(reasons)):
            _warn_once(min(reasons))


def _finished(module: GraphModule) -> GraphModule:
    for graph in module.modules():
        if isinstance(graph, GraphModule):
            blocks.end_on_exceptions(graph)
            bind_targets(graph.graph)
            graph.recompile()
            pytorch.hide_from_global_hooks(graph)
    return module


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"torch_postops: the backend left a whole graph unfused, because {reason}. "
        "`torch_postops.explain` lists what is fused and what is not.",
        stacklevel=1,
    )
