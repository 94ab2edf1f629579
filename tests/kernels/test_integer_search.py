"""Hypothesis searches integer chains on numbers, and shrinks any failure to a few steps."""

import pytest
import torch
from support import INTEGERS, assert_equal, each_dtype, oracle
from support.formulas import SATURATING, Call, build

import torch_postops as tp

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


def calls(numbers):
    flags = st.booleans()
    return st.one_of(
        st.builds(Call, st.sampled_from(["relu", "relu6", "abs", "square"])),
        st.builds(Call, st.sampled_from(SATURATING), numbers, saturate=flags),
        st.builds(Call, st.sampled_from(["minimum", "maximum"]), numbers),
        st.builds(Call, st.sampled_from(["sub", "prelu"]), numbers, reverse=flags),
        st.builds(Call, st.just("add"), numbers, alpha=numbers, saturate=flags),
        st.builds(Call, st.just("clamp"), min=numbers, max=numbers),
    )


@pytest.mark.slow
@each_dtype(INTEGERS)
def test_integer_chain_is_exact(device, dtype):
    numbers = st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    @hypothesis.settings(
        max_examples=100,
        deadline=None,
        derandomize=True,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(st.lists(numbers, max_size=40), st.lists(calls(numbers), max_size=32))
    def check(values, chain):
        x = torch.tensor(values, dtype=dtype, device=device)
        assert_equal(tp.fused_postops(x, build(chain)), oracle.integers(x, chain))

    check()
