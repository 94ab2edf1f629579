"""Rejects a trace that does not mean what the program meant, before anything is rewritten."""

from collections.abc import Sequence

from torch.fx import Node

from torch_postops._backend.report import note_left_to_eager
from torch_postops._backend.tracing import blocks, checkpoints
from torch_postops._platform.dynamo.blocks import is_on_another_stream
from torch_postops._platform.dynamo.frames import Frame


def require_a_faithful_trace() -> None:
    """Raises, to have Dynamo trace the frame again or leave it to eager PyTorch."""
    frame = Frame.being_compiled()
    if frame is None:
        return
    nodes = [node for graph in frame.graphs for node in graph.nodes]
    objection = _why_no_graph_will_do(frame, nodes)
    if frame.is_retraced:
        if objection:
            note_left_to_eager(*objection)
            frame.leave_to_eager()
    elif (
        objection
        or frame.calls_a_custom_function
        or any(map(checkpoints.is_traced_as_non_reentrant, nodes))
        # A block could begin in one piece, and end in another.
        or (frame.is_split_by_ddp and any(map(blocks.has_any, frame.graphs)))
    ):
        frame.retrace(on_refusal=note_left_to_eager)


def _why_no_graph_will_do(frame: Frame, nodes: Sequence[Node]) -> tuple[str, str, str] | None:
    """What is in the way, its stack trace, and the reason."""
    if frame.is_under_a_function_mode:
        # Dynamo has traced the mode into the graph, which would then run under the mode again.
        stack_trace = next((node.stack_trace for node in nodes if node.stack_trace), "")
        return "mode", stack_trace, "its function runs under a `TorchFunctionMode`"
    if node := next(filter(is_on_another_stream, nodes), None):
        # Entering the stream would not be enough. A graph frees each tensor after its last use,
        # when the program may still count on holding it for another stream.
        return "stream", node.stack_trace or "", "its function switches streams"
    return None
