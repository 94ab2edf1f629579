"""Reads Dynamo's graph: its calls, its tensors, and what each operator may do."""
