"""The package's private switches that tests turn. No other test file knows where they are."""

import contextlib

from torch_postops import _C


@contextlib.contextmanager
def _switched(name, value):
    original = getattr(_C.switches, name)
    setattr(_C.switches, name, value)
    try:
        yield
    finally:
        setattr(_C.switches, name, original)


def recomputation_everywhere():
    """A context in which no result is too small to be recomputed. Compile and call inside it."""
    return _switched("least_recipe_bytes", 1)


def own_products_everywhere():
    """A context in which our kernels take every product that they can, even where they lose."""
    return _switched("products_must_pay", False)


def only_products_that_pay():
    """The default, for use inside the context above."""
    return _switched("products_must_pay", True)


def own_norms_everywhere():
    """The same for normalisations."""
    return _switched("norms_must_pay", False)


def own_losses_everywhere():
    """The same for the backend's cross-entropy."""
    return _switched("losses_must_pay", False)


def gpu_chunks_of(rows):
    """A context in which a GPU's loss takes so many rows at a time."""
    return _switched("gpu_chunk_rows", rows)
