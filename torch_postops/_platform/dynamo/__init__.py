"""Has Dynamo trace a frame again, where its own trace does not mean what the program meant.

All of this is private API. It is slow to import, so only the backend does.

    frames                 the frame that is being compiled, and its second trace
    subgraphs              traces a call into a graph of its own, and adds a node for it
    custom_functions       puts the real `apply` of an autograd function in the graph
    reentrant_checkpoints  traces a checkpoint's function both with and without gradients
    selective              chooses the frames that are traced, and where their graphs end
    blocks                 the nodes that `with` blocks leave in a graph
"""
