"""Gives back the meaning that a program loses when Dynamo traces it."""
