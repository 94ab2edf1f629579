"""Turns steps into calls of `torch.ops.torch_postops`."""
