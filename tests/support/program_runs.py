"""Runs a program of layer_programs.py eagerly, in float64 or through the backend, and compares.

We may round otherwise than eager, but not worse. So each tensor's distance from the float64 run is
held to a small multiple of eager's. That means something only for a program whose results rounding
cannot change altogether, which is what `Reference` makes sure of.
"""

import contextlib
import gc

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from support import kept_bytes, peak_bytes
from support.backend_support import through_backend
from support.layer_programs import autocast

# Two draws of the same rounding noise, over 16 elements or more, are hardly ever further apart.
_ERROR_OVER_EAGERS = 4
_KINKS = {F.relu: [0], F.leaky_relu: [0], F.relu6: [0, 6]}
_NEAR_A_KINK = 64 * torch.finfo(torch.float32).eps


class UnsuitableError(Exception):
    """Eager refuses the program, or cannot tell what is right."""


@contextlib.contextmanager
def _no_garbage_collection():
    """The profiler would count the tensors of earlier tests as they are freed."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Runner:
    """One module of a program. Each run starts from the program's own tensors."""

    def __init__(self, program, device, in_float64=False):
        self.program, self.device, self.in_float64 = program, device, in_float64
        self.call = self.module = program.module(device, in_float64)

    def compile(self, **options):
        self.call = through_backend(self.module, **options)
        return self

    def observe(self, batches, write=None, checkpointed=False):
        """The results, buffers and gradients of a forward for each batch, and then one backward.

        Between the two, `write` gets every tensor that the caller can reach, by name.
        """
        self.module.load_state_dict(self.program.tensors)
        torch.manual_seed(1)
        leaves, arguments, results = dict(self.module.named_parameters()), {}, {}
        for batch in batches:
            inputs = dict(zip((f"x of {batch}", f"y of {batch}"), self._inputs(batch), strict=True))
            copies = {name: leaf.clone() for name, leaf in inputs.items()}
            outputs = self._forward(copies.values(), checkpointed)
            results |= {f"result {k} of {batch}": y for k, y in enumerate(outputs)}
            leaves, arguments = leaves | inputs, arguments | copies
        visible = results | arguments | dict(self.module.named_buffers())
        seen = {name: tensor.detach().clone() for name, tensor in visible.items()}
        outputs = [y for y in results.values() if y.requires_grad]
        losses = [(y * self._upstream(y)).sum() for y in outputs]
        if write:
            with torch.no_grad():
                write(visible | dict(self.module.named_parameters()))
        leaves = {f"gradient of {name}": t for name, t in leaves.items() if t.requires_grad}
        if losses:
            grads = torch.autograd.grad(losses, list(leaves.values()), allow_unused=True)
            seen |= {name: g for name, g in zip(leaves, grads, strict=True) if g is not None}
        return seen

    def kept_bytes(self, batch):
        arguments = [leaf.clone() for leaf in self._inputs(batch)]
        with _no_garbage_collection():
            return kept_bytes(lambda: self._forward(arguments))

    def peak_bytes(self, batch):
        def step():
            # As in training, only the loss outlives forward.
            loss = sum(y.sum() for y in self._forward(arguments))
            if loss.requires_grad:
                torch.autograd.grad(loss, wanted, allow_unused=True)

        inputs = self._inputs(batch)
        arguments = [leaf.clone() for leaf in inputs]
        wanted = [t for t in (*inputs, *self.module.parameters()) if t.requires_grad]
        with _no_garbage_collection():
            return peak_bytes(step)

    def _inputs(self, batch):
        dtype = torch.float64 if self.in_float64 else None
        pairs = zip(self.program.inputs(batch), self.program.inputs_need_grad, strict=True)
        return [tensor.to(self.device, dtype).requires_grad_(grad) for tensor, grad in pairs]

    def _forward(self, arguments, checkpointed=False):
        with autocast(self.program, self.device.type):
            if checkpointed:
                # A checkpoint's function may not write its arguments.
                return checkpoint(self._on_copies, *arguments, use_reentrant=False)
            return self.call(*arguments)

    def _on_copies(self, x, y):
        return self.call(x.clone(), y.clone())

    def _upstream(self, y):
        """The same numbers in every dtype."""
        generator = torch.Generator().manual_seed(self.program.seed)
        return (torch.randint(-16, 17, y.shape, generator=generator) / 16).to(y)


class _AwayFromKinks(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        for kink in _KINKS.get(function, ()):
            distance = (args[0].detach() - kink).abs()
            # What is on the kink was put there, as by dropout, and is there in every run.
            if ((distance > 0) & (distance < _NEAR_A_KINK * args[0].detach().std())).any():
                raise UnsuitableError("rounding could move a value across a kink")
        return function(*args, **(kwargs or {}))


class Reference:
    """What eager and float64 give, for the arguments of `Runner.observe`."""

    def __init__(self, program, device, batches, checkpointed=False):
        try:
            self.eager = Runner(program, device).observe(batches, checkpointed=checkpointed)
            with _AwayFromKinks():
                exact = Runner(program, device, in_float64=True)
                self.exact = exact.observe(batches, checkpointed=checkpointed)
        except RuntimeError as error:  # A write to what backward needs.
            raise UnsuitableError from error
        for name, exact in self.exact.items():
            # An overflow, or a dropout whose mask follows another layout.
            is_lost = name.startswith("result") and not self._error(name) <= exact.norm() / 16
            if is_lost or not self.eager[name].isfinite().all():
                raise UnsuitableError(f"eager's {name} is far from float64's")

    def _error(self, name, found=None):
        found = self.eager if found is None else found
        return (found[name].double() - self.exact[name].double()).norm().item()

    def check(self, found):
        assert {name: t.dtype for name, t in found.items()} == {
            name: t.dtype for name, t in self.eager.items()
        }
        for name, tensor in found.items():
            # Eager can be exact by luck, and any result may be rounded once.
            eps = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
            rounding = eps / 2 * self.exact[name].double().norm().item()
            ours, eagers = self._error(name, found), self._error(name)
            assert ours <= _ERROR_OVER_EAGERS * max(eagers, rounding), name
