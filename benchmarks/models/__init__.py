"""Whole models through `backend="postops"`. Run `python -m benchmarks.models --help`."""
