"""What the package stands on: the compiled library, and PyTorch's private API."""
