"""A new fusion is one file and one row, as toy_fusion.py shows."""

from pathlib import Path

import pytest
import torch
from support import kept_bytes, randn
from support.backend_support import check, through_backend

from torch_postops._compiler import pipeline
from torch_postops._compiler.fusions import FUSIONS
from torch_postops._compiler.memory.saves import Recompute, Saves

pytestmark = pytest.mark.slow

TOY = Path(__file__).with_name("toy_fusion.py")


@pytest.fixture
def toy(monkeypatch):
    """The globals of the toy's file, which is now the table's first row."""
    exec(TOY.read_text(), names := {})
    monkeypatch.setattr(pipeline, "FUSIONS", (names["find"], *FUSIONS))
    return names


def tensors(rows=8):
    return [randn(rows, 64, device="cpu", grad=True) for _ in range(3)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_toy_is_fused_and_a_chain_follows_it(toy, dynamic):
    log = check(lambda a, b, c: ((a + b * c) * 2).tanh(), tensors(), dynamic=dynamic)
    assert log.operators == ["addcmul", "mul, tanh"]


def with_another_reader(a, b, c):
    return a + (product := b * c), product


def with_its_own_product(a, b, c):
    return (product := b * c) + product


def with_a_write_between(a, b, c):
    product = b.detach() * c.detach()
    b.mul_(2)
    return a + product


def with_a_later_rounding(a, b, c):
    return (a + b * c).floor()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (with_another_reader, "has another reader"),
        (with_its_own_product, "a value from inside it"),
        (with_a_write_between, "may write a tensor"),
        (with_a_later_rounding, "a later `floor`"),
    ],
)
def test_the_toy_gets_the_common_rules(toy, function, reason):
    log = check(function, tensors())
    assert "addcmul" not in log.operators
    (entry,) = (entry for entry in log.report.left if entry.operators == ("addcmul",))
    assert reason in entry.reason


def test_the_nodes_run_where_the_function_declines(toy, monkeypatch):
    monkeypatch.setattr(torch, "addcmul", lambda a, b, c: None)
    log = check(lambda a, b, c: a + b * c, tensors())
    assert log.operators == []
    assert "unusual" in log.reasons[0]


def test_the_planner_recomputes_what_the_toy_saves_and_what_it_gives(toy):
    def function(x, y, weight):
        b = (x @ weight).erf()  # This saves its input, from which `b` is recomputed.
        c = (y @ weight).erf()
        return ((b + c * b) @ weight).sum()

    def kept():
        check(function, inputs, tolerance={"rtol": 1e-3, "atol": 1e-2}, has_kernel=False)
        compiled = through_backend(function)
        compiled(*inputs)
        return kept_bytes(lambda: compiled(*inputs)) // inputs[0].nbytes

    inputs = [*tensors(512)[:2], tensors(64)[0]]
    assert kept() == 3
    toy["Saves"] = lambda tensors: Saves(tensors, Recompute([tensors[1], *tensors]))
    assert kept() == 2
