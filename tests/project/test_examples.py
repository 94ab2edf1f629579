"""The examples run, and print what they should."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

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


def run_script(name):
    """In a process of its own, as a user would: these change loggers and Dynamo's state."""
    path = os.pathsep.join(filter(None, [str(EXAMPLES.parent), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def number_after(label, printed):
    return float(re.search(rf"{label}: (\S+)", printed)[1])


@pytest.mark.slow
def test_train_digits():
    pytest.importorskip("sklearn")
    printed = run_script("train_digits")

    def eager_and_ours(label):
        cells = re.search(rf"{re.escape(label)} +([\d.]+)%? +([\d.]+)", printed).groups()
        return map(float, cells)

    eager, ours = eager_and_ours("Held-out accuracy")
    assert eager > 95
    assert ours == pytest.approx(eager, abs=1)
    assert min(eager_and_ours("Training step (ms)")) > 0
    eager, ours = eager_and_ours("Kept for backward (MiB)")
    assert 0 < ours < 0.7 * eager


@pytest.mark.slow
def test_quantize_digits():
    pytest.importorskip("sklearn")
    printed = run_script("quantize_digits")
    fake, real = map(float, re.search(r"accuracy +([\d.]+)% +([\d.]+)%", printed).groups())
    assert fake > 95
    assert real == pytest.approx(fake, abs=1)
    assert re.search(r"\(us a batch\) +\d+ +\d+", printed)


@pytest.mark.slow
def test_stylegan_discriminator():
    printed = run_script("stylegan_discriminator")
    losses = [float(loss) for loss in re.findall(r"loss: eager \S+ +postops (\S+)", printed)]
    assert losses[-1] < losses[0]
    assert number_after("Largest difference in a loss", printed) < 1e-3
    assert number_after("Largest relative difference in the gradients", printed) < 1e-2
    assert re.search(r"One step: eager \d+ ms, postops \d+ ms", printed)
    assert re.search(r"Stock torch.compile fails: .*(double backward|create_graph=False)", printed)


@pytest.mark.download
def test_resnet50():
    printed = run_script("resnet50")
    table = re.search(r"^Fused: .*\n(?: .*\n)*", printed, re.MULTILINE)[0]
    counts = [int(count) for count in re.findall(r"^ *(\d+) x ", table, re.MULTILINE)]
    # At least one for each ReLU: the stem's, and three in each of 16 blocks.
    assert sum(counts) == number_after("Fused", printed) >= 1 + 3 * 16
    assert "palace" in printed
    assert "Same prediction: 8 of 8" in printed
    assert number_after("Largest difference in a logit", printed) < 1e-3
    assert re.search(r"One batch: eager \d+ ms, postops \d+ ms", printed)


@pytest.mark.download
def test_finetune_language_model():
    printed = run_script("finetune_language_model")
    losses = [tuple(map(float, r)) for r in re.findall(r"Loss at step \d+ +(\S+) +(\S+)", printed)]
    assert losses[-1][0] < losses[0][0]
    assert all(ours == pytest.approx(eager, abs=2e-3) for eager, ours in losses)
    eager, ours = map(float, re.search(r"\(MiB\) +(\d+) +(\d+)", printed).groups())
    assert 0 < ours < 0.75 * eager


@pytest.mark.download
def test_finetune_with_trl():
    pytest.importorskip("trl")
    printed = run_script("finetune_with_trl")
    # In bfloat16, a last bit changes the likeliest token in a few of a step's 1,022 rows.
    for name in ("loss", "entropy", "mean_token_accuracy"):
        pairs = re.findall(rf"{name} at step \d+ +(\S+) +(\S+)", printed)
        theirs, ours = ([float(x) for x in column] for column in zip(*pairs, strict=True))
        assert len(ours) == 8
        assert ours == pytest.approx(theirs, abs=0.01)
