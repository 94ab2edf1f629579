"""The backend draws eager's dropout masks, and leaves the generator where eager does."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal
from support.backend_support import through_backend
from support.profiling import profiled

pytestmark = [pytest.mark.kernel, pytest.mark.slow]


@pytest.mark.parametrize("p", [0.1, 0.5, 1e-9, 0.999])
def test_any_length_from_any_state(p):
    def block(x):
        return F.dropout(x, p) + 1

    compiled = through_backend(block, dynamic=True)
    for words_before, length in [(0, 2), (1, 311), (0, 312), (623, 313), (624, 1031), (7, 70_001)]:
        x, seen = torch.ones(length), []
        for function in (compiled, compiled, block):
            torch.manual_seed(length)
            torch.rand(words_before)
            with profiled() as profile:
                seen.append([function(x), torch.get_rng_state()])
            assert ("aten::dropout" in profile.operators) == (function is block) or len(seen) == 1
        assert_equal(seen[1], seen[2])
