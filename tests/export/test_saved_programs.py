"""The programs that earlier releases exported or traced still load, and mean the same."""

import pickle
import re
import zipfile

import pytest
import torch
from support import our_nodes, saved_program, saved_program_0_2, saved_program_0_3, with_gradients
from support.saved_layers import DIRECTORY
from torch.testing import assert_close

pytestmark = pytest.mark.slow


def chains_of(program):
    return [node.args[1] for node in our_nodes(program) if "fused" in node.target.__name__]


def step_codes(program):
    return {code for chain in chains_of(program) for code in chain[::5]}


@pytest.fixture(scope="module")
def program_0_1():
    return torch.export.load(saved_program.PATH)


@pytest.fixture(scope="module")
def program_0_2():
    if torch.__version__ < saved_program_0_2.EXPORTED_WITH:
        pytest.skip("a later PyTorch exported it")
    return torch.export.load(saved_program_0_2.EXPORT_PATH)


def observe(function, release=saved_program_0_2):
    """Each result, with the first input's gradient if it has one."""
    torch.manual_seed(1)
    x, *others = release.inputs(batch=7)
    results = function(x.requires_grad_(), *others)
    return {name: with_gradients(y, [x]) if y.requires_grad else y for name, y in results.items()}


def test_program_0_1_gives_the_right_values(program_0_1):
    inputs = saved_program.inputs(batch=7)
    assert_close(program_0_1.module()(*inputs), saved_program.expected(*inputs))


def test_program_0_1_holds_every_code_flag_and_overload_of_its_release(program_0_1):
    assert step_codes(program_0_1) == set(range(1, 34))
    for flag in (1, 2, 4, 8, 16):
        assert any(flags & flag for chain in chains_of(program_0_1) for flags in chain[1::5])
    assert len({node.target for node in our_nodes(program_0_1)}) == 9


@pytest.mark.parametrize("decomposed", [False, True])
def test_program_0_2_gives_the_right_values_and_gradients(program_0_2, decomposed):
    program = program_0_2.run_decompositions() if decomposed else program_0_2
    assert_close(observe(program.module()), observe(saved_program_0_2.expected))


def test_trace_0_2_gives_the_right_values_and_gradients():
    traced = pickle.loads(saved_program_0_2.TRACE_PATH.read_bytes())
    expected = observe(saved_program_0_2.expected)
    del expected[saved_program_0_2.NOT_IN_THE_TRACE]
    assert_close(observe(traced), expected)


def test_program_0_2_holds_every_code_that_its_release_added(program_0_2):
    # Codes 36 to 42 serve backward alone.
    assert step_codes(program_0_2) >= {34, 35, *range(43, 56)}


def assert_is_program_0_3(function):
    assert_close(*(observe(f, saved_program_0_3) for f in (function, saved_program_0_3.expected)))


def test_program_0_3_gives_the_right_values_and_gradients():
    if torch.__version__ < saved_program_0_3.EXPORTED_WITH:
        pytest.skip("a later PyTorch exported it")
    assert_is_program_0_3(torch.export.load(saved_program_0_3.EXPORT_PATH).module())


def test_trace_0_3_gives_the_right_values_and_gradients():
    assert_is_program_0_3(pickle.loads(saved_program_0_3.TRACE_PATH.read_bytes()))


def test_a_model_that_0_3_compiled_and_pickled_is_an_ordinary_one():
    found, expected = (
        pickle.loads(saved_program_0_3.MODEL_PATH.read_bytes()),
        saved_program_0_3.model(),
    )
    x = torch.randn(5, 3)
    assert_close(found(x), expected(x))
    assert found.loss is expected.loss


@pytest.mark.parametrize("path", sorted(DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_no_stored_file_names_a_source_file(path):
    contents = [path.read_bytes()]
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            contents = [archive.read(name) for name in archive.namelist()]
    assert not [content for content in contents if re.search(rb"\.py\b", content)]
