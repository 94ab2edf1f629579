"""One model: compile its contenders, check them against eager, then read memory and time them.

Nothing here imports torch_postops, so that the import counts in the backend's first result.
"""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks import machine
from benchmarks.agreement import GRADIENT_TOLERANCE, check_agreement, exact_convolutions
from benchmarks.allocations import footprint
from benchmarks.models.cases import Case
from benchmarks.models.contenders import by_onnx_runtime, compiling, nothing_compiles
from benchmarks.models.networks import Forward
from benchmarks.models.results import Result
from benchmarks.timing import time_interleaved

# Through dozens of batch norms and ReLUs, eager's own two layouts differ by 5% in a gradient.
BATCH_NORM_TOLERANCE = 0.15


@dataclass(frozen=True)
class Step:
    """Forward and, where gradients are enabled, backward."""

    call: Callable
    on_batch: Forward
    parameters: list[nn.Parameter]
    autocast: bool
    device: str = "cpu"

    def forward(self) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            return self.on_batch(self.call)

    def backward(self, output: Tensor) -> Sequence[Tensor]:
        # Any loss will do, if its gradient differs from element to element.
        return torch.autograd.grad((output.float() - 1).square().mean(), self.parameters)

    def __call__(self) -> Sequence[Tensor]:
        output = self.forward()
        return [output.detach(), *self.backward(output)] if torch.is_grad_enabled() else [output]

    def seeded(self) -> Sequence[Tensor]:
        torch.manual_seed(0)  # The same dropout masks for every contender.
        return self()


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradient_tolerance(model: nn.Module) -> float:
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    return BATCH_NORM_TOLERANCE if has_batch_norm else GRADIENT_TOLERANCE


def measure(case: Case, contenders: Sequence[str], rounds: int, device: str, scale: int) -> Result:
    """Call this in a fresh process: it times first compilations, and changes the allocator."""
    machine.warm_allocator()
    torch.set_grad_enabled(case.trains)
    result = Result()
    device = machine.use(device)
    with exact_convolutions():
        steps = _checked_steps(case, contenders, result, device, scale)
    with nothing_compiles():
        for contender, step in steps.items() if case.trains else ():
            memory = footprint(step.forward, step.backward, device)
            result.kept_bytes[contender], result.peak_bytes[contender] = memory.kept, memory.peak
        result.seconds = time_interleaved(steps, device, min_rounds=rounds)
    return result


def _checked_steps(
    case: Case, contenders: Sequence[str], result: Result, device: str, scale: int
) -> dict[str, Step]:
    """The contenders that agree with eager. Notes their first results, and the others' errors."""
    with torch.device(device):
        original, on_batch = case.build(scale)
    autocast = case.table == "autocast"
    parameters = trained_parameters(original)
    expected = Step(original, on_batch, parameters, False, device).seeded()
    steps = {"eager": Step(original, on_batch, parameters, autocast, device)}
    rounded = steps["eager"].seeded() if autocast else None
    tolerance = gradient_tolerance(original)

    for contender in contenders:
        # With shared weights, each would find them cached by the one before.
        model = copy.deepcopy(original)
        try:
            start = time.perf_counter()
            if contender == "onnxruntime":
                step = Step(model, by_onnx_runtime(model, on_batch), [], autocast)
                actual = step()
            else:
                with compiling(contender, model, case.options) as call:
                    step = Step(call, on_batch, trained_parameters(model), autocast, device)
                    actual = step.seeded()
            seconds = time.perf_counter() - start
            check_agreement(actual, expected, rounded, tolerance)
        except Exception as error:  # One broken contender should not cost the rest of the table.
            result.errors[contender] = f"{type(error).__name__}: {error}"
        else:
            steps[contender], result.first_seconds[contender] = step, seconds
    return steps
