"""Makes the second run of a checkpoint around compiled code save what its first run saved.

Dynamo may divide the two runs into other graphs, since Python objects change in between: a lazy
layer gets its weights, or a warning is logged only once. Unfused graphs save what eager PyTorch
does, however they are divided. So the first run fuses only a graph that the second will meet again,
and the second fuses only what the first did.
"""

from torch_postops._compat import checkpoint_runs
from torch_postops._compat.checkpoint_runs import CheckpointRun

MAY_DIFFER = "in a checkpoint, its function has a graph break or changes a Python object"


def may_fuse(run: CheckpointRun, function: object, is_all_of_a_pure_function: bool) -> bool:
    # Not the graph itself, since one for other sizes may take its place, and saves the same.
    key = run.saved_count, id(function)
    # A caller that is compiled in pieces now may be one graph later, with this function inside.
    if run.is_first and is_all_of_a_pure_function and checkpoint_runs.count_compiled_callers() <= 1:
        run.notes.add(key)
        return True
    return not run.is_first and key in run.notes
