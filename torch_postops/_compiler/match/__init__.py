"""Finds the pieces of a graph that can become steps or a head."""
