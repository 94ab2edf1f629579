"""Reads Dynamo's graph, and says what each operator does."""
