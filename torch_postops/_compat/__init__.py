"""PyTorch's private Python API, with the checks that it is as expected."""
