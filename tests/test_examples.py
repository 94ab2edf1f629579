"""The front ends' examples run, and print what they should."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

LINES = {
    "layers": ["step 0: loss 0.8", "step 40: loss 0.0"],
    "arm_post_ops": ["result: [[4.0, 0.0]]", "WRAP: [200, 144]", "SATURATE: [200, 255]"],
    "aidge_operators": [
        "output: [-2.0, 2.0] gradient: [0.5, 1.0]",
        "act: [-1.0, 2.0]",
        "reference: [-1.0, 2.0]",
    ],
    "infini_relu": [
        "[[1, 0], [3, 0]] [[0, 2], [0, 4]]",
        "Relu: input must have the recorded strides, (2, 1), got (1, 2)",
        "transposed in place: [[1, 3], [0, 0]]",
    ],
}


@pytest.mark.usefixtures("own_aidge_registries")
@pytest.mark.parametrize("name", LINES)
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out.splitlines()
    assert [line for line in printed if line in LINES[name]] == LINES[name]
