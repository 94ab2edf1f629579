"""`torch.compile(model, backend="postops")`: runs a model's chains on the fused kernels.

Dynamo's graph stays in Python and under eager autograd, so nothing is compiled, weights are read at
each call, and double backward works.

    backend    the function that Dynamo calls
    pipeline   takes one graph through the stages below
    graph/     reads Dynamo's graph, and says what each operator does
    tracing/   gives back the meaning that a program loses when Dynamo traces it
    match/     finds the pieces that can become steps or a head
    analysis/  effects, lifetimes, and where a last bit matters
    plan/      what to fuse, what to keep for backward, and the rules for both
    emit       puts a prepared call in the place of each fusion
    prepared   describes one such call to C++
    loss_call  does both for a loss
    lean_calls finds the operators that have a form which keeps less
    accounting measures what is kept, for `explain`
    options    what the user can set
    report     what was done, and why not
"""
