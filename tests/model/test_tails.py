"""A function that is cut after its loop does what it did, or is not cut."""

import runpy
import textwrap
import traceback

import pytest

from torch_postops._model.tails import RUN_TAIL, cut_after_loop

TEMPLATE = """
import math
G = 1
class Base:
    def forward(self, x): return x + 100
def make(free):
    class Model(Base):
        blocks, __private = [1, 2, 3], 7
        def forward(self, x, /, flag=False, *rest, key=5, **others):
{}
    return Model()
model = make(11)
"""
LOOP = "for block in self.blocks: x += block\n"
CUT = {
    "plain": LOOP + "x = x * key\nreturn x, block, rest, others, free, self.__private, math.pi",
    "unbound": "if flag: y = 1\n" + LOOP + "y += x\nreturn y",
    "deleted": "y = 1\nif flag: del y\n" + LOOP + "y = y + x\nreturn y",
    "closure": "y = 1\nread = lambda: y\n" + LOOP + "y = x\nreturn read()",
    "closure in the tail": LOOP + "x += 1\nreturn [x * i for i in range(2)]",
    "early return": "if flag: return 0\n" + LOOP + "return x",
    "in a block": "if not flag:\n " + LOOP + "return x",
    "no return": LOOP + "x += 1",
    "super first": "x = super().forward(x)\n" + LOOP + "return x",
    "import": "import os\n" + LOOP + "if flag: import os\nreturn os.sep",
    "annotated": "y: int = 1\n" + LOOP + "y: int = y + x\nreturn y",
    "raises": LOOP + "y = x\nreturn y / flag",
}
WHOLE = {
    "no loop": "return self.blocks",
    "nothing after": "return [x for _ in self.blocks]",
    "super last": LOOP + "return super().forward(x)",
    "locals": LOOP + "return sorted(locals())",
    "global": "global G\n" + LOOP + "G = x",
    "annotated, and maybe unbound": "if flag: y = 1\n" + LOOP + "y: int = x\nreturn y",
    "generator": LOOP + "yield x",
    "bound only later": "read = lambda: y\n" + LOOP + "y = x\nreturn read()",
}


def load(path, body):
    path.write_text(TEMPLATE.format(textwrap.indent(body, " " * 12)))
    return runpy.run_path(str(path))


def outcome(call):
    try:
        return call()
    except (NameError, ZeroDivisionError) as error:
        return isinstance(error, NameError), traceback.extract_tb(error.__traceback__)[-1].lineno


@pytest.mark.parametrize("name", CUT)
@pytest.mark.parametrize("flag", [False, True])
def test_it_means_the_same(tmp_path, name, flag):
    model = load(tmp_path / "model.py", CUT[name])["model"]
    cut = cut_after_loop(type(model).forward, {"blocks"})
    run_tail = {RUN_TAIL: lambda tail, *args: tail(*args)}
    expected = outcome(lambda: model.forward(1, flag, 2, x=3))
    assert outcome(lambda: cut(model, 1, flag, 2, x=3, **run_tail)) == expected


@pytest.mark.parametrize("name", WHOLE)
def test_it_stays_whole(tmp_path, name):
    model = load(tmp_path / "model.py", WHOLE[name])["model"]
    assert cut_after_loop(type(model).forward, {"blocks"}) is None


@pytest.mark.parametrize("edit", [("x * key", "x + key"), ("def make", "def ("), ("\n", "\n\n")])
def test_a_file_that_has_changed_is_not_trusted(tmp_path, edit):
    path = tmp_path / "model.py"
    model = load(path, CUT["plain"])["model"]
    path.write_text(path.read_text().replace(*edit))
    assert cut_after_loop(type(model).forward, {"blocks"}) is None
