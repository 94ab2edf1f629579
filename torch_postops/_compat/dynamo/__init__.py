"""Watches Dynamo while it traces for the backend, so that a trace means what the program meant.

All of this is private API. It is slow to import, so only the backend does. Importing it also looks
up every name that it replaces, so that a PyTorch which has renamed one is refused.

    frames                 takes over each trace that is made for the backend
    traces                 one such trace, and the ways to leave some of it to eager PyTorch
    reasons                the list of what a trace cannot be trusted with
    handlers               reads from bytecode whether a function catches an operator's error
    guards                 the guards that Dynamo leaves out
    multi_head_attention   traces into the function behind `nn.MultiheadAttention`
    warning_once           moves that call of a logger behind the graph
    subgraphs              traces a call into a graph of its own, and adds a node for it
    custom_functions       puts the real `apply` of an autograd function in the graph
    reentrant_checkpoints  traces a checkpoint's function both with and without gradients
    returns                tells which of a graph's outputs the program only returns
    selective              chooses the frames that are traced, and where their graphs end
    recompile_limits       keeps those frames from using up another backend's recompilations
    blocks                 the nodes that `with` blocks leave in a graph
"""

import torch

if torch.__version__ >= "2.17.0.dev0":
    raise ImportError(
        f"torch_postops: the backend supports PyTorch up to 2.16, but {torch.__version__} is "
        "running. It relies on private parts of Dynamo, which each release changes."
    )
