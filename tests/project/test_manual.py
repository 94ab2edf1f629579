"""The manual's Python blocks run, its signatures are the real ones, and its links work."""

import re
from pathlib import Path

import pytest
import torch
from support import bare_signature

import torch_postops as tp

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
SIGNATURE = re.compile(r"tp\.(\w+)\((input\b.*\*, .*)\)")


def python_blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def run_blocks(page):
    """Returns the names that the page defines. A block of signatures is checked, not run."""
    names = {}
    for block in python_blocks(page):
        if not SIGNATURE.match(block):
            exec(compile(block, page.name, "exec"), names)
            continue
        for line in block.splitlines():
            name, parameters = SIGNATURE.fullmatch(line).groups()
            assert f"({parameters})" == bare_signature(getattr(tp, name))
    return names


@pytest.mark.slow
def test_the_readmes_examples_give_what_they_say():
    torch.compiler.reset()
    names = run_blocks(README)
    assert all(parameter.grad is not None for parameter in names["model"].parameters())
    x, bias, skip, y = (names[name] for name in ("x", "bias", "skip", "y"))
    assert torch.equal(y, torch.nn.functional.leaky_relu(x + bias[:, None, None], 0.2) + skip)


@pytest.mark.slow
@pytest.mark.usefixtures("own_aidge_registries")
@each_page([page for page in MANUAL if python_blocks(page)])
def test_blocks_run_in_order(page):
    torch.compiler.reset()
    run_blocks(page)


def test_the_reference_lists_every_step():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in tp.steps.__all__ if name.islower() and f"`{name}(" not in text] == []


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page([README, *MANUAL])
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
