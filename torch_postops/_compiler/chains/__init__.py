"""Builds chains of steps from a graph's nodes, for the fusions that run one.

steps     a chain's steps, with nodes for their tensors
links     a piece of the graph that can become steps, or a head
patterns  the calls that can become steps
formulas  activations that are written out in several calls, with `polynomial`
rounding  makes 16-bit values round where eager's do
safety    the rules that keep a program's meaning
peak      the rules that keep a chain from raising the peak of memory
growth    joins links into the longest chains that those rules allow
prepared  describes a head and a chain to the extension
"""
