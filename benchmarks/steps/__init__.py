"""Whole training steps of language models, with their heads and losses."""
