"""The backend takes casts, promotions and fake quantisation into chains."""

import pytest
import torch
import torch.nn.functional as F
from support import on_gpu, randn, small_integers
from support.backend_support import check

pytestmark = pytest.mark.slow

EXACT = {"rtol": 0, "atol": 0}

# `h` is bfloat16, and `s` float32. On small whole numbers, no rounding tells the orders apart.
CASTS = {
    "s + h.relu()": ["relu, add"],
    "(h * 2 + s).relu()": ["mul, add, relu"],
    "h + s": ["add"],
    "h.float().abs()": ["float, abs"],
    "(s * 2).relu().to(torch.bfloat16)": ["mul, relu, to"],
    "(h.float() * 2).type_as(h)": ["float, mul, type_as"],
    "(s / 3).half().abs() * 2": ["div, half, abs, mul"],
    "(h.relu() + s).bfloat16()": ["relu, add"],
    "(s * 2).double().relu()": [],
    "h.float()": [],
}


@pytest.mark.parametrize("code", CASTS)
def test_casts(device, code):
    if code == "h + s" and on_gpu(device):
        pytest.skip("there, eager needs no pass for the promotion")
    h = small_integers(6, 40, device=device, dtype=torch.bfloat16, grad=True)
    s = small_integers(6, 40, device=device, grad=True)
    log = check(eval(f"lambda h, s: {code}"), [h, s], afterwards=None)
    assert log.operators == CASTS[code]


def test_the_input_of_a_cast_may_be_overwritten_before_backward(device):
    h = randn(50, device=device, dtype=torch.bfloat16, grad=True)
    log = check(lambda h: F.gelu(h.float()), [h], afterwards=lambda tensors: tensors[1].zero_())
    assert log.operators == ["float, gelu"]


def test_a_residual_under_autocast():
    def block(stream, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return stream + F.dropout(F.linear(stream, weight), 0.5)

    leaves = [small_integers(*shape, device="cpu", grad=True) for shape in [(9, 8), (8, 8)]]
    assert check(block, leaves, tolerance=EXACT).operators == ["dropout, add"]


@pytest.mark.parametrize(
    ("code", "chains"),
    [
        ("per_tensor(x, 0.1, 3, 0, 15)", ["fake_quantize_per_tensor_affine"]),
        (
            "per_tensor((x + y).relu(), 0.1, 3, 0, 15)",
            ["add, relu, fake_quantize_per_tensor_affine"],
        ),
        ("per_tensor(x.relu(), s[:1], z[:1], 0, 15)", ["relu, fake_quantize_per_tensor_affine"]),
        ("per_channel(x.relu(), s, z, 1, 0, 15)", ["relu, fake_quantize_per_channel_affine"]),
        # Our last bit could land on the other side of a level.
        ("per_tensor(F.gelu(x), 0.1, 3, 0, 15)", ["fake_quantize_per_tensor_affine"]),
        ("per_tensor(x.double(), 0.1, 3, 0, 15)", []),
        ("per_tensor(x, 0.1, 2**25 + 1, 0, 2**26)", []),
    ],
)
def test_fake_quantisation(device, code, chains):
    names = {
        "F": F,
        "per_tensor": torch.fake_quantize_per_tensor_affine,
        "per_channel": torch.fake_quantize_per_channel_affine,
    }
    leaves = [randn(50, 3, device=device, grad=True) for _ in range(2)]
    leaves += [torch.tensor([0.1, 0.2, 0.3]).to(device), torch.tensor([1, 2, 3]).int().to(device)]

    def observe_again(tensors):
        tensors[3].mul_(2)

    function = eval(f"lambda x, y, s, z: {code}", names)
    if on_gpu(device) and ", z" in code:  # PyTorch needs fewer launches for a tensor of scales.
        chains = []
    assert check(function, leaves, afterwards=observe_again, tolerance=EXACT).operators == chains


@pytest.mark.parametrize(
    "code",
    [
        "((w := h.float()).new_empty(1).fill_(1.001), (w * 2).relu())",
        "torch.fake_quantize_per_tensor_affine(h.clamp(max=0.1), 0.04, 0, -128, 127)",
        "torch.fake_quantize_per_tensor_affine(F.hardtanh(h, -0.1, 0.1).float(), 0.04, 0, -9, 9)",
        "torch.fake_quantize_per_channel_affine(w := s * 2, w, s.int(), 0, -8, 7)",
        "F.batch_norm(w := s[None] * 2, s, s, w, s)",
    ],
)
def test_what_a_chain_would_change(device, code):
    s = torch.ones(3, device=device)
    check(eval(f"lambda h, s: {code}"), [s.bfloat16(), s])
