"""Layers that run on the fused kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Proxy

from torch_postops import steps
from torch_postops._functional import lowering
from torch_postops._functional.chains import fused_postops, leaky_relu, relu
from torch_postops._functional.lowering import Entry, PostOps
from torch_postops._operators import dropout, quantization

__all__ = ["FusedPostOps", "LeakyReLU", "PReLU", "ReLU"]


def _is_nested(input: object) -> bool:
    return isinstance(input, Tensor) and input.is_nested


class ReLU(torch.nn.ReLU):
    """`torch.nn.ReLU` on `torch_postops.relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if _is_nested(input) else relu(input, self.inplace)


class LeakyReLU(torch.nn.LeakyReLU):
    """`torch.nn.LeakyReLU` on `torch_postops.leaky_relu`. Trains in place with any slope."""

    def forward(self, input: Tensor) -> Tensor:
        if _is_nested(input):
            return super().forward(input)
        return leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(torch.nn.PReLU):
    """`torch.nn.PReLU` on `steps.prelu`. The result has the input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return fused_postops(input, [steps.prelu(self.weight)])


class FusedPostOps(torch.nn.Module):
    """A chain as a layer, which owns the chain's tensors.

    An `nn.Parameter` becomes a parameter and any other tensor a buffer, named `operand_<position>`.
    A zero point that is a tensor becomes the buffer `zero_point_<position>`.
    Each `steps.INPUT` is filled from the further arguments of `forward`, in order. In evaluation
    mode, `steps.dropout` does nothing.

    Args:
        post_ops: As in `fused_postops`.
        inplace: Write the result to the input.

    Example:
        >>> tail = FusedPostOps([steps.add(bias, dim=1), steps.add(steps.INPUT), steps.relu()])
        >>> y = tail(x, skip)
    """

    _zero_points: tuple[int, ...] = ()  # their positions. Older pickles have no such attribute.

    def __init__(self, post_ops: PostOps, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace
        # The stored chain holds no tensor, since `.to()`, loading and sharding replace them.
        self._chain = list(lowering.checked("FusedPostOps", post_ops))
        self._owned: list[tuple[int, str]] = []
        self._inputs: list[int] = []
        for position, entry in enumerate(self._chain):
            operand = lowering.operand_of(entry)
            if operand is steps.INPUT:
                self._inputs.append(position)
            elif isinstance(operand, Tensor):
                self._adopt(position, operand)
            if isinstance(zero_point := quantization.zero_point_of(entry), Tensor):
                self.register_buffer(f"zero_point_{position}", zero_point)
                self._zero_points += (position,)
                self._chain[position] = quantization.without_zero_point(self._chain[position])
        lowering.check_arguments("FusedPostOps", self._filled((1,) * len(self._inputs)))

    def forward(self, input: Tensor, *operands: Tensor | float) -> Tensor:
        if isinstance(operands, Proxy):
            # Where this layer is the root of a symbolic trace, one proxy stands for all of them.
            operands = tuple(operands[index] for index in range(len(self._inputs)))
        if len(operands) != len(self._inputs):
            raise TypeError(
                f"FusedPostOps: forward takes one further argument for each steps.INPUT, of which "
                f"the chain has {len(self._inputs)} (steps {self._inputs}), got {len(operands)}"
            )
        chain = self._filled(operands)
        if not self.training:
            chain = [steps.mul(1) if dropout.is_undrawn(entry) else entry for entry in chain]
        return fused_postops(input, chain, self.inplace)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedPostOps":
        """Casts of the layer leave scales in float32, since 16 bits may not hold them."""
        names = (name for place, name in self._owned if steps._is_quantizer(self._chain[place]))
        scales = [getattr(self, name) for name in names]

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_narrowed = result.itemsize < min(tensor.itemsize, 4)
            if is_narrowed and any(tensor is scale for scale in scales):
                return tensor.to(result.device, torch.float32)
            return result

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        chain = self._filled((steps.INPUT,) * len(self._inputs))
        return f"{chain}, inplace=True" if self.inplace else str(chain)

    def _adopt(self, position: int, tensor: Tensor) -> None:
        name = f"operand_{position}"
        if isinstance(tensor, torch.nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)
        self._owned.append((position, name))
        self._chain[position] = lowering.with_operand(self._chain[position], steps.INPUT)

    def _filled(self, operands: tuple[object, ...]) -> list[Entry]:
        chain = list(self._chain)
        for position, name in self._owned:
            chain[position] = lowering.with_operand(chain[position], getattr(self, name))
        for position in self._zero_points:
            zero_point = getattr(self, f"zero_point_{position}")
            chain[position] = quantization.with_zero_point(chain[position], zero_point)
        for position, operand in zip(self._inputs, operands, strict=True):
            chain[position] = lowering.with_operand(chain[position], operand)
        return chain
