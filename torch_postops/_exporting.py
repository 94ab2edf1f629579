"""`torch.compiler.is_exporting`, in a form that Dynamo answers truly in every supported PyTorch."""

import torch

__all__ = ["is_exporting"]

if torch.__version__ >= "2.13":
    from torch.compiler import is_exporting
else:

    def is_exporting() -> bool:
        # In PyTorch 2.11, Dynamo takes the public function to be always true. 2.16 has no flag.
        return torch.compiler._is_exporting_flag
