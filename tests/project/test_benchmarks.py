"""Every subject runs at tiny sizes, a wrong result is never timed, and the pages are current."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import subjects
from benchmarks.__main__ import main
from benchmarks.harness import machine, publish, tables
from benchmarks.harness.functions import Functions
from benchmarks.harness.results import Row, Table
from benchmarks.harness.subject import Settings

ROOT = Path(__file__).parents[2]

# These rows need only the tests' own packages. The other subjects run all of their rows.
ROWS = {
    "steps": "GPT-2",
    "jobs": "^`Trainer`",
    "autocast": "Llama, 2",
    "training": "classic U-Net",
    "inference": "BERT",
    "wait": "SmolLM2",
    "accuracy": "gelu",
    "counts": "ResNet bottleneck$",
    "gpu_models": "U-Net",
    "gpu_layers": "A small",
    "architectures": "transformers/",
}


@pytest.fixture
def run_quickly(tmp_path, monkeypatch):
    # A warm allocator cannot be undone, and would stay for the other tests.
    monkeypatch.setattr(machine, "warm_allocator", lambda: None)

    def run(name):
        options = ["--only", ROWS.get(name, ""), "--without", "inductor", "liger", "flex"]
        status = main([name, "--quick", "--out", str(tmp_path), *options])
        table = Table.load(tmp_path / f"{name}.cpu.json")
        assert [row.errors for row in table.rows if row.errors] == []
        assert status == 0 and not table.is_whole
        return table

    yield run
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.spawns
@pytest.mark.parametrize("name", [name for name in subjects.NAMES if name != "counts"])
def test_subject_runs_at_tiny_sizes(run_quickly, name, capsys):
    table, printed = run_quickly(name), capsys.readouterr().out
    assert table.rows and f"PyTorch: {torch.__version__}" in printed
    for row in table.rows:
        assert row.figures["ours"] and f"| {row.title} |" in printed


@pytest.mark.slow
def test_counts_run_on_the_simulated_grid(simulator_library, run_quickly):
    (row,) = run_quickly("counts").rows
    assert 0 < row.figures["ours"]["bytes"] < row.figures["eager"]["bytes"]


@pytest.mark.slow
@pytest.mark.spawns
def test_the_command_prints_a_table():
    command = [sys.executable, "-m", "benchmarks", "quantization", "--quick"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "Speed: ours" in printed


def test_every_file_of_a_subject_is_named():
    files = (ROOT / "benchmarks" / "subjects").glob("[!_]*.py")
    assert sorted(path.stem for path in files) == sorted(subjects.NAMES)


@pytest.mark.parametrize("name", [name for name in subjects.NAMES if name != "architectures"])
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_titles_tell_the_rows_apart(name, kind):
    titles = [case.title for case in subjects.load(name).cases(Settings(kind))]
    assert len(set(titles)) == len(titles) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda x: x.sin() * 1.1, "the output is off"),
        (lambda x: x.sin() + 0.2 * (x - x.detach()), "gradient 1 is off"),
        (lambda x: x.sin() * torch.nan, "the output is off"),
        (lambda x: x.missing, "AttributeError"),
    ],
)
def test_a_wrong_contender_is_reported_and_not_timed(dtype, wrong, message):
    case = Functions(
        "Sine",
        make=lambda shrink: [torch.randn(256, dtype=dtype, requires_grad=True)],
        eager=torch.sin,
        ours=wrong,
        peers={"right": lambda x: x.sin},
    )
    row = Row(case.work)
    case.measure(Settings(quick=True), row)
    assert list(row.errors) == ["ours"] and message in row.errors["ours"]
    assert [name for name in row.figures if "seconds" in row.figures[name]] == ["eager", "right"]
    assert "**Failed:** Sine, ours" in tables.full(Table("chains", {}, rows=[row]), "ms")


def timed(size, speed, spread=0.02, eagers_spread=0.02):
    eager = {"seconds": 0.004, "spread": eagers_spread}
    ours = {"seconds": 0.004 / speed, "spread": spread, "speed": speed}
    return Row("Sine", size, {"eager": eager, "ours": ours})


def test_a_row_that_loses_is_shown_and_a_noisy_one_is_withheld():
    rows = [timed("a", 0.5), timed("b", 2), timed("c", 4, 0.2), timed("d", 4, eagers_spread=0.2)]
    assert tables.render(rows, ["seconds", "speed"]).splitlines()[2:] == [
        "| Sine, a | 4 ±2% | 8 ±2% | 0.50 |",
        "| Sine, b | 4 ±2% | 2 ±2% | 2.00 |",
        "| Sine, c | 4 ±2% | too noisy | too noisy |",
        "| Sine, d | too noisy | 1 ±2% | too noisy |",
    ]
    assert tables.render(rows, ["speed"], merge=True).endswith("| Sine | 0.50 to 2.00 |")


def test_the_pages_show_the_saved_results():
    """If they do not, run `python -m benchmarks --publish-from benchmarks/results`."""
    pages = publish.pages()
    assert ROOT / "docs" / "performance.md" in pages
    assert [path.name for path, text in pages.items() if path.read_text() != text] == []


def test_publishing_one_subject_leaves_the_others(tmp_path):
    for folder in ("docs", publish.RESULTS):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    table = Table("inference", {"CPU": "Another"}, True, [timed("a", 0.5)])
    publish.publish(table, "inference.cpu", tmp_path)
    assert Table.load(tmp_path / publish.RESULTS / "inference.cpu.json") == table
    for page in ("docs/performance.md", "benchmarks/results.md"):
        before, after = ((root / page).read_text().split("\n## ") for root in (ROOT, tmp_path))
        (changed,) = (new for old, new in zip(before, after, strict=True) if old != new)
        assert "| Sine, a |" in changed and "CPU: Another" in changed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["norm"], "there is no subject 'norm'"),
        (["norms", "--only", "Sine"], "no row's title matches 'Sine'"),
        (["gpu_models"], "runs only with --device cuda"),
        (["norms", "--quick", "--publish"], "every row at its real size"),
        (["norms", "--only", "RMS", "--publish"], "every row at its real size"),
    ],
)
def test_arguments_that_cannot_work_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_part_of_a_table_is_not_published(tmp_path, capsys):
    Table("norms", {}, False, [timed("a", 2)]).save(tmp_path / "norms.cpu.json")
    with pytest.raises(SystemExit):
        main(["--publish-from", str(tmp_path)])
    assert "rows are missing" in capsys.readouterr().err
