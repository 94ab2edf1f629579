"""Pickles from version 0.1.0 look for these functions here."""

from torch_postops._functional.products import conv2d, linear

__all__ = ["conv2d", "linear"]
