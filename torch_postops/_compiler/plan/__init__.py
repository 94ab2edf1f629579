"""Decides what to fuse and what to keep for backward."""
