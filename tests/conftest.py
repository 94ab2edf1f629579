"""Backends, options and fixtures of the suite.

A test that takes `device` runs once for each backend. `simulated` hands out CPU tensors while the
CUDA engine stands in for the CPU's, with every decision that a GPU would get. It is slow, so only
`kernel` tests and those in backend/ get it.

    kernels/        values and gradients of chains, normalisations and products, on each backend
    autograd/       what is saved, writes in place, higher derivatives, `torch.func`
    api/            arguments and errors
    front_ends/     layers, and the other libraries' APIs
    backend/        `torch.compile(backend="postops")`
    tp_compile/     `tp.compile`
    inductor/       our functions inside a plain `torch.compile`
    export/         `torch.export`, `torch.fx`, ONNX, and programs that earlier releases saved
    multi_process/  DDP, FSDP2 and DTensor
    libtorch/       C++ programs
    project/        the build, the manual, the examples and the benchmarks
    support/        the float64 formulas, with an error bound that is carried through a chain
"""

import argparse
import contextlib
import math
import os
import shutil
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("support")

BACKENDS = ("cpu", "simulated", "cuda")
DEFAULT_CASES = {"cpu": 150, "simulated": 80, "cuda": 150}
QUICK_CASES = 25


def parse_shard(text):
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise argparse.ArgumentTypeError(f"I must be from 1 to N, got {text}")
    return slice(index - 1, None, count)


def pytest_addoption(parser):
    group = parser.getgroup("torch_postops")
    group.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="run this backend only (repeatable); tests that take no device count as cpu",
    )
    group.addoption("--quick", action="store_true", help="few random cases and no slow tests")
    group.addoption(
        "--cases",
        type=int,
        metavar="N",
        help="random cases for each property; the number in a name is the seed",
    )
    group.addoption(
        "--shard", type=parse_shard, metavar="I/N", help="every Nth test, starting with the Ith"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "share_of_cases(fraction): for a property that is costly")
    # Keeps the tests out of the user's own cache.
    cache = tempfile.mkdtemp(prefix="postops-inductor-")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    # Inherited by xdist workers, whose spinning OpenMP threads would starve each other.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def chosen_backends(config):
    return config.getoption("backend") or BACKENDS


def case_count(config, backend):
    default = QUICK_CASES if config.getoption("quick") else DEFAULT_CASES[backend]
    return config.getoption("cases") or default


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    is_kernel_test = metafunc.definition.get_closest_marker("kernel") is not None
    is_simulated = is_kernel_test or metafunc.definition.path.parent.name == "backend"
    backends = [name for name in BACKENDS if is_simulated or name != "simulated"]
    backends = backends[1:] if "gpu" in metafunc.fixturenames else backends
    if "seed" not in metafunc.fixturenames:
        metafunc.parametrize("backend", backends)
        return
    marker = metafunc.definition.get_closest_marker("share_of_cases")
    share = marker.args[0] if marker else 1
    cases = []
    for name in backends:
        # One skip for each property says enough about a missing GPU.
        absent = name == "cuda" and not torch.cuda.is_available()
        count = 1 if absent else math.ceil(share * case_count(metafunc.config, name))
        cases += [(name, seed) for seed in range(count)]
    metafunc.parametrize(("backend", "seed"), cases)


def backend_of(item):
    if "cuda" in getattr(item, "fixturenames", ()):
        return "cuda"
    if "simulator_library" in getattr(item, "fixturenames", ()):
        return "simulated"
    return item.callspec.params.get("backend", "cpu") if hasattr(item, "callspec") else "cpu"


def is_wanted(item, config):
    if item.get_closest_marker("slow") and config.getoption("quick"):
        return False
    return backend_of(item) in chosen_backends(config)


# Last, so that shards divide only the tests that -m and -k leave.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    wanted = [item for item in items if is_wanted(item, config)]
    wanted = wanted[config.getoption("shard") or slice(None)]
    config.hook.pytest_deselected(items=list(set(items) - set(wanted)))
    items[:] = wanted


@contextlib.contextmanager
def real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA GPU is available")
    yield torch.device("cuda", torch.cuda.current_device())
    # Blame an asynchronous fault on the test that caused it.
    torch.cuda.synchronize()


@pytest.fixture
def cuda():
    """The GPU, for tests that make sense nowhere else."""
    with real_gpu() as device:
        yield device


@pytest.fixture
def simulator_library():
    """The simulated grid, built, for tests that enter it themselves."""
    import simulated_cuda

    simulated_cuda.library()
    return simulated_cuda


@pytest.fixture
def simulator(simulator_library):
    """The simulated grid, for tests that ask it what the kernels did."""
    with simulator_library.gpu():
        yield simulator_library


@pytest.fixture
def gpu(device):
    """Like `device`, without the CPU's own engine."""
    return device


@pytest.fixture
def device(backend):
    if backend == "cuda":
        with real_gpu() as device:
            yield device
    elif backend == "simulated":
        import simulated_cuda

        with simulated_cuda.gpu():
            yield torch.device("cpu")
    else:
        yield torch.device("cpu")


@pytest.fixture
def rng(seed, request):
    """A generator that gives each property its own cases, the same on every backend."""
    from support import cases

    return cases.seeded(request.node.originalname, seed)


@pytest.fixture(autouse=True)
def _fixed_seed():
    # Data is drawn on the CPU and then moved, so the GPU gets the cases that passed without one.
    torch.default_generator.manual_seed(0)


@pytest.fixture
def own_aidge_registries(monkeypatch):
    """Forgets the backends that a test registers."""
    from torch_postops import aidge

    for op in (aidge.LeakyReLUOp, aidge.ReLUOp):
        monkeypatch.setattr(op._registry, "registered", {})


@pytest.fixture
def own_products_everywhere():
    """Whatever the shape and the processor."""
    from support import switches

    with switches.own_products_everywhere():
        yield


@pytest.fixture
def own_norms_everywhere():
    """Whatever the shape."""
    from support import switches

    with switches.own_norms_everywhere():
        yield


@pytest.fixture
def own_losses_everywhere():
    """Whatever the shape."""
    from support import switches

    with switches.own_losses_everywhere():
        yield


@pytest.fixture
def recomputation_everywhere():
    """However small the tensor."""
    from support import switches

    with switches.recomputation_everywhere():
        yield
