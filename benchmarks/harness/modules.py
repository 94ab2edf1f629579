"""A comparison of ways to run one module, and those ways."""

import contextlib
import copy
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_postops as tp
from benchmarks.harness.agreement import gradient_tolerance
from benchmarks.harness.contest import Comparison, Lineup, Step
from benchmarks.harness.results import EAGER, OURS
from benchmarks.harness.subject import Settings

Batch = dict[str, Tensor]
Build = Callable[[int], tuple[nn.Module, Batch]]  # It takes the factor to shrink by.
Patches = Callable[[], contextlib.AbstractContextManager[object]]
# A way changes a module in place, and returns any patches under which the module must run.
Way = Callable[[nn.Module, Batch], Patches | None]


def by_postops(module: nn.Module, batch: Batch) -> None:
    tp.compile(module)


@dataclass(frozen=True, kw_only=True)
class Modules(Comparison):
    """The module takes the batch as keywords. Its result is a tensor, or starts with one."""

    build: Build
    ours: Way = by_postops
    peers: Mapping[str, Way] = field(default_factory=dict)
    autocast: bool = False
    trains: bool = True

    def lineup(self, settings: Settings) -> Lineup:
        original, batch = self.build(settings.shrink)
        original.train(self.trains)
        if settings.scale > 1:
            batch = {name: torch.cat([tensor] * settings.scale) for name, tensor in batch.items()}
        device = settings.tensor_device

        def step_of(way: Way) -> Step:
            # A GPU has no room for copies. A CPU would find shared weights in its cache.
            shared = {id(p): p for p in original.parameters() if settings.device != "cpu"}
            module = copy.deepcopy(original, shared)
            return self._step(module, batch, device, self.autocast, way(module, batch))

        def in_float32() -> Step:
            wide = {name: t.float() if t.is_floating_point() else t for name, t in batch.items()}
            return self._step(copy.deepcopy(original).float(), wide, device, False, None)

        ways = {EAGER: lambda module, batch: None, OURS: self.ours, **self.peers}
        contenders = {name: partial(step_of, way) for name, way in ways.items()}
        is_16_bit = self.autocast or any(p.element_size() == 2 for p in original.parameters())
        return Lineup(contenders, in_float32 if is_16_bit else None, gradient_tolerance(original))

    def _step(
        self, module: nn.Module, batch: Batch, device: str, autocast: bool, patches: Patches | None
    ) -> Step:
        patches = patches or contextlib.nullcontext

        def forward() -> Tensor:
            with patches(), torch.autocast(device, torch.bfloat16, enabled=autocast):
                result = module(**batch)
            return result if isinstance(result, Tensor) else result[0]  # Any logits are freed.

        if not self.trains:
            return Step(torch.no_grad()(forward))
        return Step(forward, [p for p in module.parameters() if p.requires_grad])


def _by_inductor(module: nn.Module, batch: Batch) -> None:
    module.compile(dynamic=False)


def _by_inductor_on_a_budget(module: nn.Module, batch: Batch) -> Patches:
    from torch._functorch import config

    module.compile(dynamic=False)
    return lambda: config.patch(activation_memory_budget=0.5)


def _by_frozen_inductor(module: nn.Module, batch: Batch) -> Patches:
    from torch._inductor import config

    module.compile(dynamic=False)
    # Dynamo reads `freezing` too, and does not see torch.compile's `options`.
    return lambda: config.patch(freezing=True)


def _by_checkpointing(module: nn.Module, batch: Batch) -> None:
    module.gradient_checkpointing_enable({"use_reentrant": False})


def _by_checkpointing_and_postops(module: nn.Module, batch: Batch) -> None:
    _by_checkpointing(tp.compile(module), batch)


def _by_checkpointing_and_chunks(module: nn.Module, batch: Batch) -> None:
    use_chunked_loss(module)
    _by_checkpointing(module, batch)


def use_chunked_loss(module: nn.Module) -> None:
    """Has a Transformers model compute its loss in PyTorch's own chunks, and return only that."""
    model = module.get_base_model() if hasattr(module, "peft_config") else module
    head, without_loss = model.get_output_embeddings(), model.forward
    head.forward = lambda hidden: hidden

    def forward(labels: Tensor, num_items_in_batch: object = None, **inputs: object) -> tuple:
        hidden = without_loss(**inputs).logits
        if "Masked" not in type(model).__name__:
            labels = F.pad(labels, (0, 1), value=-100)[:, 1:]
        tensors = hidden.flatten(0, 1), head.weight, labels.flatten()
        options = nn.LinearCrossEntropyOptions()
        return (F.linear_cross_entropy(*tensors, linear_bias=head.bias, options=options),)

    model.forward = forward


def _by_liger(module: nn.Module, batch: Batch) -> Patches:
    """Liger-Kernel also replaces names in the model's file, which the other contenders share."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    model = module.get_base_model() if hasattr(module, "peft_config") else module
    names: Mapping[str, object] = vars(sys.modules[type(model).__module__])
    before = dict(names)
    with mock.patch.dict(names):
        _apply_liger_kernel_to_instance(model)
        replaced = {name: value for name, value in names.items() if value is not before.get(name)}
    return lambda: mock.patch.multiple(type(model).__module__, **replaced)


def _as_onnx(
    module: nn.Module, batch: Batch, opset: int | None = None
) -> tuple[bytes, list[Tensor]]:
    dense = {name: tensor.contiguous() for name, tensor in batch.items()}
    exported = torch.onnx.export(
        module, kwargs=dense, dynamo=True, verbose=False, opset_version=opset
    )
    return exported.model_proto.SerializeToString(), list(dense.values())


def _by_openvino(module: nn.Module, batch: Batch) -> None:
    import openvino

    model, tensors = _as_onnx(module, batch)
    core, feed = openvino.Core(), [tensor.numpy() for tensor in tensors]
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(
        core.read_model(model), "CPU", settings | {"ENABLE_CPU_PINNING": False}
    )
    module.forward = lambda **_: torch.from_numpy(compiled(feed)[0])


def by_onnx_runtime(module: nn.Module, batch: Batch, opset: int | None = None) -> None:
    import onnxruntime

    model, tensors = _as_onnx(module, batch, opset)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its threads would go on spinning while the next contender runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options)
    feed = {x.name: t.numpy() for x, t in zip(session.get_inputs(), tensors, strict=True)}
    module.forward = lambda **_: torch.from_numpy(session.run(None, feed)[0])


INDUCTOR = {"Inductor": _by_inductor}
INDUCTOR_ON_A_BUDGET = {"Inductor, budget 0.5": _by_inductor_on_a_budget}
FROZEN_INDUCTOR = {"frozen Inductor": _by_frozen_inductor}
HAS_CHUNKED_LOSS = hasattr(nn, "LinearCrossEntropyOptions")  # PyTorch 2.11 has none.
CHECKPOINTING = {
    "checkpointing": _by_checkpointing,
    **({"checkpointing, chunked loss": _by_checkpointing_and_chunks} if HAS_CHUNKED_LOSS else {}),
    "checkpointing, ours": _by_checkpointing_and_postops,
}
LIGER = {"Liger-Kernel": _by_liger}
ONNX_RUNTIME = {"ONNX Runtime": by_onnx_runtime}
# It is not among the requirements, since it would bring a package that reports its use.
OPENVINO = {"OpenVINO": _by_openvino} if importlib.util.find_spec("openvino") else {}
