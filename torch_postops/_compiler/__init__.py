"""`backend="postops"`, `tp.compile` and `tp.explain`.

Dynamo's graph stays in Python and under eager autograd, so no code is generated, weights are read
at each call, and double backward works. Each entry below may import only from those after it.

    explain     `tp.explain`
    regions/    `tp.compile`, which compiles a model in parts
    backend     the function that Dynamo calls
    pipeline    takes one graph through the stages below, and runs it
    accounting  measures what is kept, for `explain`
    emit        puts the fusions and their recipes in the graph
    fusions/    one file for each fusion, and the table of them
    chains/     builds chains of steps, for the fusions that run one
    memory/     decides what backward keeps, and what it recomputes
    tracing/    gives back the meaning that a program loses when Dynamo traces it
    report      what was done, and why not
    graph/      reads Dynamo's graph, and says what each operator does
    options     what the user can set
"""
