"""The jobs of test_distributed.py. Run as a script, this file is one of their two processes.

A job takes `fused` and a mesh, and returns whole tensors. With no mesh it runs in one process.
"""

import datetime
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

import torch_postops as tp
from support import OpLog, forms, randn, thread_count, with_gradients
from support.backend_support import logged
from support.formulas import Call
from torch_postops import steps

RANKS = 2


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def placed(tensor, mesh, placement):
    """A leaf with the value of `tensor`."""
    tensor = tensor.detach()
    if mesh is None:
        return tensor.clone().requires_grad_()
    if placement.is_partial():
        # Shares of opposite signs, so that an activation of each share is wrong.
        share = (3 * tensor + 1, -2 * tensor - 1)[mesh.get_rank()]
        return DTensor.from_local(share, mesh, [placement]).requires_grad_()
    return distribute_tensor(tensor, mesh, [placement]).requires_grad_()


def with_whole_gradients(y, leaves):
    y = y.full_tensor() if isinstance(y, DTensor) else y
    return [whole(tensor) for tensor in with_gradients(y, leaves)]


def ddp(model, mesh):
    return DistributedDataParallel(model)


def fsdp(model, mesh, **options):
    for form in model.forms.values():
        if list(form.parameters()):
            fully_shard(form.body, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def data_parallel(wrap, fused, mesh):
    """The gradients of three steps of SGD, and the weights after them."""
    model = forms.all_twins(dtype=torch.float64)[0 if fused else 1]
    wrapped = model if mesh is None else wrap(model, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    history = []
    for _ in range(3):
        inputs = [randn(*forms.SHAPE, device="cpu", dtype=torch.float64) for _ in range(2)]
        if mesh is not None:
            inputs = [tensor.chunk(RANKS)[mesh.get_rank()] for tensor in inputs]
        optimizer.zero_grad()
        sum(y.square().mean() for y in wrapped(*inputs).values()).backward()
        history.append({key: whole(p.grad) for key, p in model.named_parameters()})
        optimizer.step()
    return history, {key: whole(p) for key, p in model.named_parameters()}


def fsdp_in_bfloat16(fused, mesh):
    """bfloat16 parameters beside the layer's float32 buffer, on data that keeps sums exact."""
    model = forms.twins("FusedPostOps")[0 if fused else 1]
    inputs = [tensor.sign() for tensor in forms.inputs(grad=False, batch=RANKS)]
    if mesh is not None:
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fully_shard(model, mesh=mesh, mp_policy=policy)
        inputs = [tensor.chunk(RANKS)[mesh.get_rank()] for tensor in inputs]
    model(*inputs).float().sum((1, 2, 3)).mean().backward()
    return [whole(p.grad) for p in model.parameters()]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(64)
        self.up, self.down = (torch.nn.Linear(64, 64) for _ in range(2))

    def forward(self, x):
        return x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))


def fsdp_with_recomputation(fused, mesh):
    """Sharding frees each block's parameters after its forward, while recipes refer to them."""
    model = torch.nn.Sequential(*(Block() for _ in range(3))).double()
    x = randn(512, 64, device="cpu", dtype=torch.float64)
    if mesh is not None:
        for block in model:
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh).compile(backend="postops")
        x = x.chunk(RANKS)[mesh.get_rank()]
    loss = model(x).square().mean()
    with OpLog() as log:
        loss.backward()
    assert mesh is None or {"_norm", "_chain"} <= set(log.names("torch_postops"))
    return [whole(p.grad) for p in model.parameters()]


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(*(Block() for _ in range(3)))
        self.head = torch.nn.Linear(64, 2048)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.body(x)), labels)


def compiled_in_parts(wrap, compiles_first, fused, mesh):
    model = Classifier().double()
    batch = randn(512, 64, device="cpu", dtype=torch.float64), torch.randint(2048, [512])
    if mesh is not None:
        batch = [tensor.chunk(RANKS)[mesh.get_rank()] for tensor in batch]
        if compiles_first:
            tp.compile(model)
        if wrap == "ddp":
            model = DistributedDataParallel(model, bucket_cap_mb=1)
        else:
            for module in [*model.body, model]:
                fully_shard(module, mesh=mesh)
        if not compiles_first:
            tp.compile(model)
    for _ in range(2):
        with logged() as log:
            model(*batch).backward()
    assert mesh is None or sum("gelu" in chain for chain in log.operators) == 3
    assert mesh is None or log.operators[-1].endswith("cross_entropy")
    return [whole(p.grad) for p in model.parameters()]


# Of `x` and `skip`, and of the per-channel operands.
PLACEMENTS = {
    "replicated": (Replicate(), Replicate()),
    "batch": (Shard(0), Replicate()),
    "channel": (Shard(1), Shard(0)),
    "uneven_rows": (Shard(2), Replicate()),
    "partial": (Partial(), Replicate()),
}


def dtensor_form(name, layout, fused, mesh):
    module = forms.twins(name, dtype=torch.float64)[0 if fused else 1]
    large, small = PLACEMENTS[layout]
    inputs = [placed(tensor, mesh, large) for tensor in forms.inputs(dtype=torch.float64)]
    state = {key: placed(tensor, mesh, small) for key, tensor in module.state_dict().items()}
    y = torch.func.functional_call(module, state, tuple(inputs))
    if mesh is not None and not large.is_partial() and name != "linear":
        assert y.placements == (large,), f"the result moved to {y.placements}"
    return with_whole_gradients(y, [*inputs, *state.values()])


def dtensor_steps(layout, fused, mesh):
    large, small = PLACEMENTS[layout]
    x = placed(3 * randn(*forms.SHAPE, device="cpu", dtype=torch.float64), mesh, large)
    operand = placed(torch.tensor([0.5, -1.0, 2.0, -3.0], dtype=torch.float64), mesh, small)
    results = {}
    for index, call in enumerate(forms.every_step(operand)):
        y = tp.fused_postops(x, [call.step()]) if fused else forms.eager_step(call, x)
        leaves = [x, operand] if call.operand is operand else [x]
        results[f"{index} {call.name}"] = with_whole_gradients(y, leaves)
    return results


def dtensor_mlp(fused, mesh):
    """A column-parallel product, then a row-parallel one, whose bias must be added once."""
    shapes = [(5, 4), (6, 4), (6,), (3, 6), (3,)]
    placements = [Replicate(), Shard(0), Shard(0), Shard(1), Replicate()]
    x, *weights = leaves = [
        placed(randn(*shape, device="cpu", dtype=torch.float64), mesh, placement)
        for shape, placement in zip(shapes, placements, strict=True)
    ]
    for weight, bias, call in [(*weights[:2], Call("gelu")), (*weights[2:], Call("tanh"))]:
        if fused:
            x = tp.linear(x, weight, bias, post_ops=[call.step()])
        else:
            x = forms.eager_step(call, torch.nn.functional.linear(x, weight, bias))
    return with_whole_gradients(x, leaves)


def dtensor_partial(compiled, fused, mesh):
    """Each of these steps reads its value more than once, and the last divides by it."""

    def chain(x, y):
        if not fused:
            return 3 / (torch.nn.functional.hardswish(x).maximum(y) + 10)
        return tp.fused_postops(
            x, [steps.hardswish(), steps.maximum(y), steps.add(10), steps.div(3, reverse=True)]
        )

    leaves = [
        placed(randn(4, 6, device="cpu", dtype=torch.float64), mesh, Partial()) for _ in range(2)
    ]
    if mesh is not None and compiled:
        y = torch.compile(chain, backend="aot_eager", fullgraph=True)(*leaves)
    elif mesh is not None:
        with CommDebugMode() as log:
            y = chain(*leaves)
        assert log.get_total_counts() == len(leaves), log.get_comm_counts()
        with CommDebugMode() as log:
            tp.fused_postops(leaves[0].detach().clone(), [steps.hardswish()], inplace=True)
        assert log.get_total_counts() == 1, log.get_comm_counts()
    else:
        y = chain(*leaves)
    return with_whole_gradients(y, leaves)


class DoubledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Stack(torch.nn.Module):
    """DDP has Dynamo split it between the layers, and so inside the block."""

    def __init__(self, middle):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(3))
        self.middle = middle

    def forward(self, x, rows):
        with torch.no_grad():
            teacher = self.layers[2](self.layers[1](self.layers[0](x))[rows])
        for layer in self.layers:
            x = self.middle(torch.nn.functional.gelu(layer(x)))
        return x[rows] - teacher


def ddp_through_the_backend(middle, fused, mesh):
    model = wrapped = Stack(middle).double()
    x = randn(4, 512, device="cpu", dtype=torch.float64)
    if mesh is not None:
        torch.compiler.reset()
        model.compile(backend="postops", fullgraph=True)
        wrapped = DistributedDataParallel(model, bucket_cap_mb=1)
        x = x.chunk(RANKS)[mesh.get_rank()]
    wrapped(x, torch.arange(len(x))).square().mean().backward()
    with pytest.raises(IndexError):
        wrapped(x, torch.arange(len(x)) + 9)
    grad_was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert grad_was_enabled
    return [whole(p.grad) for p in model.parameters()]


class TiedLanguageModel(torch.nn.Module):
    def __init__(self, way):
        super().__init__()
        self.embedding, self.way = torch.nn.Embedding(4096, 8), way

    def forward(self, tokens):
        hidden, weight = self.embedding(tokens).tanh(), self.embedding.weight
        if self.way == "by hand":
            return tp.linear_cross_entropy(hidden, weight, tokens.flip(1)), hidden
        logits = F.linear(hidden, weight)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())
        return loss, logits if self.way in ("returned", "omitted") else hidden


def data_parallel_loss(wrap, way, fused, mesh):
    model = wrapped = TiedLanguageModel(way if fused else "returned").double()
    batches = torch.randint(4096, (2, 4, 48))
    if mesh is not None:
        torch.compiler.reset()
        if way != "by hand":
            model.compile(backend="postops", options={"return_logits": way != "omitted"})
        ddp = partial(DistributedDataParallel, find_unused_parameters=way == "omitted")
        wrapped = ddp(model) if wrap == "ddp" else fully_shard(model, mesh=mesh)
        batches = batches.chunk(RANKS, 1)[mesh.get_rank()]
    with logged() as log:
        for tokens in batches:
            loss, other = wrapped(tokens)
            assert (other is None) == (mesh is not None and way == "omitted")
            del other
            loss.backward()
    assert mesh is None or way == "by hand" or log.operators[-1].endswith("cross_entropy")
    return whole(model.embedding.weight.grad)


class FrozenBlock(torch.nn.Module):
    """It has a frozen weight for autocast to cast, and a `cat` that is recomputed."""

    def __init__(self):
        super().__init__()
        self.base = torch.nn.Linear(256, 128).requires_grad_(False)
        self.adapter = torch.nn.Linear(256, 256)

    def forward(self, x):
        hidden = self.base(x)
        return self.adapter(torch.cat([hidden, hidden], 1))


def frozen_under_autocast(wrap, fused, mesh):
    model = wrapped = torch.nn.Sequential(*(FrozenBlock() for _ in range(3)))
    x = randn(256, 256, device="cpu")  # Both ranks get all of it, and so the same roundings.
    if mesh is not None:
        torch.compiler.reset()
        for block in model:
            block.compile(backend="postops", options={"products": False})
            if wrap == "fsdp":
                fully_shard(block, mesh=mesh)
        wrapped = DistributedDataParallel(model) if wrap == "ddp" else fully_shard(model, mesh=mesh)
    with thread_count(1):  # A product's roundings may depend on it.
        with torch.autocast("cpu"):
            loss = wrapped(x).float().square().mean()
        loss.backward()
    return [whole(block.adapter.weight.grad) for block in model]


def dtensor_loss(placement, fused, mesh):
    x = placed(randn(6, 4, device="cpu"), mesh, Replicate())
    weight = placed(randn(10, 4, device="cpu"), mesh, placement)
    target = torch.arange(6) if mesh is None else distribute_tensor(torch.arange(6), mesh)
    if fused:
        loss = tp.linear_cross_entropy(x, weight, target, post_ops=[steps.tanh()])
    else:
        loss = F.cross_entropy(F.linear(x, weight).tanh(), target)
    return with_whole_gradients(loss, [x, weight])


JOBS = {
    **{
        f"{wrap}_loss-{way}": partial(data_parallel_loss, wrap, way)
        for wrap in ("ddp", "fsdp")
        for way in ("by hand", "private", "returned", "omitted")
    },
    **{f"{wrap}_frozen": partial(frozen_under_autocast, wrap) for wrap in ("ddp", "fsdp")},
    **{f"dtensor_loss-{dim}": partial(dtensor_loss, Shard(dim)) for dim in (0, 1)},
    **{
        f"{wrap}_in_parts-{first}": partial(compiled_in_parts, wrap, first)
        for wrap in ("ddp", "fsdp")
        for first in (False, True)
    },
    "ddp_block": partial(ddp_through_the_backend, torch.sin),
    "ddp_custom_function": partial(ddp_through_the_backend, lambda x: DoubledGradient.apply(x)),
    "dtensor_partial": partial(dtensor_partial, False),
    "dtensor_partial_compiled": partial(dtensor_partial, True),
    "ddp": partial(data_parallel, ddp),
    "fsdp": partial(data_parallel, fsdp),
    "fsdp_in_bfloat16": fsdp_in_bfloat16,
    "fsdp_with_recomputation": fsdp_with_recomputation,
    "dtensor_mlp": dtensor_mlp,
    **{f"dtensor_steps-{layout}": partial(dtensor_steps, layout) for layout in PLACEMENTS},
    **{
        f"dtensor-{name}-{layout}": partial(dtensor_form, name, layout)
        for name in forms.FORMS
        # PyTorch's own convolution takes none of the others.
        for layout in (("replicated", "batch") if name == "conv2d" else PLACEMENTS)
    },
}
if torch.__version__ < "2.14":
    # DTensor's own faults in 2.11: it adds up a replicated convolution's weight gradient over the
    # ranks, and cannot flatten an inner sharded dimension.
    del JOBS["dtensor-conv2d-replicated"]
    del JOBS["dtensor-linear-channel"], JOBS["dtensor-linear-uneven_rows"]


def run(name, fused, mesh=None):
    torch.default_generator.manual_seed(0)
    return JOBS[name](fused, mesh)


def main(directory, rank):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(directory / "rendezvous").as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(seconds=60),
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    results = {}
    for name in JOBS:
        try:
            results[name] = run(name, True, mesh)
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, directory / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
