"""One of Dynamo's graphs, rewritten, with the record of what was done to it."""

import functools
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from torch_postops._compat import checkpoint_runs, pytorch
from torch_postops._compiler.accounting import Accountant, open_ledger
from torch_postops._compiler.chains.patterns import is_candidate
from torch_postops._compiler.emit import Emitter
from torch_postops._compiler.fusions import FUSIONS
from torch_postops._compiler.fusions.base import Fusion, Search
from torch_postops._compiler.graph.autocast import find_shared_casts
from torch_postops._compiler.graph.bodies import Bodies, copy_for_later, find_bodies
from torch_postops._compiler.graph.calls import read_call, spelling_of
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import NO_KERNELS
from torch_postops._compiler.graph.last_bits import find_rounded_later
from torch_postops._compiler.graph.replacements import Watch
from torch_postops._compiler.graph.rewriting import drop_unused, thread_writes
from torch_postops._compiler.graph.strides import correct_examples
from torch_postops._compiler.graph.targets import bind_targets
from torch_postops._compiler.memory.planner import MemoryPlan, plan_memory
from torch_postops._compiler.options import Options
from torch_postops._compiler.report import Entry, entry_at, open_report, rows
from torch_postops._compiler.tracing import checkpoints, second_runs
from torch_postops._compiler.tracing.with_statements import end_on_exceptions

_log = logging.getLogger("torch_postops")

_PLAIN_TYPES = (Tensor, Parameter)


class FusedGraph:
    """`function` is what was traced. `is_all_of_it` says that it does nothing but this graph.

    The outputs at the places `only_returned` become None if they are the logits of a fused loss.
    """

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[object],
        options: Options,
        function: object,
        is_all_of_it: bool,
        only_returned: Sequence[int] = (),
    ) -> None:
        module = copy_for_later(module)()  # Dynamo's own would keep its tracer alive.
        self._function, self._is_all_of_it = function, is_all_of_it
        self._fusions: list[Fusion] = []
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
            self._fuse(module, bodies, options, use_of_outputs=None, only_returned=only_returned)
        self._forward = _finished(module).forward
        self._tell(has_subclass=bool(types))

    @property
    def omitted_outputs(self) -> list[int]:
        """The places of the logits that it does not return."""
        if not any(fusion.omits_outputs for fusion in self._fusions):
            return []
        outputs: Any = self._module.graph.output_node().args[0]
        return [place for place, node in enumerate(outputs) if node is None]

    def run(self, *inputs: Any) -> Any:
        run = checkpoint_runs.current()
        if run and not second_runs.may_fuse(run, self._function, self._is_all_of_it):
            return self._run_unfused(inputs)
        self._watch.check()
        if (ledger := open_ledger.get()) is None:
            outputs = self._forward(*inputs)
        else:
            namers = {fusion.nodes[-1]: fusion.name_saved for fusion in self._fusions}
            outputs = Accountant(self._module, self._labels, namers, ledger).call(inputs)
        if (report := open_report.get()) is not None:
            for fusion in self._fusions:
                fusion.add_to(report)
            report.left.extend(self._left)
        return outputs

    def _run_unfused(self, inputs: Sequence[Any]) -> Any:
        if (report := open_report.get()) is not None:
            report.left.extend(replace(e, reason=second_runs.MAY_DIFFER) for e in self._listed())
        return self._unfused().forward(*inputs)

    def _fuse(
        self,
        module: GraphModule,
        bodies: Bodies,
        options: Options,
        use_of_outputs: str | None,
        only_returned: Sequence[int] = (),
    ) -> None:
        thread_writes(module.graph)
        drop_unused(module.graph)
        correct_examples(module.graph)
        effects = Effects(module.graph, find_rounded_later(module, bodies, use_of_outputs))
        outputs: Any = module.graph.output_node().args[0]
        search = Search(effects, options, [outputs[place] for place in only_returned])
        for find in FUSIONS:
            find(search)
        found = sorted(set(search.fusions.values()), key=lambda fusion: fusion.nodes[-1])
        casts, plan = find_shared_casts(effects, search.reserved), MemoryPlan()
        if options.recompute:
            plan = plan_memory(effects.calls, {x.nodes: x.saves for x in found if x.saves}, casts)
        used = [fusion for fusion in found if fusion.nodes[-1] not in plan.unfused]
        for fusion in used:
            spellings = set(filter(None, map(spelling_of, fusion.nodes)))
            self._watch.add(spellings, fusion.set_functions_replaced)
        emitter = Emitter(module.graph, casts, plan)
        emitter.emit(used, effects.calls)
        self._fusions += used
        self._labels |= emitter.labels
        self._left += search.left + [x.entry for x in found if x.nodes[-1] in plan.unfused]
        for node, body in bodies.items():
            if checkpoint := next(filter(checkpoints.is_checkpoint, node.users), None):
                use = effects.rounded_later.get(checkpoint)
                self._fuse_checkpoint(checkpoint, node, body, options, use)
            elif any(user.op != "output" for user in node.users):
                self._leave(body, "it is inside a custom autograd function, a hook or control flow")

    def _fuse_checkpoint(
        self, checkpoint: Node, node: Node, body: GraphModule, options: Options, use: str | None
    ) -> None:
        if checkpoints.is_reentrant(checkpoint):
            # Its two bodies must draw the same masks, even if only one of them fuses a dropout.
            options = replace(options, fast_dropout=False)
        fused_before, left_before = len(self._fusions), len(self._left)
        self._fuse(body, find_bodies(body), options, use)
        if not checkpoints.runs_in_forward(node, checkpoint):  # The report has these lines already.
            del self._fusions[fused_before:], self._left[left_before:]

    def _leave(self, module: GraphModule, reason: str) -> None:
        for node in module.graph.nodes:
            if (call := read_call(node)) and is_candidate(node, call):
                self._left.append(entry_at(node, [call.name], reason))
        for body in find_bodies(module).values():
            self._leave(body, reason)

    def _listed(self) -> list[Entry]:
        return [replace(fusion.entry, reason=None) for fusion in self._fusions if fusion.is_listed]

    def _tell(self, has_subclass: bool) -> None:
        for count, operators, source, _ in rows(self._listed()):
            _log.info("fused %s %s%s", count, operators, source and f" at {source}")
        for count, operators, source, reason in rows(self._left):
            _log.debug("left %s %s%s: %s", count, operators, source and f" at {source}", reason)
        # A small graph between two graph breaks often has nothing to fuse, and that is no news.
        reasons = {str(entry.reason) for entry in self._left}
        has_no_kernels = any(reason.startswith(NO_KERNELS) for reason in reasons)
        if reasons and not self._listed() and (has_subclass or has_no_kernels):
            _warn_once(min(reasons))


def _finished(module: GraphModule) -> GraphModule:
    for graph in module.modules():
        if isinstance(graph, GraphModule):
            end_on_exceptions(graph)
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
