"""Decides which tensors are saved for backward, and which are recomputed there.

saves      how an operator or a fusion states what it saves
operators  states that for PyTorch's operators
probe      runs one of those on fake tensors, to find out
values     groups tensors by their memory, and says who else can reach it
planner    turns those facts into costs, and the cheapest choice into a plan
cut        finds the cheapest choice
recipes    has a call follow the plan
"""
