"""The package's private switches that tests turn. No other test file knows where they are."""

from unittest import mock

from torch_postops._functional import norm_call, own_products, recipes


def recomputation_everywhere():
    """A context in which no result is too small to be recomputed. Compile and call inside it."""
    return mock.patch.object(recipes, "LEAST_BYTES", 1)


def own_products_everywhere():
    """A context in which our kernels take every product that they can, even where they lose."""
    return mock.patch.object(own_products, "MUST_PAY", False)


def own_norms_everywhere():
    """The same for normalisations."""
    return mock.patch.object(norm_call, "MUST_PAY", False)
