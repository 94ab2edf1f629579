"""Seeded random programs mean the same through the backend. A failure prints its program."""

import contextlib

import pytest
import torch
from support import aliasing_programs, assert_equal, assert_relu_bits, switches
from support.backend_support import check, logged
from support.layer_programs import random_16_bit_arithmetic, random_layers
from support.program_runs import Reference, Runner, UnsuitableError

pytestmark = pytest.mark.slow

SMALL_BATCH = 2  # Too small for a recomputation to pay.
EAGER_GROUP_NORM_CRASHES = torch.__version__ < "2.14"  # in some channels-last backward passes


def test_views_and_writes(device, rng):
    """Some programs have nothing to fuse, so each seed goes on until one has."""

    def check_one():
        source, case = aliasing_programs.draw(rng, device)
        print(source)
        return check(*case, fullgraph=False, dynamic=rng.random() < 0.15)

    with switches.recomputation_everywhere() if rng.random() < 2 / 3 else contextlib.nullcontext():
        assert any(check_one().operators for _ in range(10))


def draw_layers(rng, device, batches_of, trains=True, checkpointed=False):
    """A program that eager can judge, and its reference for each list of batches."""
    for _ in range(100):
        program = random_layers(rng, trains)
        if EAGER_GROUP_NORM_CRASHES and "group_norm" in program.source:
            continue
        with contextlib.suppress(UnsuitableError):
            references = [Reference(program, device, b, checkpointed) for b in batches_of(program)]
            if not trains or any(name.startswith("gradient") for name in references[0].eager):
                print(program)
                return program, *references
    pytest.fail("the generator makes no suitable program")


@pytest.mark.share_of_cases(0.5)
def test_values_gradients_and_peak(device, rng):
    trains = rng.random() < 0.8
    program, reference = draw_layers(rng, device, lambda p: [[p.large_batch]], trains)
    ours, batch = Runner(program, device).compile(), program.large_batch
    reference.check(ours.observe([batch]))
    if device.type == "cpu":
        # Masks and statistics are ours alone. One more value, even of 16 bits, is twice this.
        allowance = program.inputs(batch)[0].numel()
        assert ours.peak_bytes(batch) <= Runner(program, device).peak_bytes(batch) + allowance


def tracked_write(*names):
    return lambda tensors: [tensors[name].mul_(-3).add_(1) for name in names]


def write_through_data(name):
    return lambda tensors: tensors[name].data.mul_(-3).add_(1)


def replacement_of_data(name):
    return lambda tensors: setattr(tensors[name], "data", tensors[name].data * -3 + 1)


def allows(runner, write):
    try:
        runner.observe([SMALL_BATCH], write)
    except RuntimeError:
        return False
    return True


@pytest.mark.share_of_cases(0.4)
@pytest.mark.usefixtures("recomputation_everywhere", "own_products_everywhere")
def test_writes_between_forward_and_backward(device, rng):
    """Each gradient that a write leaves as it was in eager, it leaves as it was for us."""
    program, reference = draw_layers(rng, device, lambda _: [[SMALL_BATCH]])
    eager, ours = Runner(program, device), Runner(program, device).compile()
    unwritten = ours.observe([SMALL_BATCH])
    reference.check(unwritten)

    reachable = program.tensors | reference.eager
    names = [n for n, t in reachable.items() if t.is_floating_point() and "gradient" not in n]
    allowed = [name for name in names if allows(eager, tracked_write(name))]
    writes = {f"a tracked write to {allowed}": tracked_write(*allowed)}
    for name in dict(eager.module.named_parameters()):
        writes[f"a write to {name}.data"] = write_through_data(name)
        writes[f"an assignment to {name}.data"] = replacement_of_data(name)
    for description, write in writes.items():
        print(description)
        eagers, found = (runner.observe([SMALL_BATCH], write) for runner in (eager, ours))
        for name, tensor in eagers.items():
            if torch.equal(tensor, reference.eager[name]):
                assert_equal(found[name], unwritten[name], f"{name}, after {description}")


@pytest.mark.share_of_cases(0.1)
def test_changing_sizes(device, rng):
    """The second size compiles again with dynamic shapes, and the third reuses that graph."""

    def batches_of(program):
        batches[:] = rng.sample([SMALL_BATCH, 3, program.large_batch], 3)
        return [[batch] for batch in batches]

    batches = []
    program, *references = draw_layers(rng, device, batches_of)
    ours = Runner(program, device).compile()
    for batch, reference in zip(batches, references, strict=True):
        reference.check(ours.observe([batch]))


@pytest.mark.share_of_cases(0.1)
def test_two_sizes_under_a_checkpoint(device, rng):
    """The first size is recomputed by the graph that was compiled for the second."""

    def batches_of(program):
        return [[SMALL_BATCH, program.large_batch][::order]]

    order = rng.choice([1, -1])
    program, reference = draw_layers(rng, device, batches_of, checkpointed=True)
    ours = Runner(program, device).compile()
    reference.check(ours.observe(*batches_of(program), checkpointed=True))


@pytest.mark.share_of_cases(0.1)
def test_what_is_kept_does_not_depend_on_the_size_that_was_compiled(device, rng):
    if device.type != "cpu":
        pytest.skip("reads the CPU's allocator")
    program, _ = draw_layers(rng, device, lambda _: [[SMALL_BATCH]])
    batches, kept = [SMALL_BATCH + 1, program.large_batch], []
    for order in (batches, batches[::-1]):
        ours = Runner(program, device).compile(dynamic=True)
        for batch in order:  # PyTorch's own guards may compile again for the second.
            ours.observe([batch])
        kept.append([ours.kept_bytes(batch) for batch in batches])
    assert kept[0] == kept[1]


@pytest.mark.share_of_cases(0.6)
def test_16_bit_arithmetic_has_eagers_bits(backend, device, rng):
    """Some programs have nothing to fuse, so each seed goes on until one has."""
    if backend == "simulated":
        pytest.skip("what stays unfused rounds its numbers as the CPU does")

    def check_one():
        program = random_16_bit_arithmetic(rng)
        eager = Runner(program, device)
        if not allows(eager, write=None):
            return False
        print(program)
        expected = eager.observe([SMALL_BATCH])
        with logged() as log:
            found = Runner(program, device).compile().observe([SMALL_BATCH])
        for name in (name for name in expected if name.startswith("result")):
            # PyTorch leaves open which of two zeros is the larger.
            if "imum" in program.source:
                assert_equal(found[name], expected[name])
            else:
                assert_relu_bits(found[name], expected[name], backend)
        return log.operators

    assert any(check_one() for _ in range(10))
