"""Rejects a trace that does not mean what the program meant, before anything is rewritten."""

from torch_postops._backend import blocks, checkpoints
from torch_postops._backend.report import note_left_to_eager
from torch_postops._platform.dynamo.blocks import is_on_another_stream
from torch_postops._platform.dynamo.frames import Frame

_STREAMS = "its function switches streams, so it runs in eager PyTorch"


def require_a_faithful_trace() -> None:
    """Raises, to have Dynamo trace the frame again or leave it to eager PyTorch."""
    frame = Frame.being_compiled()
    if frame is None:
        return
    nodes = [node for graph in frame.graphs for node in graph.nodes]
    on_a_stream = next(filter(is_on_another_stream, nodes), None)
    if frame.is_retraced:
        # Entering the stream would not be enough. A graph frees each tensor after its last use,
        # when the program may still count on holding it for another stream.
        if on_a_stream:
            note_left_to_eager("stream", on_a_stream.stack_trace or "", _STREAMS)
            frame.leave_to_eager()
    elif (
        on_a_stream
        or frame.calls_a_custom_function
        or any(map(checkpoints.is_traced_as_non_reentrant, nodes))
        # A block could begin in one piece, and end in another.
        or (frame.is_split_by_ddp and any(map(blocks.has_any, frame.graphs)))
    ):
        frame.retrace(on_refusal=note_left_to_eager)
